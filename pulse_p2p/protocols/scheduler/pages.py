"""What this node holds, page by page."""

from collections.abc import Iterable

from pulse_p2p.protocols.scheduler import limits
from pulse_p2p.protocols.scheduler.events import ItemId, Share
from pulse_p2p.protocols.transfer import PAGE_CHUNKS

PageKey = tuple[ItemId, int]
ChunkKey = tuple[ItemId, int]


class ItemState:
    def __init__(self, share: Share, now: float) -> None:
        self.id = share.item
        self.priority = share.priority
        self.chunk_count = 0
        self.chunk_bytes = float(max(1, share.chunk_bytes))
        self.pages: list[Page] = []
        self.incomplete: dict[int, Page] = {}
        self.idle_turns = 0
        self.supplied_at = now  # other than through a relay
        self.grow(share)

    def grow(self, share: Share) -> list["Page"]:
        """Add any further chunks that `share` counts. Returns the pages that they are on."""
        first, count = self.chunk_count // PAGE_CHUNKS, -(-share.chunk_count // PAGE_CHUNKS)
        self.bulk = count > 1 or share.chunk_bytes > limits.MAX_PATCH_CHUNK_BYTES
        if share.chunk_count <= self.chunk_count:
            return []
        self.chunk_count, masks = share.chunk_count, _page_masks(share.held, share.chunk_count)
        self.pages += (Page(self, number) for number in range(len(self.pages), count))
        for page in self.pages[first:]:
            page.size = min(PAGE_CHUNKS, self.chunk_count - page.start)
            page.all = (1 << page.size) - 1
            page.held |= masks[page.number]
            page.unsent |= masks[page.number] if share.origin else 0
            if page.missing:
                self.incomplete[page.number] = page
        return self.pages[first:]

    def observe(self, size_bytes: int) -> None:
        """Follow the chunks' real sizes, quickly upwards: too small a guess clogs a link."""
        weight = 0.5 if size_bytes > self.chunk_bytes else 0.1
        self.chunk_bytes += weight * (max(1, size_bytes) - self.chunk_bytes)


class Page:
    def __init__(self, item: ItemState, number: int) -> None:
        self.item = item
        self.number = number
        self.key: PageKey = (item.id, number)
        self.start = number * PAGE_CHUNKS
        self.size = self.all = self.held = 0
        self.ordered = 0  # expected from some peer in good time
        self.late = 0  # these may have been ordered from several peers
        self.unsent = 0  # only we have these

    @property
    def missing(self) -> int:
        return self.all & ~self.held

    @property
    def rank(self) -> tuple[int, int]:
        """Lower goes first. Taking pages in order keeps newcomers useful to each other."""
        return self.item.priority, self.number


class ItemStates(dict[ItemId, ItemState]):
    def page(self, item_id: ItemId, number: int) -> Page | None:
        item = self.get(item_id)
        return item.pages[number] if item and 0 <= number < len(item.pages) else None

    def locate(self, item_id: ItemId, index: int) -> tuple[Page, int] | None:
        """A chunk's page, and its mask there."""
        number, position = divmod(index, PAGE_CHUNKS)
        page = self.page(item_id, number)
        return (page, 1 << position) if page and page.all >> position else None


def _page_masks(held: Iterable[int], chunk_count: int) -> list[int]:
    starts = range(0, chunk_count, PAGE_CHUNKS)
    if held == range(chunk_count):
        return [(1 << min(PAGE_CHUNKS, chunk_count - start)) - 1 for start in starts]
    masks = [0] * len(starts)
    for index in held:
        masks[index // PAGE_CHUNKS] |= 1 << index % PAGE_CHUNKS
    return masks
