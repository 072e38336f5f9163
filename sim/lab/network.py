"""A small internet with no way out. Each box is a namespace:

    host --- router --- wan --- router --- host
           rate limits,  delay,
           NAT           loss

The queues are in the routers, as in a home. A queue on the host's own device would tell TCP to
wait before it grew, which flatters a sender that writes too much.
"""

import json
from contextlib import ExitStack

from pulse_p2p.sim.population import Member

from .delay import add_delay
from .namespaces import Namespace, Process, program
from .setup import SERVER_BYTES_PER_S, Host, Setup

_FRAME_BYTES = 1514
_BURST_S = 0.004  # what an idle line may send at once; less costs a timer for every packet
_MAX_BUNDLE = 64
_HOME_IP = "192.168.1.2"
_ROUTER = {"ip_forward": 1, "conf/all/rp_filter": 0, "conf/default/rp_filter": 0}
_MASQUERADE = {"punchable": "masquerade", "outbound-only": "masquerade fully-random"}
_NAT = """table ip nat {{
    chain out {{ type nat hook postrouting priority srcnat; oifname "outer" {masquerade}; }}
    chain unsolicited {{ type filter hook input priority 0; iifname "outer" drop; }}
}}"""
_LOSS = """table ip loss {{
    chain out {{
        type filter hook postrouting priority 0;
        oifname "port*" numgen random mod 1000000 < {per_million} drop;
    }}
}}"""


class Network:
    def __init__(self, setup: Setup, cleanup: ExitStack) -> None:
        self.delay: str | None = None  # what provides it
        self.probe: Process | None = None
        self._setup, self._scenario, self._cleanup = setup, setup.scenario, cleanup
        self._wan = Namespace(cleanup)
        self._wan.set(_ROUTER)
        self._hosts = [*setup.swarm, *filter(None, [setup.bootstrap])]
        self._namespaces = {host: self._connect(host) for host in self._hosts}
        if self._scenario.rtt.high_s or self._scenario.jitter:
            self.delay = add_delay(self._wan, setup, cleanup)
            self.probe = self._start_probe()
        if per_million := round(self._scenario.loss * 1e6):
            self._wan.run("nft", "-f", "-", stdin=_LOSS.format(per_million=per_million))

    def __getitem__(self, host: Host) -> Namespace:
        return self._namespaces[host]

    def add_server(self, number: int, region: int) -> Host:
        """A host outside the swarm, on a fast line."""
        member = Member(SERVER_BYTES_PER_S, SERVER_BYTES_PER_S, region)
        host = Host(f"server-{number}", number, member)
        self._namespaces[host] = self._connect(host)
        return host

    def start(self, host: Host, name: str, *arguments: object) -> Process:
        """Runs one of the lab's programs on a host."""
        logs = self._setup.folder / f"{name}-{host.name}"
        return self[host].start(self._cleanup, logs, [*program(name), *arguments])

    def sent_bytes(self) -> dict[str, int]:
        """What has crossed each host's uplink, with all headers."""
        links = json.loads(self._wan.run("ip", "-json", "-stats", "link"))
        by_port = {link["ifname"]: link["stats64"]["rx"]["bytes"] for link in links}
        return {host.name: by_port[f"port{host.number}"] for host in self._hosts}

    def _connect(self, host: Host) -> Namespace:
        inside, router = Namespace(self._cleanup), Namespace(self._cleanup)
        inside.set({"tcp_no_metrics_save": 1})
        router.set(_ROUTER)
        router.cable("inner", inside, "eth0")
        router.cable("outer", self._wan, port := f"port{host.number}")
        inner_ip = host.ip if host.is_reachable else _HOME_IP
        outer_ip = f"{host.subnet}.1" if host.is_reachable else host.ip
        # A locked route gives every socket this algorithm, whichever its program asks for.
        algorithm = f"congctl lock {self._scenario.tcp}"
        inside.batch("ip", *_attach("eth0", inner_ip, algorithm), "link set lo up")
        router.batch("ip", *_attach("outer", outer_ip), f"route add {inner_ip} dev inner")
        self._wan.batch("ip", f"route add {host.subnet}.0/24 dev {port}")
        if not host.is_reachable:
            router.run("nft", "-f", "-", stdin=_NAT.format(masquerade=_MASQUERADE[host.member.nat]))
        self._shape(host.member, inside, router)
        return inside

    def _shape(self, member: Member, inside: Namespace, router: Namespace) -> None:
        for device, rate in (("outer", member.up_bytes_per_s), ("inner", member.down_bytes_per_s)):
            queue_bytes = _burst_bytes(rate) + round(rate * self._scenario.buffer)
            tbf = f"tbf rate {round(8 * rate)}bit burst {_burst_bytes(rate)} limit {queue_bytes}"
            router.batch("tc", f"qdisc add dev {device} root {tbf}")
        if self._scenario.loss:  # packets that travel as one buffer would be lost as one
            router.batch("ip", "link set outer gso_max_segs 1")
        else:  # they cost less CPU that way, and tbf splits only those that exceed its burst
            bundle = min(_burst_bytes(member.up_bytes_per_s) // _FRAME_BYTES, _MAX_BUNDLE)
            inside.batch("ip", f"link set eth0 gso_max_segs {bundle}")

    def _start_probe(self) -> Process:
        """Two idle hosts, as far apart as any, show whether the delay holds under load."""
        near, far = self.add_server(254, 0), self.add_server(255, self._scenario.regions // 2)
        return self.start(near, "probe", far.ip)


def _attach(device: str, ip: str, options: str = "") -> list[str]:
    """Makes `device` the way to everywhere else."""
    return [f"address add {ip} dev {device}", f"route add default dev {device} {options}"]


def _burst_bytes(bytes_per_s: float) -> int:
    return max(round(bytes_per_s * _BURST_S), 2 * _FRAME_BYTES)
