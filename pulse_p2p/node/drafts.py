"""Carries out the core's actions on drafts. None syncs, so none needs a thread."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import trio

from pulse_p2p.node.driver import TrioDriver
from pulse_p2p.node.storage import Storage
from pulse_p2p.protocols.core import events
from pulse_p2p.store.drafts import DraftFolder, DraftItem

_POLL_S, _IDLE_POLL_S = 0.02, 1.0  # with and without a key to publish with


class Drafts:
    def __init__(self, driver: TrioDriver, storage: Storage) -> None:
        self._driver, self._storage = driver, storage
        folder = self._folder = DraftFolder(storage.home)
        folder.clear()  # after a kill
        driver.performers |= {
            events.OpenDraft: self._open,
            events.KeepSegment: partial(_try, lambda it: folder.add(it.segment)),
            events.Promote: partial(_try, lambda it: folder.promote(it.draft, it.patch)),
            events.DropDrafts: partial(_try, lambda it: folder.clear(it.but)),
        }

    async def watch(self) -> None:
        """Tell the core of the segments that a publisher signs in this home."""
        try:
            while True:
                for segment in self._folder.news() if self._is_publisher else ():
                    self._driver.tell(events.Drafted(segment))
                await trio.sleep(_POLL_S if self._is_publisher else _IDLE_POLL_S)
        finally:
            self._folder.clear()

    @property
    def _is_publisher(self) -> bool:
        return self._driver.core.conditions.publishing_key is not None

    def _open(self, action: events.OpenDraft) -> None:
        self._storage.items[action.draft.item] = DraftItem(self._folder, action.draft)


def _try(perform: Callable[[Any], None], action: events.Action) -> None:
    with suppress(OSError):  # it costs only the head start
        perform(action)
