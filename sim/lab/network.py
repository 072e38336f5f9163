"""A small internet with no way out. Each box is a namespace:

    host --- router --- wan --- router --- host
           rate limits,  delay,
           NAT           loss

The queues are in the routers, as in a home. A queue on the host's own device would tell TCP to
wait before it grew, which flatters a sender that writes too much.
"""

import json
import time
from contextlib import ExitStack

from pulse_p2p.sim.population import Member

from . import shaping
from .delay import add_delay
from .namespaces import Namespace, Process, program
from .setup import SERVER_BYTES_PER_S, Host, Setup

_HOUSEHOLDS_SERVER = 252  # its number, in each region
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
        {}
    }}
}}"""
_DROP = 'oifname "port*" {} numgen random mod 1000000 < {} drop;'


class Network:
    def __init__(self, setup: Setup, cleanup: ExitStack) -> None:
        self._setup, self._scenario, self._cleanup = setup, setup.scenario, cleanup
        self._wan = Namespace(cleanup)
        self._wan.set(_ROUTER)
        self._hosts = [*setup.swarm, *filter(None, [setup.bootstrap])]
        self._routers: dict[Host, Namespace] = {}
        self._namespaces = {host: self._connect(host) for host in self._hosts}
        self.delay = add_delay(self._wan, setup, cleanup)  # what provides it
        self.began_at = time.time()  # the lines' patterns, within a moment
        self.probe = self._start_probe() if self.delay else None
        self._add_loss()
        shaping.vary(setup, self._routers, cleanup)
        self._start_other_traffic()

    def __getitem__(self, host: Host) -> Namespace:
        return self._namespaces[host]

    def add_server(self, number: int, region: int) -> Host:
        """A host outside the swarm, on a fast line."""
        member = Member(SERVER_BYTES_PER_S, SERVER_BYTES_PER_S, region)
        host = Host(f"server-{region}-{number}", number, member)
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
        return {host.name: by_port[_port(host)] for host in self._hosts}

    def _connect(self, host: Host) -> Namespace:
        inside, router = Namespace(self._cleanup), Namespace(self._cleanup)
        inside.set({"tcp_no_metrics_save": 1})
        router.set(_ROUTER)
        router.cable("inner", inside, "eth0")
        router.cable("outer", self._wan, port := _port(host))
        inner_ip = host.ip if host.is_reachable else _HOME_IP
        outer_ip = f"{host.subnet}.1" if host.is_reachable else host.ip
        # A locked route gives every socket this algorithm, whichever its program asks for.
        algorithm = f"congctl lock {self._scenario.tcp}"
        inside.batch("ip", *_attach("eth0", inner_ip, algorithm), "link set lo up")
        router.batch("ip", *_attach("outer", outer_ip), f"route add {inner_ip} dev inner")
        self._wan.batch("ip", f"route add {host.subnet}.0/24 dev {port}")
        if not host.is_reachable:
            router.run("nft", "-f", "-", stdin=_NAT.format(masquerade=_MASQUERADE[host.member.nat]))
        shaping.shape(self._setup, host.member, inside, router)
        self._routers[host] = router
        return inside

    def _add_loss(self) -> None:
        shares = {"": self._scenario.loss}
        for host in self._hosts:
            for end in ("saddr", "daddr"):
                shares[f"ip {end} {host.subnet}.0/24"] = host.member.line.loss
        if rules := [_DROP.format(only, round(s * 1e6)) for only, s in shares.items() if s]:
            self._wan.run("nft", "-f", "-", stdin=_LOSS.format("\n".join(rules)))

    def _start_other_traffic(self) -> None:
        """It goes to and from a server in the home's own region."""
        servers: dict[int, Host] = {}
        for host in self._hosts:
            line, region = host.member.line, host.member.region
            for way, other in (("up", line.other_uploads), ("down", line.other_downloads)):
                if not other.share:
                    continue
                if region not in servers:
                    servers[region] = self.add_server(_HOUSEHOLDS_SERVER, region)
                    server = self.start(servers[region], "other_traffic")
                    server.wait_for("ready", self._setup.patience_s())
                pattern = other.share, other.lasts, host.member.offset_s(other.spells)
                command = [*program("other_traffic"), servers[region].ip, way, *pattern]
                self[host].start(self._cleanup, self._setup.folder / f"{way}-{host.name}", command)

    def _start_probe(self) -> Process:
        """Two idle hosts, as far apart as any, show whether the delay holds under load."""
        near, far = self.add_server(254, 0), self.add_server(255, self._scenario.regions // 2)
        return self.start(near, "probe", far.ip)


def _attach(device: str, ip: str, options: str = "") -> list[str]:
    """Makes `device` the way to everywhere else."""
    return [f"address add {ip} dev {device}", f"route add default dev {device} {options}"]


def _port(host: Host) -> str:
    """The wan's end of a host's line."""
    return f"port{host.member.region}-{host.number}"
