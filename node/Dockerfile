# A node without torch. scripts/check/deploy runs these steps, but no Docker engine has built them.
#
#   docker build -f node/Dockerfile -t pulse-p2p .
#   docker run -v pulse:/data -p 4001:4001 -e PULSE_P2P_JOIN=pulse:... pulse-p2p

FROM debian:trixie-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /source
COPY pyproject.toml README.md LICENSE scripts/constraints.txt ./
COPY node/no-fastecdsa no-fastecdsa
COPY pulse_p2p pulse_p2p
# The placeholder for fastecdsa spares us a compiler.
RUN python3 -m venv /opt/pulse-p2p \
    && /opt/pulse-p2p/bin/pip install --no-cache-dir --constraint constraints.txt ./no-fastecdsa .

RUN useradd --home-dir /data pulse && install --directory --owner pulse --mode 700 /data
USER pulse
WORKDIR /data
# The volume keeps the node's identity and its downloads across restarts.
VOLUME /data
ENV PATH=/opt/pulse-p2p/bin:$PATH NUMBA_CACHE_DIR=/data/cache
ENV PULSE_P2P_HOME=/data/home PULSE_P2P_LISTEN=/ip4/0.0.0.0/tcp/4001
EXPOSE 4001
ENTRYPOINT ["pulse-p2p"]
CMD ["node"]
