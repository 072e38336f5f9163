"""What this node holds, page by page."""

from collections.abc import Iterable

from pulse_p2p.protocols.messages.transfer import PAGE_CHUNKS
from pulse_p2p.protocols.policy.chunking import MAX_PATCH_CHUNK_BYTES
from pulse_p2p.protocols.scheduler.events import ItemId, Share

PageKey = tuple[ItemId, int]
ChunkKey = tuple[ItemId, int]


class ItemState:
    def __init__(self, share: Share, now: float) -> None:
        self.id = share.item
        self.priority = share.priority
        self.chunk_count = share.chunk_count
        self.chunk_bytes = float(max(1, share.chunk_bytes))
        self.pages = [
            Page(self, number, held, share.origin)
            for number, held in enumerate(_page_masks(share.held, share.chunk_count))
        ]
        self.incomplete = {page.number: page for page in self.pages if page.missing}
        self.bulk = len(self.pages) > 1 or share.chunk_bytes > MAX_PATCH_CHUNK_BYTES
        self.idle_turns = 0
        self.supplied_at = now  # other than through a relay

    def grow(self, share: Share) -> list["Page"]:
        """Add any further chunks that `share` counts. Returns the pages that they are on."""
        if share.chunk_count <= self.chunk_count:
            return []
        first, self.chunk_count = self.chunk_count // PAGE_CHUNKS, share.chunk_count
        for number, held in list(enumerate(_page_masks(share.held, share.chunk_count)))[first:]:
            longer = Page(self, number, held, share.origin)
            if number == len(self.pages):
                self.pages.append(longer)
            page = self.pages[number]  # orders and offers refer to this one, so it must stay
            page.size, page.all = longer.size, longer.all
            page.held, page.unsent = page.held | longer.held, page.unsent | longer.unsent
            if page.missing:
                self.incomplete[number] = page
        return self.pages[first:]

    def observe(self, size_bytes: int) -> None:
        """Follow the chunks' real sizes, quickly upwards: too small a guess clogs a link."""
        weight = 0.5 if size_bytes > self.chunk_bytes else 0.1
        self.chunk_bytes += weight * (max(1, size_bytes) - self.chunk_bytes)


class Page:
    def __init__(self, item: ItemState, number: int, held: int, origin: bool) -> None:
        self.item = item
        self.number = number
        self.key: PageKey = (item.id, number)
        self.start = number * PAGE_CHUNKS
        self.size = min(PAGE_CHUNKS, item.chunk_count - self.start)
        self.all = (1 << self.size) - 1
        self.held = held
        self.ordered = 0  # expected from some peer in good time
        self.late = 0  # these may have been ordered from several peers
        self.pushed_bytes = 0.0  # that we have sent without an offer
        self.unsent = held if origin else 0  # only we have these

    @property
    def size_bytes(self) -> float:
        return self.size * self.item.chunk_bytes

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
