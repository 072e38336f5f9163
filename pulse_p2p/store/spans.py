"""Encode spans from the versions that a home holds, so that the trainer keeps nothing for them."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from pulse_p2p.codec.diff import write_patch
from pulse_p2p.common.disk import locked, scratch
from pulse_p2p.errors import Unavailable
from pulse_p2p.protocols.policy import strides
from pulse_p2p.protocols.records.metainfo import Brief
from pulse_p2p.protocols.records.signed import Manifest, Span, sign
from pulse_p2p.store.blobs import install_blob, metainfo_of
from pulse_p2p.store.home import PUBLISH_LOCK, Home, now_ms
from pulse_p2p.store.rebuild import check_rebuilt, diagnosed, open_version

STAGING = ".spans.partial"


def make_spans(home: Home, end: Manifest, starts: Sequence[Manifest]) -> None:
    """Sign and store the spans from these versions to `end`, unless they save too little."""
    with scratch(home.path / STAGING) as tmp:
        made = []
        for start in starts:
            _encode(home, start, end, path := tmp / str(start.version))
            if strides.is_worth_offering(home, start, end, path.stat().st_size):
                made.append((start, path, cast(Brief, metainfo_of(path, kind=Brief))))
        with locked(home.path / PUBLISH_LOCK):  # pruning deletes files that have no record
            home.refresh()
            key, epoch = home.publishing_key(), home.ledger.epoch
            if not (key and epoch and home.holds(end)):
                return
            spans = []
            for start, path, patch in made:
                install_blob(home, path, patch)
                spans.append(sign(Span.between(start, end, patch, epoch, now_ms()), key))
            home.index.add(spans, [item for span in spans for item in span.patch_items])
    home.refresh()


def remake_span(home: Home, span: Span) -> None:
    """Make the very bytes that the publisher signed for."""
    start, end = map(home.ledger.manifest, (span.previous, span.manifest))
    if not (start and end):
        raise Unavailable(f"version {span.start} was pruned")
    with scratch(home.path / STAGING) as tmp:
        _encode(home, start, end, path := tmp / "span")
        if metainfo_of(path, kind=Brief) != span.patch:
            raise Unavailable("this release encodes it differently from the publisher's")
        with locked(home.path / PUBLISH_LOCK):
            install_blob(home, path, span.patch)
            home.index.add(complete=span.patch_items)
    home.refresh()


def _encode(home: Home, start: Manifest, end: Manifest, path: Path) -> None:
    with diagnosed(home, start), diagnosed(home, end):
        made = write_patch(path, open_version(home, start), open_version(home, end))
        check_rebuilt(start, made.old_id)
        check_rebuilt(end, made.new.weights_id)
