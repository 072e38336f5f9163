"""A home: the folder in which one node or publisher keeps one run.

    index.sqlite    records, which items are complete, settings
    items/          patches and bases, named by content and never changed once complete
    milestones/     whole versions that the user has saved from pruning
    *.key           the node's identity and, for a publisher, the run's keys
    cache/, tmp/    disposable

Any number of processes may read a home while one node and one publisher write to it.
"""

import stat
import time
from collections.abc import Sequence
from itertools import islice, takewhile
from pathlib import Path

from nacl.signing import SigningKey

from pulse_p2p.common.disk import locked, make_folder, size_of, sync
from pulse_p2p.common.formats import digest_of
from pulse_p2p.errors import BadInput, Damaged, Unavailable
from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.records.invite import MAX_ADDRESSES, Invite
from pulse_p2p.protocols.records.metainfo import Metainfo
from pulse_p2p.protocols.records.signed import Epoch, GuestList, Manifest, Span, parse, sign
from pulse_p2p.protocols.trust import mirror_urls
from pulse_p2p.protocols.trust.ledger import Ledger
from pulse_p2p.store import state
from pulse_p2p.store.base import BaseInfo
from pulse_p2p.store.filesystem import make_private, require_locks
from pulse_p2p.store.index import Index
from pulse_p2p.store.items import Blob, Blocks
from pulse_p2p.store.keys import MAX_KEY_FILE_BYTES, ensure_key, new_key, read_key, write_key
from pulse_p2p.weights.files import Files, files_id

