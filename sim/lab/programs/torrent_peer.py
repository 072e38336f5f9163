"""torrent_peer.py IP:PORT [default]: a libtorrent session that takes orders on stdin, in JSON.

    order                                   answer
    add (torrent, folder, hold)             added
    dial (peers, as pairs of IP and port)   dialled, for each attempt
    count (turn)                            counted (links, turn)
    release                                 none: a torrent that was on hold starts to download
    flush                                   flushed, once the file has all that `held` spoke of
    remove

It also says `ready` and `held`. Each event names its `round`: how many torrents were added so far.
"""

import json
import os
import select
import sys
import time
from typing import Any

import libtorrent as lt

TUNED = {
    "enable_incoming_utp": False,
    "enable_outgoing_utp": False,
    "tick_interval": 50,
    "unchoke_interval": 1,
    "optimistic_unchoke_interval": 1,
    "unchoke_slots_limit": -1,
    "request_queue_time": 1,
    "max_out_request_queue": 8,
    "initial_picker_threshold": 0,
    "piece_timeout": 3,
    "whole_pieces_threshold": 2,
    "request_timeout": 5,
    "min_reconnect_time": 1,
    "connection_speed": 200,
    "send_not_sent_low_watermark": 16384,
}
ALONE = dict.fromkeys(("enable_dht", "enable_lsd", "enable_upnp", "enable_natpmp"), False)


class Peer:
    def __init__(self, listen: str, tuning: dict[str, Any]) -> None:
        alerts = lt.alert_category.status | lt.alert_category.connect | lt.alert_category.error
        settings: Any = {
            **ALONE,
            **tuning,
            "listen_interfaces": listen,
            "alert_mask": alerts,
            "close_redundant_connections": False,  # a held torrent looks as if it needs nobody
        }
        self.session = lt.session(settings)
        self._torrent = lt.torrent_handle()
        self._round = 0

    def obey(self, order: dict[str, Any]) -> None:
        match order["do"]:
            case "add":
                self._round += 1
                params = lt.load_torrent_file(order["torrent"])
                params.save_path = order["folder"]
                params.flags = lt.torrent_flags.upload_mode if order["hold"] else 0
                self._torrent = self.session.add_torrent(params)
            case "dial":
                for ip, port in order["peers"]:
                    self._torrent.connect_peer((ip, port))
            case "count":
                self._say("counted", links=self._torrent.status().num_peers, turn=order["turn"])
            case "release":
                self._torrent.unset_flags(lt.torrent_flags.upload_mode)
            case "flush":
                self._torrent.flush_cache()
            case "remove":
                self.session.remove_torrent(self._torrent)

    def report(self) -> None:
        for alert in self.session.pop_alerts():
            match alert:
                case lt.listen_succeeded_alert() if alert.socket_type == lt.socket_type_t.tcp:
                    self._say("ready", port=alert.port)
                case lt.torrent_checked_alert():
                    self._say("added")
                case lt.peer_connect_alert():
                    self._say("dialled")
                case lt.torrent_finished_alert():
                    self._say("held")
                case lt.cache_flushed_alert():
                    self._say("flushed")
                case lt.torrent_error_alert() | lt.listen_failed_alert():
                    sys.exit(alert.message())

    def _say(self, event: str, **facts: object) -> None:
        facts = {"event": event, "time": time.time(), "round": self._round, **facts}
        print(json.dumps(facts), flush=True)


def main(listen: str, settings: str = "tuned") -> None:
    peer, torn = Peer(listen, TUNED if settings == "tuned" else {"enable_outgoing_utp": False}), b""
    bell, ring = os.pipe2(os.O_NONBLOCK)
    peer.session.set_alert_fd(ring)
    while True:
        peer.report()
        for ready in select.select([0, bell], [], [])[0]:
            if not (data := os.read(ready, 1 << 16)):
                return
            if ready != bell:
                *orders, torn = (torn + data).split(b"\n")
                for order in orders:
                    peer.obey(json.loads(order))


if __name__ == "__main__":
    main(*sys.argv[1:])
