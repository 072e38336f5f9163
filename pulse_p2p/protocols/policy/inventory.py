"""What one node has: a ledger, the items that are complete, and so the versions that it holds.

A version is *held* if its base is complete, or if its patch or one of its spans is complete and the
version that this starts from is held.

A new version or a finished item updates what is held in place, so a step costs the same however
long the history is. Only a loss or a change further back makes us work it out again.
"""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile

from pulse_p2p.protocols.records.signed import GuestList, Manifest, Span, Step
from pulse_p2p.protocols.trust.ledger import Ledger


class Inventory:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.guests: GuestList | None = None  # as stored
        self.complete: set[bytes] = set()
        self.damaged: set[bytes] = set()  # these were complete until damage was found
        self.spans: dict[bytes, Span] = {}  # by their own hashes, in the order that they came
        self._spans_to: dict[bytes, list[Span]] = {}  # by the hash of the manifest at that end
        self._spans_from: dict[bytes, list[Span]] = {}
        self._finished: list[bytes] = []  # newly complete items, until `_catch_up` counts them
        self._start_again(None)

    def _start_again(self, line: dict[int, Manifest] | None) -> None:
        self._line = line  # the ledger's line that the fields below describe
        self._last = self._newest_held = -1
        self._news: list[Manifest] | None = None
        self._held: dict[int, Manifest] = {}
        self._is_sorted = True
        self._bases: list[Manifest] = []
        self._missing_patches: OrderedDict[int, Manifest] = OrderedDict()
        self._by_item: dict[bytes, list[Manifest]] = {}

    def mark(self, item: bytes, intact: bool | None) -> None:
        """Note that an item is complete (True), damaged (False) or deleted (None)."""
        if not intact and (item in self.complete or (item in self.damaged) != (intact is False)):
            self._line = None
        elif intact and item not in self.complete:
            self._finished.append(item)
        (self.complete.add if intact else self.complete.discard)(item)
        (self.damaged.add if intact is False else self.damaged.discard)(item)

    def add_span(self, span: Span) -> None:
        """Take a span whose signature was checked. It may come before its manifests do."""
        if span.digest in self.spans:
            return
        self._catch_up()
        self.spans[span.digest] = span
        self._spans_to.setdefault(span.manifest, []).append(span)
        self._spans_from.setdefault(span.previous, []).append(span)
        if (end := self.ledger.line.get(span.version)) and end.digest == span.manifest:
            for item in span.patch_items:
                self._by_item.setdefault(item, []).append(end)
            self._judge(end)

    def forget_spans(self, digests: set[bytes]) -> None:
        if digests:
            kept = [span for span in self.spans.values() if span.digest not in digests]
            self.spans, self._spans_to, self._spans_from, self._line = {}, {}, {}, None
            for span in kept:
                self.add_span(span)

    def spans_to(self, manifest: Manifest) -> list[Span]:
        spans = self._spans_to.get(manifest.digest, ())
        return [span for span in spans if span.version == manifest.version]

    def steps_to(self, manifest: Manifest) -> list[Step]:
        """A version's patch and its spans."""
        return [*([manifest] if manifest.patch else []), *self.spans_to(manifest)]

    def items_of(self, manifests: Iterable[Manifest]) -> set[bytes]:
        """Every item that these versions name, complete or not."""
        found: set[bytes] = set()
        for manifest in manifests:
            found.update(manifest.items, *(span.patch_items for span in self.spans_to(manifest)))
        return found

    def has_patch(self, step: Step) -> bool:
        return bool(step.patch) and self.complete.issuperset(step.patch_items)

    def has_base(self, manifest: Manifest) -> bool:
        return manifest.is_base and self.complete.issuperset(manifest.base_items)

    def origin_bytes(self, manifest: Manifest) -> int:
        """The size of a base's patch from the origin, if we have it."""
        origin, items = manifest.origin, manifest.origin_items
        return origin.patch.size_bytes if origin and items and items[-1] in self.complete else 0

    def holds(self, manifest: Manifest) -> bool:
        self._catch_up()
        held = self._held.get(manifest.version)
        return held is not None and held.digest == manifest.digest

    def held(self) -> dict[int, Manifest]:
        """The held versions, in order. Later versions are added to this same dict."""
        self._catch_up()
        if not self._is_sorted:
            self._held, self._is_sorted = dict(sorted(self._held.items())), True
        return self._held

    def newest_held(self) -> Manifest | None:
        self._catch_up()
        return self._held.get(self._newest_held)

    def bases(self) -> list[Manifest]:
        """The line's bases, held or not, oldest first."""
        self._catch_up()
        return self._bases

    def missing_patches(self) -> OrderedDict[int, Manifest]:
        """The line's versions whose patch is not complete, oldest first."""
        self._catch_up()
        return self._missing_patches

    def versions_with(self, item: bytes) -> list[Manifest]:
        """Two versions share an item if they have the same patch, or the same weights."""
        self._catch_up()
        return self._by_item.get(item, [])

    def take_news(self) -> list[Manifest] | None:
        """The versions that appeared or gained something since the last call. None means all."""
        self._catch_up()
        news, self._news = self._news, []
        return news

    def _catch_up(self) -> None:
        if (line := self.ledger.line) is not self._line:
            self._start_again(line)
        while self._finished:
            for manifest in self._by_item.get(self._finished.pop(), ()):
                self._judge(manifest)
        if next(reversed(line), -1) > self._last:
            for version in list(takewhile(self._last.__lt__, reversed(line)))[::-1]:
                self._add(line[version])

    def _add(self, manifest: Manifest) -> None:
        self._last = manifest.version
        for item in self.items_of([manifest]):
            self._by_item.setdefault(item, []).append(manifest)
        if manifest.is_base:
            self._bases.append(manifest)
        if manifest.patch:
            self._missing_patches[manifest.version] = manifest
        self._judge(manifest)

    def _judge(self, first: Manifest) -> None:
        """See whether a version is now held and, if so, whether those after it are too."""
        waiting = [first]
        while waiting:
            version = (manifest := waiting.pop()).version
            if self._news is not None:
                self._news.append(manifest)
            if self.has_patch(manifest):
                self._missing_patches.pop(version, None)
            if version in self._held or not self._can_rebuild(manifest):
                continue
            self._held[version] = manifest
            self._is_sorted &= version > self._newest_held
            self._newest_held = max(self._newest_held, version)
            ends = *(s.version for s in self._spans_from.get(manifest.digest, ())), version + 1
            waiting += filter(None, (self.ledger.line.get(v) for v in ends if v <= self._last))

    def _can_rebuild(self, manifest: Manifest) -> bool:
        for step in self.steps_to(manifest):
            start = self._held.get(step.start)
            if start and start.digest == step.previous and self.has_patch(step):
                return True
        return self.has_base(manifest)