OWNER_KEY, PUBLISHING_KEY = "owner.key", "publishing.key"
IDENTITY_KEY, SECRET_KEY = "identity.key", "secret.key"
PUBLISH_LOCK = "publish.lock"
_INDEX = "index.sqlite"
_MOST_UNFINISHED = 32  # a node downloads patches from the two ends of what it lacks
_PRUNED = (
    ". `pulse-p2p keep VERSION` saves a version before it is pruned, "
    "and `pulse-p2p node --keep-all` fetches any that peers still have"
)


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class Home(Inventory):
    """One thread's view of a home, as of the last `refresh`."""

    def __init__(self, path: Path) -> None:
        if not self.has_run(path):
            raise BadInput(
                f"{path} holds no run; start one with `pulse-p2p init`, "
                "or join one with `pulse-p2p node --join INVITE`"
            )
        self.path = path
        self.items = path / "items"
        self.index = Index(path / _INDEX)
        try:
            self.run = bytes.fromhex(self.index.get(state.RUN) or "")
        except ValueError:
            raise Damaged(f"the run's id in {path / _INDEX} is damaged") from None
        super().__init__(Ledger(self.run, self.index.get(state.LOWEST_EPOCH)))
        self.damaged_records: set[bytes] = set()
        self.deletions = 0  # how many items we have seen pruned
        self._sizes: dict[bytes, int] = {}  # of the finished items, except those in `_unmeasured`
        self._unmeasured: set[bytes] = set()
        self._measured_bytes = 0
        self._stored: set[bytes] = set()
        self._generation, self._position, self._span_position = -1, 0, 0
        self._last_change: int | None = None
        self.refresh()

    @staticmethod
    def has_run(path: Path) -> bool:
        return (path / _INDEX).exists() and Index(path / _INDEX).get(state.RUN) is not None

    @classmethod
    def create(
        cls, path: Path, bootstrap: list[str], *, private: bool = False, mirrors: Sequence[str] = ()
    ) -> "Home":
        """Start a run, with this home as its publisher's."""
        urls = mirror_urls.checked(mirrors, private_run=private)
        with locked(_make(path)):
            if cls.has_run(path):
                raise BadInput(f"{path} already holds a run; name another --home")
            # Only an interrupted `init` leaves an owner key that has signed nothing.
            was_starting = (path / _INDEX).exists() and Index(path / _INDEX).get(state.STARTING)
            if (path / OWNER_KEY).exists() and not was_starting:
                raise BadInput(
                    f"{path} holds a run's {OWNER_KEY}; to recover that run, "
                    "join it with `pulse-p2p node --join INVITE`"
                )
            index = Index(path / _INDEX)
            index.set(state.STARTING(True))
            owner = SigningKey(ensure_key(path / OWNER_KEY))
            publisher = SigningKey(ensure_key(path / PUBLISHING_KEY))
            if private:
                ensure_key(path / SECRET_KEY)
            run, key = bytes(owner.verify_key), bytes(publisher.verify_key)
            epoch = Epoch(run=run, epoch=0, time_ms=now_ms(), publishing_key=key, mirrors=urls)
            epoch = sign(epoch, owner)
            identity = state.RUN(run.hex()), state.SIGNS(epoch.digest.hex())
            access = state.PRIVATE(private), state.COMMON_TICKET(new_key() if private else None)
            index.add([epoch], (), *identity, *access, state.BOOTSTRAP(bootstrap))
        return cls(path)

    @classmethod
    def join(cls, path: Path, invite: Invite) -> "Home":
        """Open a follower's home, making it if need be, and remember the invite."""
        with locked(_make(path)):
            index = Index(path / _INDEX)
            if (run := index.get(state.RUN) or invite.run.hex()) != invite.run.hex():
                raise BadInput(f"{path} holds another run ({run[:12]}); name another --home")
            if invite.secret and cls.has_run(path):
                if invite.secret != cls(path).secret():
                    raise BadInput(f"the invite's secret is not the one that {path} holds")
            elif invite.secret:
                write_key(path / SECRET_KEY, invite.secret)
            if invite.lowest_epoch >= index.get(state.LOWEST_EPOCH):
                index.set(state.INVITED_MIRRORS(invite.mirrors))
            index.set(
                state.RUN(run),
                state.LOWEST_EPOCH(max(invite.lowest_epoch, index.get(state.LOWEST_EPOCH))),
                state.BOOTSTRAP(_distinct([*invite.addresses, *index.get(state.BOOTSTRAP)])),
                state.PRIVATE(bool(invite.secret) or index.get(state.PRIVATE)),
                state.TICKET(invite.ticket or index.get(state.TICKET)),
                state.COMMON_TICKET(index.get(state.COMMON_TICKET) or invite.common),
            )
            sync(path)
        return cls(path)

    def refresh(self) -> bool:
        """Catch up with the disk. Returns whether anything was written since the last time.

        Each cursor moves only after its work is done, so the next call makes up for a failed one.
        """
        generation = self.index.generation
        if generation == self._generation:
            return False
        for position, digest, raw in self.index.records(self._position):
            if digest_of(raw) == digest:
                self.ledger.admit(parse(raw))
                self._stored.add(digest)
            else:
                self.damaged_records.add(digest)
            self._position = position
        for position, digest, raw in self.index.spans(self._span_position):
            if digest_of(raw) == digest and isinstance(span := parse(raw), Span):
                self.add_span(span)  # peers send a damaged one again
                self._stored.add(digest)
            self._span_position = position
        self.guests = self.stored_guests()  # after the records, so it is as new as any of them
        last_change, changed = self.index.changes(self._last_change)
        if changed is None:
            self.damaged_records &= (present := self.index.record_digests())
            if pruned := self._stored - present:
                self.ledger.forget(pruned)
                self.forget_spans(pruned & self.spans.keys())
                self._stored -= pruned
            changed = dict.fromkeys(self.complete | self.damaged) | self.index.items()
        for item, intact in changed.items():
            self.mark(item, intact)
        self._generation, self._last_change = generation, last_change
        return True

    def stored_guests(self) -> GuestList | None:
        raw, known = self.index.get(state.GUEST_LIST), self.guests
        if not raw or (known and raw == known.raw):
            return known if raw else None
        if not isinstance(guests := parse(raw), GuestList):
            raise Damaged(f"the guest list in {self.path / _INDEX} is damaged")
        return guests

    def mark(self, item: bytes, intact: bool | None) -> None:
        super().mark(item, intact)
        self._measured_bytes -= self._sizes.pop(item, 0)
        (self._unmeasured.discard if intact is None else self._unmeasured.add)(item)
        self.deletions += intact is None

    def disk_bytes(self) -> int:
        """What the finished items and the current downloads take, without listing them all."""
        while self._unmeasured:
            item = self._unmeasured.pop()
            self._sizes[item] = size_of(self.item_path(item))
            self._measured_bytes += self._sizes[item]
        missing, bases = self.missing_patches().values(), self.bases()
        ends = *islice(missing, _MOST_UNFINISHED), *islice(reversed(missing), _MOST_UNFINISHED)
        items = self.items_of((*ends, *bases[:1], *bases[-3:]))
        unfinished = (self.item_path(item) for item in items if item not in self._sizes)
        return self._measured_bytes + sum(map(size_of, unfinished))

    def damaged_before(self, kept: set[bytes]) -> set[bytes]:
        """The damaged records that are older than all of `kept`, so can be pruned unrepaired."""
        digests = (digest for _, digest, _ in self.index.records()) if self.damaged_records else ()
        older = takewhile(lambda digest: digest not in kept, digests)
        return self.damaged_records.intersection(older).difference(self.ledger.records)

    def require(self, version: int | None = None) -> Manifest:
        """A held version's manifest; the newest by default."""
        if not (newest := self.newest_held()):
            raise Unavailable(f"{self.path} holds no version yet")
        if version is not None and version not in self.held():
            oldest = min(self.held())
            raise Unavailable(
                f"version {version} is not held here; "
                f"the oldest is {oldest} and the newest {newest.version}"
                + (_PRUNED if 0 <= version < oldest else "")
            )
        return newest if version is None else self.held()[version]

    def item_path(self, item: bytes) -> Path:
        return self.items / item.hex()

    def blob(self, metainfo: Metainfo, *, compress: bool = False) -> Blob:
        """A blob, complete or not. If its hashes are in another blob, that one must be complete."""
        digests = metainfo.digests
        if isinstance(digests, Metainfo):
            digests = self.blob(digests).content()
        item, sizes = metainfo.item, (metainfo.size_bytes, metainfo.chunk_bytes)
        return Blob(item, self.item_path(item), digests, *sizes, compress=compress)

    def base_info(self, manifest: Manifest) -> BaseInfo:
        assert manifest.base_index
        info = BaseInfo.decode(self.blob(manifest.base_index).content())
        found = info.table.weights_id, files_id(info.files)
        if found != (manifest.weights_id, manifest.files_id):
            raise Damaged(f"the base at version {manifest.version} does not match its manifest")
        return info

    def blocks(self, manifest: Manifest) -> Blocks:
        """A base's blocks, complete or not. Its info must be complete."""
        return Blocks(self.item_path(manifest.blocks_item), self.base_info(manifest).table)

    def secret(self) -> bytes | None:
        return read_key(self.path / SECRET_KEY) if self.index.get(state.PRIVATE) else None

    def publishing_key(self) -> SigningKey | None:
        """The current epoch's key, but only in the home that started the epoch.

        Any other home might not know all that the key has signed, and could fork the run.
        """
        path, epoch = self.path / PUBLISHING_KEY, self.ledger.epoch
        if not epoch or self.index.get(state.SIGNS) != epoch.digest.hex() or not path.exists():
            return None
        key = SigningKey(read_key(path))
        return key if bytes(key.verify_key) == epoch.publishing_key else None

    def signer(self) -> tuple[SigningKey, Epoch]:
        """The publishing key and its epoch. Refuses in a home that may not sign."""
        if not ((key := self.publishing_key()) and self.ledger.epoch):
            raise BadInput(
                f"{self.path} does not hold this run's current publishing key; "
                "the run's owner can move publishing here with `pulse-p2p rotate-key`"
            )
        return key, self.ledger.epoch

    def check_no_keys(self, files: Files) -> None:
        """Refuse files that would give away a key of this home, under whatever name."""
        names = OWNER_KEY, PUBLISHING_KEY, IDENTITY_KEY, SECRET_KEY
        for path in filter(Path.exists, map(self.path.joinpath, names)):
            spelt = read_key(path).hex().encode()
            for name, content in files.items():
                if len(content) <= MAX_KEY_FILE_BYTES and spelt in content:
                    raise BadInput(f"{name!r} holds this home's {path.name}; move it away")

    def mirrors(self) -> tuple[str, ...]:
        return mirror_urls.of_run(self.ledger, self.index.get(state.INVITED_MIRRORS))

    def invite(self, addresses: list[str]) -> Invite:
        """An invite that leads to `addresses`, and to the run's bootstrap nodes and mirrors."""
        epoch = self.ledger.epoch.epoch if self.ledger.epoch else self.ledger.lowest_epoch
        known = [*addresses[: MAX_ADDRESSES // 2], *self.index.get(state.BOOTSTRAP)]
        access = self.secret(), self.index.get(state.COMMON_TICKET)
        return Invite(self.run, epoch, tuple(_distinct(known)), *access, mirrors=self.mirrors())


def open_index(path: Path) -> Index:
    """The index of a home that may hold no run, such as a bootstrap node's. Makes the home."""
    with locked(_make(path)):
        return Index(path / _INDEX)


def _make(path: Path) -> Path:
    make_folder(path, 0o700)
    if is_new := not (path / _INDEX).exists():
        # We would delete what is in these folders, or lock other users out of a shared one.
        taken = [name for name in ("tmp", "cache", "items") if any((path / name).glob("*"))]
        if taken or path.stat().st_mode & stat.S_ISVTX:
            raise BadInput(f"{path} is in use for something else; name a new folder as --home")
    make_private(path)
    require_locks(path, is_new=is_new)
    make_folder(path / "items", 0o700)
    return path


def _distinct(addresses: list[str]) -> list[str]:
    return list(dict.fromkeys(addresses))[:MAX_ADDRESSES]
