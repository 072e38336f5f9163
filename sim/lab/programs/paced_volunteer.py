"""HOME INVITE KIND SCENARIO [KEY=VALUE...]: a real volunteer whose model is only a pace.

It has the speed and slots of the scenario's KINDth class of volunteer. Twice a second it says how
many slots are in use.
"""

import json
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import trio

from pulse_p2p.api.backend import Capacity, Event, Finish, Json, Piece, Start, Token, version_fields
from pulse_p2p.api.requests import Generation
from pulse_p2p.errors import Unavailable
from pulse_p2p.model.follow import Follower
from pulse_p2p.node.background import BackgroundNode
from pulse_p2p.node.settings import Settings
from pulse_p2p.protocols.records.invite import Invite
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.rollouts.core.transcript import prompt_ids
from pulse_p2p.rollouts.volunteer import Volunteer
from pulse_p2p.sim.scenario import Scenario
from pulse_p2p.store.home import Home

from ..setup import load_with

TOKEN = Token(1, " word", -1.2345678)
STEP_S = 0.2  # its tokens come in bunches, to spare the lab's cores


class Paced:
    """Both the volunteer's backend and the follower's target."""

    def __init__(self, scenario: Scenario, kind: int) -> None:
        assert scenario.training
        self._training, self._apply_s = scenario.training, scenario.apply
        self._machine = scenario.training.volunteers[kind]
        self.slots = trio.CapacityLimiter(self._machine.slots)
        self._served: Manifest | None = None

    def served(self) -> Manifest | None:
        return self._served

    def switch(self, manifest: Manifest) -> None:
        time.sleep(self._apply_s)
        self._served = manifest

    def withdraw(self, reason: str) -> None:
        self._served = None

    def card(self) -> Json:
        if not self._served:
            raise Unavailable("no version yet")
        return version_fields(self._served)

    def capacity(self) -> Capacity:
        return Capacity(self._machine.slots)

    async def run(self, request: Generation, send: Callable[[Event], None]) -> None:
        named, pace = None, self._machine.tokens_per_s
        prompts = [ids or [] for ids in prompt_ids(request)]
        reading_s = self._training.prompt_tokens / self._machine.prompt_tokens_per_s
        read_at = trio.current_time() + reading_s

        async def generate(choice: int, length: int) -> None:
            nonlocal named
            async with self.slots:
                begins_at, made = max(read_at, trio.current_time()), 0
                while made < length:
                    count = min(max(round(pace * STEP_S), 1), length - made)
                    await trio.sleep_until(begins_at + (made := made + count) / pace)
                    if self._served and named is not self._served:
                        send(Start.of(named := self._served, prompts))
                    finish: Finish | None = "stop" if made == length else None
                    send([Piece(choice, TOKEN.text * count, [TOKEN] * count, finish)])

        async with trio.open_nursery() as nursery:
            for each in enumerate(self._training.lengths(request.seed or 0)):
                nursery.start_soon(generate, *each)


def main(home: str, invite: str, kind: str, scenario: str, *changes: str) -> None:
    paced = Paced(load_with(scenario, changes, {}), int(kind))
    BackgroundNode(Path(home), Settings(role=Volunteer(lambda: paced)), Invite.decode(invite))
    follower = Follower(Home(Path(home)), paced, lambda *_, **__: None)
    threading.Thread(target=follower.run, args=[lambda: None], daemon=True).start()
    while True:
        time.sleep(0.5)
        if paced.served():
            figures = {"used": paced.slots.borrowed_tokens}
            print(json.dumps({"event": "slots", "time": time.time(), **figures}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
