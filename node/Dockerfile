# A node without torch. Untested: no Docker engine was at hand.
#
#   docker build -f node/Dockerfile -t pulse-p2p .
#   docker run -v pulse:/data -p 4001:4001 -e PULSE_P2P_JOIN=pulse:... pulse-p2p

FROM python:3.12-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev libgmp-dev
COPY . /source
RUN python -m venv /opt/pulse-p2p \
    && /opt/pulse-p2p/bin/pip install --constraint /source/scripts/constraints.txt /source

FROM python:3.12-slim-bookworm
RUN apt-get update && apt-get install -y --no-install-recommends libgmp10 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --home-dir /data pulse
COPY --from=build /opt/pulse-p2p /opt/pulse-p2p
USER pulse
# The volume keeps the node's identity and its downloads across restarts.
VOLUME /data
ENV PULSE_P2P_HOME=/data/home PULSE_P2P_LISTEN=/ip4/0.0.0.0/tcp/4001 NUMBA_CACHE_DIR=/data/cache
EXPOSE 4001
ENTRYPOINT ["/opt/pulse-p2p/bin/pulse-p2p"]
CMD ["node"]
