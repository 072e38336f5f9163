"""Check a home against its signatures and hashes."""

from collections.abc import Iterable, Iterator

from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.ledger import Ledger
from pulse_p2p.protocols.records import Manifest
from pulse_p2p.store.home import Home
from pulse_p2p.store.items import Blocks, Item
from pulse_p2p.weights.parallel import map_blocks


def complete_items(home: Home, manifest: Manifest) -> Iterator[tuple[str, Item]]:
    """What is held of a version, each item after those that vouch for it."""
    for what, parcel in (("patch", manifest.patch), ("base index", manifest.base_index)):
        for layer in parcel.layers() if parcel else ():
            if layer.item not in home.complete:
                break
            yield what, home.blob(layer, compress=layer is manifest.base_index)
    if home.has_base(manifest):
        yield "base", home.blocks(manifest)


def find_damage(home: Home, manifests: Iterable[Manifest]) -> list[str]:
    """Hash these versions' items. Damaged ones stop counting as complete, so a node mends them."""
    found = []
    for manifest in manifests:
        for what, item in complete_items(home, manifest):
            if bad_count := item.chunk_count - _count_intact(item):
                found.append(
                    f"the {what} of version {manifest.version} is damaged "
                    f"({bad_count:,} of {item.chunk_count:,} chunks)"
                )
                home.complete.discard(item.id)
                home.index.mark_damaged(item.id)
    return found


def check_records(home: Home) -> list[str]:
    """Judge the line again from its head, as a newcomer would."""
    found = [f"the stored record {digest.hex()[:12]} is damaged" for digest in home.damaged_records]
    ledger, fresh = home.ledger, Ledger(home.run)
    newest_first = ledger.ancestry(ledger.head)
    try:
        for record in (ledger.epoch, *newest_first) if ledger.epoch else ():
            fresh.offer(record.raw)
    except BadInput as error:
        found.append(str(error))
    return found


def _count_intact(item: Item) -> int:
    if not isinstance(item, Blocks):
        return sum(1 for _ in item.scan())
    layout = item.table.layout
    return sum(map_blocks(lambda b: item.has(layout.position(b)), layout.blocks, "verifying"))
