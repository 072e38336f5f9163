"""Carries out the core's actions on drafts."""

from functools import partial

import trio

from pulse_p2p.node.driver import TrioDriver
from pulse_p2p.node.storage import Storage
from pulse_p2p.protocols.core import events
from pulse_p2p.store.drafts import DraftFolder, DraftItem

_POLL_S, _IDLE_POLL_S = 0.02, 1.0  # with and without a key to publish with


class Drafts:
    def __init__(self, driver: TrioDriver, storage: Storage) -> None:
        self._driver, self._storage = driver, storage
        self._folder = DraftFolder(storage.home)
        self._folder.clear()  # after a kill
        driver.performers |= {
            events.OpenDraft: self._open,
            events.KeepSegment: self._keep,
            events.Promote: self._promote,
            events.DropDrafts: self._drop,
        }

    async def watch(self) -> None:
        """Tell the core of the segments that a publisher signs in this home."""
        try:
            while True:
                for segment in self._folder.news() if self._is_publisher else ():
                    self._driver.tell(events.Drafted(segment))
                await trio.sleep(_POLL_S if self._is_publisher else _IDLE_POLL_S)
        finally:
            self._drop(events.DropDrafts(but=None))

    @property
    def _is_publisher(self) -> bool:
        return self._driver.core.conditions.publishing_key is not None

    def _open(self, action: events.OpenDraft) -> None:
        self._storage.items[action.draft.item] = DraftItem(self._folder, action.draft)

    def _keep(self, action: events.KeepSegment) -> None:
        """A draft's first segment makes its folder, so its chunks wait for that one only."""
        draft = action.segment.item
        awaited_by = None if draft in self._storage.items else draft
        self._storage.chores.add(awaited_by, partial(self._folder.add, action.segment))

    def _promote(self, action: events.Promote) -> None:
        promote = partial(self._folder.promote, action.draft, action.patch)
        self._storage.chores.add(action.patch.item, promote)

    def _drop(self, action: events.DropDrafts) -> None:
        self._storage.chores.add(action.but, partial(self._folder.clear, action.but))
