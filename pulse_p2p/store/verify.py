"""Find damage in a home, and report the damage that has been found.

Whoever finds a damaged item marks it in the index. It then no longer counts as complete, a running
node fetches its bad chunks again, and `known_damage` lists it until that is done.
"""

from collections.abc import Callable, Iterable, Iterator

from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.records.signed import Manifest, Step
from pulse_p2p.protocols.trust.ledger import Ledger
from pulse_p2p.store.home import Home
from pulse_p2p.store.items import Blocks, Item
from pulse_p2p.weights.parallel import map_blocks


def known_damage(home: Home) -> list[str]:
    """One sentence for each damaged record or item that is not yet repaired. Reads no file."""
    found = [f"the stored record {digest.hex()[:12]} is damaged" for digest in home.damaged_records]
    for manifest in _damaged_versions(home):
        named = [(_name(step), step.patch_items) for step in home.steps_to(manifest)]
        named += ("base", manifest.base_items), ("origin patch", manifest.origin_items)
        for what, items in named:
            if not home.damaged.isdisjoint(items):
                found.append(f"the {what} of version {manifest.version} is damaged")
    return found


def complete_items(home: Home, manifest: Manifest) -> Iterator[tuple[str, Item]]:
    """A version's complete items, with names for messages. A list of hashes precedes its item."""
    return _items(home, manifest, lambda item: item in home.complete)


def find_damage(home: Home, manifests: Iterable[Manifest]) -> list[str]:
    """Hash these versions' complete items, and mark and describe those that are damaged."""
    found = []
    for manifest in list(manifests):
        for what, item in complete_items(home, manifest):
            if bad_count := item.chunk_count - _count_intact(item):
                found.append(
                    f"the {what} of version {manifest.version} is damaged "
                    f"({bad_count:,} of {item.chunk_count:,} chunks)"
                )
                home.index.mark_damaged(item.id)
                home.refresh()
    return found


def find_repairs(home: Home) -> None:
    """Clear the mark on each damaged item that is whole again, as after a restore from a backup."""
    for manifest in _damaged_versions(home):
        for _, item in _items(home, manifest, lambda i: i in home.complete or i in home.damaged):
            if item.id in home.damaged and _count_intact(item) == item.chunk_count:
                item.sync()
                home.index.add(complete=[item.id])
                home.refresh()


def check_records(home: Home) -> list[str]:
    """Check every signature and hash from the head backwards, as a node that joins would."""
    ledger, fresh = home.ledger, Ledger(home.run)
    newest_first = ledger.ancestry(ledger.head)
    try:
        for record in (ledger.epoch, *newest_first) if ledger.epoch else ():
            fresh.offer(record.raw)
    except BadInput as error:
        return [str(error)]
    return []


def _damaged_versions(home: Home) -> list[Manifest]:
    found = {m.version: m for item in home.damaged for m in home.versions_with(item)}
    return [found[version] for version in sorted(found)]


def _items(
    home: Home, manifest: Manifest, is_wanted: Callable[[bytes], bool]
) -> Iterator[tuple[str, Item]]:
    origin = manifest.origin if manifest.is_base else None
    named = [(_name(step), step.patch) for step in home.steps_to(manifest)]
    named += ("base info", manifest.base_index), ("origin patch", origin.patch if origin else None)
    for what, metainfo in named:
        for layer in metainfo.layers() if metainfo else ():
            if is_wanted(layer.item):
                yield what, home.blob(layer, compress=layer is manifest.base_index)
            if layer.item not in home.complete:  # so the next one's hashes are unknown
                break
    can_check = manifest.is_base and home.complete.issuperset(manifest.base_items[:-1])
    if can_check and is_wanted(manifest.blocks_item):
        yield "base", home.blocks(manifest)


def _name(step: Step) -> str:
    return "patch" if isinstance(step, Manifest) else f"{step.version - step.start}-version span"


def _count_intact(item: Item) -> int:
    if not isinstance(item, Blocks):
        return sum(1 for _ in item.scan())
    layout = item.table.layout
    return sum(map_blocks(lambda b: item.has(layout.position(b)), layout.blocks, "verifying"))
