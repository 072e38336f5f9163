"""Follows a run from a network namespace whose only way out is a real proxy, with no DNS.

    sudo python -m scripts.check.proxy

It needs Debian's tinyproxy-bin and microsocks. The publisher's address is of a public range, but it
exists only inside the namespaces that this script makes.
"""

import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from pulse_p2p.node import status
from sim.lab.namespaces import Namespace, wait_until
from tests.processes import COMMAND
from tests.runs import Run

PROXY_IP, PUBLISHER_IP, PATIENCE_S = "10.9.0.1", "11.0.0.1", 120


def check(root: Path, stack: ExitStack) -> None:
    outside, inside = Namespace(stack), Namespace(stack)
    outside.cable("far", inside, "near")
    outside.batch("ip", "link set lo up", f"address add {PUBLISHER_IP} dev lo")
    outside.batch("ip", f"address add {PROXY_IP}/24 dev far")
    inside.batch("ip", "address add 10.9.0.2/24 dev near")  # and no route to the publisher
    for port, allowed in ((3128, 4001), (3129, 443)):
        config = root / f"tinyproxy-{port}.conf"
        config.write_text(f"Port {port}\nListen {PROXY_IP}\nConnectPort {allowed}\n")
        outside.start(stack, config, ["tinyproxy", "-d", "-c", config])
    outside.start(stack, root / "microsocks", ["microsocks", "-i", PROXY_IP])

    run = Run(root, weights=4_000_000)
    run.publish(3)
    node = [*COMMAND, "node", "--json", "--home"]
    listen = f"/ip4/{PUBLISHER_IP}/tcp/4001"
    publisher = outside.start(stack, run.path, [*node, run.path, "--listen", listen])
    invite = publisher.wait_for("ready", PATIENCE_S)["invite"]

    def doctor_says(home: Path, text: str) -> None:
        def has_failed() -> str | None:
            live = status.read(home / status.LIVE, status.Live) if home.exists() else None
            return live and live.dial_failure

        wait_until(has_failed, PATIENCE_S, "a failed dial")
        command = [*inside.enter, *COMMAND, "doctor", "--home", home]
        print(said := subprocess.run(command, capture_output=True, text=True).stdout)
        assert text in " ".join(said.split())

    def follow(home: Path, **variables: str):
        return inside.start(stack, home, [*node, home, "--join", invite], **variables)

    follow(root / "direct")
    doctor_says(root / "direct", "TCP port 4001, open it or set HTTPS_PROXY")
    follow(root / "blocked", HTTPS_PROXY=f"http://{PROXY_IP}:3129")
    doctor_says(root / "blocked", "allow port 4001")
    for name, url in (("HTTPS_PROXY", "http://{}:3128"), ("ALL_PROXY", "socks5://{}")):
        follow(root / name, **{name: url.format(PROXY_IP)}).wait_for("held", PATIENCE_S, version=2)
        run.assert_exact(root / name)
        print(f"with {name}={url.format(PROXY_IP)}: version 2 arrived, byte for byte")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        check(Path(folder), cleanup)
