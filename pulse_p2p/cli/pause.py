"""Commands that take a volunteer's machine back for a while, and give it again."""

import time
from typing import Annotated

import typer

from pulse_p2p.cli.options import DEFAULT_HOME, HomeOption
from pulse_p2p.common.units import parse_duration
from pulse_p2p.errors import BadInput
from pulse_p2p.store import state

_LONGEST_S = 365 * 86400
_RELEASE_S = 10.0  # to wait for the server, which may be in the middle of a long step


def pause(
    home: HomeOption = DEFAULT_HOME,
    duration: Annotated[
        str | None,
        typer.Option("--for", metavar="DURATION", help="Such as 2h. Default: until `resume`."),
    ] = None,
) -> None:
    """Hand back the jobs and free the model's memory. The node goes on following the run."""
    from pulse_p2p.node.status import is_running, sections
    from pulse_p2p.store.home import Home
    from pulse_p2p.store.pause import PAUSE, Pause

    duration_s = None if duration is None else parse_duration(duration)
    if duration_s is not None and not 0 < duration_s <= _LONGEST_S:
        raise BadInput("--for must be above zero, and at most 365d; without it, a pause has no end")
    index = Home(home).index
    index.set(PAUSE(wanted := Pause(duration_s and time.time() + duration_s)))
    print(f"Work is {wanted.text}.", end=" ", flush=True)
    if not is_running(home):
        print("No node is running on this home; the next one will start paused.")
        return
    give_up_at = time.monotonic() + _RELEASE_S * ("serving" in sections(home))
    while (is_serving := index.get(state.SERVED) is not None) and time.monotonic() < give_up_at:
        time.sleep(0.05)
    if not is_serving:
        print("No model is in memory, and the node goes on following the run.")
    elif "serving" in sections(home):
        print("The server will free its memory once it has finished its current step.")
    else:
        print("An engine that the node started now stops. Any other keeps its memory and updates.")


def resume(home: HomeOption = DEFAULT_HOME) -> None:
    """End a pause now."""
    from pulse_p2p.node.status import is_running
    from pulse_p2p.store.home import Home
    from pulse_p2p.store.pause import PAUSE, current_pause

    index = Home(home).index
    was_paused = current_pause(index)
    index.set(PAUSE(None))
    said = "Work resumes." if was_paused else "Work was not paused."
    print(said if is_running(home) else f"{said} No node is running on this home.")
