"""A small internet with no way out. Each box is a namespace:

    host --- router --- wan --- router --- host
           rate limits,  delay,
           NAT           loss

The queues are in the routers, as in a home. A queue on the host's own device would tell TCP to
wait before it grew, which flatters a sender that writes too much.

The wan sends each packet through a *lane*: a device that gives back, later, whatever it is sent.
There is one for each distance between regions.
"""

import json
from contextlib import ExitStack, suppress
from itertools import product

from pulse_p2p.errors import Unavailable
from pulse_p2p.sim.population import Member, path_between

from .namespaces import Namespace, Process, program
from .setup import SERVER_BYTES_PER_S, Host, Setup

_FRAME_BYTES = 1514
_BURST_S = 0.004  # what an idle line may send at once; less costs a timer for every packet
_LANE_PACKETS = 1_000_000  # in netem, which holds them for the whole delay
_UNREAD_PACKETS = 30_000  # waiting for the delay line, which takes them every millisecond
_PLAIN = "address 02:00:00:00:00:01 arp off"  # with one address for all, no link needs ARP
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
        self._setup, self._scenario, self._cleanup = setup, setup.scenario, cleanup
        self._wan = self._new_router()
        hosts = [*setup.swarm, *filter(None, [setup.bootstrap])]
        self._namespaces = {host: self._connect(host) for host in hosts}
        self.probe: Process | None = None
        self.delay = (
            self._add_delay() if self._scenario.rtt.high_s or self._scenario.jitter else None
        )
        if per_million := round(self._scenario.loss * 1e6):
            self._wan.run("nft", "-f", "-", stdin=_LOSS.format(per_million=per_million))

    def __getitem__(self, host: Host) -> Namespace:
        return self._namespaces[host]

    def sent_bytes(self) -> dict[str, int]:
        """What has crossed each host's uplink, with all headers."""
        links = json.loads(self._wan.run("ip", "-json", "-stats", "link"))
        by_port = {link["ifname"]: link["stats64"]["rx"]["bytes"] for link in links}
        return {host.name: by_port[f"port{host.number}"] for host in self._namespaces}

    def _new_router(self) -> Namespace:
        router = Namespace(self._cleanup)
        router.set(
            ip_forward=1, **{f"conf/{devices}/rp_filter": 0 for devices in ("all", "default")}
        )
        return router

    def _connect(self, host: Host) -> Namespace:
        member, port = host.member, f"port{host.number}"
        inside, router = Namespace(self._cleanup), self._new_router()
        inside.set(tcp_congestion_control=self._scenario.tcp, tcp_no_metrics_save=1)
        router.batch("ip", _cable("outer", port, self._wan), _cable("inner", "eth0", inside))
        self._wan.batch("ip", f"link set {port} up", f"route add {host.subnet}.0/24 dev {port}")
        ip, router_ip = (
            (host.ip, f"{host.subnet}.1") if host.is_reachable else ("192.168.1.2", host.ip)
        )
        router.batch(
            "ip",
            *_attach("outer", router_ip),
            "link set inner up",
            f"route add {ip} dev inner",
        )
        inside.batch("ip", "link set lo up", *_attach("eth0", ip))
        if self._scenario.loss:  # packets that travel as one buffer would be lost as one
            router.batch("ip", "link set outer gso_max_segs 1")
        else:  # they cost less CPU that way, and tbf splits only those that exceed its burst
            bundle = min(_burst_bytes(member.up_bytes_per_s) // _FRAME_BYTES, 64)
            inside.batch("ip", f"link set eth0 gso_max_segs {bundle}")
        router.batch(
            "tc",
            self._limit("outer", member.up_bytes_per_s),
            self._limit("inner", member.down_bytes_per_s),
        )
        if not host.is_reachable:
            router.run("nft", "-f", "-", stdin=_NAT.format(masquerade=_MASQUERADE[member.nat]))
        return inside

    def _limit(self, device: str, bytes_per_s: float) -> str:
        burst_bytes = _burst_bytes(bytes_per_s)
        queue_bytes = burst_bytes + round(bytes_per_s * self._scenario.buffer)
        rate = f"rate {round(8 * bytes_per_s)}bit burst {burst_bytes} limit {queue_bytes}"
        return f"qdisc add dev {device} root tbf {rate}"

    def _add_delay(self) -> str:
        """Returns what provides it."""
        scenario = self._scenario
        regions = [Member(0, 0, region) for region in range(scenario.regions)]
        one_way_s = {
            (a.region, b.region): path_between(scenario, a, b).rtt_s / 2
            for a, b in product(regions, regions)
        }
        lanes = {delay_s: f"lane{n}" for n, delay_s in enumerate(set(one_way_s.values()))}
        provider = self._make_lanes(lanes)
        self._start_probe(max(one_way_s, key=one_way_s.__getitem__))
        self._wan.batch(
            "ip",
            *(
                f"rule add pref 1 iif {lane}{'b' * (provider == 'netem')} lookup main"
                for lane in lanes.values()
            ),
            *(f"rule add pref 2 from 11.{a.region}.0.0/16 lookup {a.region + 1}" for a in regions),
            *(
                f"route add 11.{b}.0.0/16 dev {lanes[delay_s]} table {a + 1}"
                for (a, b), delay_s in one_way_s.items()
            ),
        )
        return provider

    def _make_lanes(self, lanes: dict[float, str]) -> str:
        wan, jitter_s = self._wan, self._scenario.jitter
        if not jitter_s and self._has_netem():  # netem's jitter would reorder a flow's packets
            for delay_s, lane in lanes.items():
                wan.batch(
                    "ip",
                    _cable(lane, f"{lane}b", wan),
                    f"link set {lane} up",
                    f"link set {lane}b up",
                )
                wan.batch(
                    "tc",
                    f"qdisc add dev {lane} root netem delay {delay_s:f}s limit {_LANE_PACKETS}",
                )
            return "netem"
        delays = [f"{lane}={delay_s}" for delay_s, lane in lanes.items()]
        command = [*program("delay_line"), jitter_s, *delays]
        line = wan.start(self._cleanup, self._setup.folder / "delay-line", command)
        line.wait_for("ready", self._setup.patience_s())
        wan.batch(
            "ip", *(f"link set {lane} txqueuelen {_UNREAD_PACKETS} up" for lane in lanes.values())
        )
        return "delay line"

    def _has_netem(self) -> bool:
        with suppress(Unavailable):
            self._wan.batch("tc", "qdisc add dev lo root netem", "qdisc delete dev lo root")
            return True
        return False

    def _start_probe(self, regions: tuple[int, int]) -> None:
        """Two idle hosts, as far apart as any, show whether the delay holds under load."""
        near, far = (
            Host("probe", number, Member(SERVER_BYTES_PER_S, SERVER_BYTES_PER_S, region))
            for number, region in enumerate(regions, 254)
        )
        self._connect(far)
        logs, command = self._setup.folder / "probe", [*program("probe"), far.ip]
        self.probe = self._connect(near).start(self._cleanup, logs, command)


def _cable(near: str, far: str, far_namespace: Namespace) -> str:
    return f"link add {near} {_PLAIN} type veth peer name {far} {_PLAIN} netns {far_namespace.path}"


def _attach(device: str, ip: str) -> list[str]:
    """Makes `device` the way to everywhere else."""
    return [
        f"address add {ip} dev {device}",
        f"link set {device} up",
        f"route add default dev {device}",
    ]


def _burst_bytes(bytes_per_s: float) -> int:
    return max(round(bytes_per_s * _BURST_S), 2 * _FRAME_BYTES)
