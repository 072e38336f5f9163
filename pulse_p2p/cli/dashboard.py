"""The dashboard command."""

import time
from contextlib import suppress
from typing import Annotated

from pulse_p2p.cli.options import DEFAULT_HOME, HomeOption, JsonOption, option
from pulse_p2p.cli.output import note, print_json


def dashboard(
    home: HomeOption = DEFAULT_HOME,
    port: Annotated[int, option("P", "The port; 0 picks a free one.", min=0, max=65535)] = 8470,
    host: Annotated[str, option("ADDRESS", "The address to serve on.")] = "127.0.0.1",
    json: JsonOption = False,
) -> None:
    """Serve a live, read-only web page about this node. On the publisher, it shows the fleet."""
    from pulse_p2p.api.asgi import is_loopback
    from pulse_p2p.observe.dashboard import serving_dashboard

    with suppress(KeyboardInterrupt), serving_dashboard(home, host, port) as url:
        if not is_loopback(host):
            note(f"Anyone who can reach {url} can read this page: it asks for no password.")
        if json:
            print_json({"event": "api", "time": time.time(), "url": url})
        else:
            print(f"The dashboard is at {url}", flush=True)
        while True:
            time.sleep(0.5)  # a signal that another thread receives is handled when we wake
