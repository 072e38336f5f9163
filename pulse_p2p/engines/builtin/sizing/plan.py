"""Decides where a model runs, at what precision, and what is done with the memory that is left.

The first way that fits is taken: an accelerator before the CPU, then full precision before 8 bits,
then llama.cpp before torch. A way fits if every limit has room for its peak, which comes while a
new version is prepared beside a full batch. That counts:

- the weights, and what a step computes with;
- the host copy and a version's changes, which go to disk if they would crowd out the cache;
- a cache for at least one short rollout, which grows into what is left.

`scripts.bench.guest` sets these estimates beside real peaks.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from pulse_p2p.common.memory import Limit
from pulse_p2p.common.units import show_bytes
from pulse_p2p.engines.builtin.cells import cache_bytes_for
from pulse_p2p.engines.builtin.sizing.sizes import VALUE_BYTES, Sizes
from pulse_p2p.engines.choices import Backend
from pulse_p2p.errors import Unavailable
from pulse_p2p.weights.precision import CHANGES_SHARE, EARLY_SHARE, Precision, working_bytes

_SHORT_TOKENS = 4096  # with a smaller cache, a volunteer could finish few rollouts
_LONG_TOKENS = 32768  # a cache of this size is worth the writes of a host copy on disk
_RUNNING_BYTES = 200_000_000  # the codec, the model's code and the HTTP server, once they have run
# Threads reserve stacks and heaps that they hardly touch, which only ulimits count.
_THREADS_BYTES, _CORE_BYTES = 450_000_000, 75_000_000
_KERNELS_BYTES = 300_000_000  # an accelerator's libraries, once they have run
_TOKENIZER_GROWTH = 12  # from its files to its tables
_CACHE_GROWTH = 1.25  # attention over a long row gathers one layer's cells, and masks them
_CPU_SLICE_TOKENS, _SLICE_TOKENS = 512, 2048
_NO_8BIT = (
    "but this run takes no 8-bit work; its owner can allow it with `gateway --precision 8bit`"
)
_REMEDIES = {
    "machine": "close other programs",
    "cgroup": "raise the container's or the service's limit",
    "GPU": "close other programs that use it",
}


class OnDisk(Enum):
    """What is kept in a file to save memory. More of it means more writes to a household's SSD."""

    NOTHING = auto()
    LARGE_CHANGES = auto()  # as after a jump over many versions
    HOST_COPY = auto()  # and those changes too


@dataclass(frozen=True)
class Wishes:
    """The volunteer's flags. None leaves a choice to us."""

    backend: Backend = Backend.AUTO
    precision: Precision | None = None
    device: str | None = None
    dtype: str = "auto"
    max_bytes: int | None = None  # of the host's memory, and of an accelerator's
    max_batch: int = 32
    has_copy_on_disk: bool = False


@dataclass(frozen=True)
class Place:
    """A device, as one back end sees it."""

    backend: Backend
    device: str = "cpu"
    free_bytes: int | None = None  # an accelerator's
    shares_memory: bool = True  # with the host
    copies_head: bool = False  # a head that is tied to the embeddings is held twice

    @property
    def is_cpu(self) -> bool:
        return self.free_bytes is None


@dataclass(frozen=True)
class Machine:
    limits: Sequence[Limit]  # on the host's memory
    places: Sequence[Place]
    disk_bytes: int  # what a host copy may take
    llama_lacks: Mapping[Precision, str] = field(default_factory=dict)  # why it is not to be used
    cores: int = 1


class Need(NamedTuple):
    """What a way takes of one limit, with all that the process has already."""

    limit: Limit
    size_bytes: int
    is_of_device: bool = False

    @property
    def spare_bytes(self) -> int:
        return self.limit.room_bytes - self.size_bytes


@dataclass(frozen=True)
class Plan:
    place: Place
    precision: Precision
    on_disk: OnDisk
    cache_bytes: int  # what the back end is expected to take
    cache_cap_bytes: int = 0  # and what it may, since only it knows what a token takes
    host_bytes: int = 0  # the most that it takes
    device_bytes: int = 0  # likewise, of an accelerator's own
    why_torch: str | None = None

    @property
    def text(self) -> str:
        place, host = self.place, f"{show_bytes(self.host_bytes)} of memory"
        how = "at full precision" if self.precision == Precision.FULL else "in 8 bits"
        card = "" if place.shares_memory else f" and {show_bytes(self.device_bytes)} on the GPU"
        copy = ", and its host copy on disk" if self.on_disk == OnDisk.HOST_COPY else ""
        return (
            f"runs {how} in {place.backend} on {'the CPU' if place.is_cpu else place.device}"
            f"{f', since {self.why_torch}' if self.why_torch else ''}. It takes at most {host}"
            f"{card}, with a cache of {show_bytes(self.cache_bytes)}{copy}"
        )


def decide(sizes: Sizes, machine: Machine, wishes: Wishes, *, may_fall: bool = True) -> Plan:
    """Raises if nothing fits. Without `may_fall`, only the volunteer's own flag gives 8 bits."""
    fallen = [Precision.EIGHT_BIT] if may_fall else []
    precisions = [wishes.precision] if wishes.precision else [Precision.FULL, *fallen]
    if not (ways := _ways(sizes, machine, wishes, precisions)):
        raise Unavailable(f"{machine.llama_lacks[precisions[0]]}; use --backend torch")
    if plan := next(filter(None, map(_Way.plan, ways)), None):
        return replace(plan, why_torch=_why_torch(plan, machine, wishes))
    # Of each device, the way that comes nearest.
    nearest = {way.place.is_cpu: way for way in sorted(ways, key=lambda w: w.lack().spare_bytes)}
    first, *others = (nearest[is_cpu] for is_cpu in sorted(nearest))
    how = "at full precision" if first.precision == Precision.FULL else "even in 8 bits"
    said = f"{how} this model needs {first.shortfall()}"
    said += "".join(f"; on the CPU it needs {way.shortfall()}" for way in others)
    if any(way.plan() for way in _ways(sizes, machine, wishes, [Precision.EIGHT_BIT])):
        remedy = "with --precision 8bit" if wishes.precision else f"in 8 bits, {_NO_8BIT}"
        raise Unavailable(f"{said}. It would fit {remedy}")
    raise Unavailable(f"{said}; {first.remedy()}, or only seed with `pulse-p2p node`")


def _ways(
    sizes: Sizes, machine: Machine, wishes: Wishes, precisions: Sequence[Precision]
) -> list["_Way"]:
    ways = [
        _Way(sizes, machine, wishes, place, precision)
        for place in machine.places
        for precision in precisions
        if place.backend == Backend.TORCH or precision not in machine.llama_lacks
    ]
    return sorted(ways, key=lambda way: way.rank)


def _why_torch(plan: Plan, machine: Machine, wishes: Wishes) -> str | None:
    if wishes.backend != Backend.AUTO or plan.place.backend != Backend.TORCH:
        return None
    if reason := machine.llama_lacks.get(plan.precision):
        return reason
    rivals = (place for place in machine.places if place.backend != Backend.TORCH)
    kind = plan.place.is_cpu, plan.place.shares_memory
    if any((place.is_cpu, place.shares_memory) == kind for place in rivals):
        return "llama.cpp would need more memory"
    return "this build of llama.cpp cannot use that device"


class _Way:
    """One place and one precision."""

    def __init__(
        self, sizes: Sizes, machine: Machine, wishes: Wishes, place: Place, precision: Precision
    ) -> None:
        self.place, self.precision = place, precision
        self._sizes, self._machine, self._wishes = sizes, machine, wishes
        is_torch, is_full = place.backend == Backend.TORCH, precision == Precision.FULL
        self.rank = place.is_cpu, place.shares_memory, not is_full, is_torch
        self._published_bytes = published = sizes.published_bytes
        dtype = sizes.dtype if wishes.dtype == "auto" else wishes.dtype
        value_bytes = VALUE_BYTES.get(dtype) if is_torch else None
        self._token_bytes = max(sizes.cached_values * (value_bytes or 2), 1)
        self._weights_bytes = weights = sizes.weights_bytes(precision, value_bytes)

        # llama.cpp keeps the embeddings on the host, and looks tokens up there.
        embeddings = 0 if is_torch else sizes.largest.weights_bytes(precision)
        self._weights_bytes += embeddings * (place.copies_head and not sizes.has_own_head)
        self._left_behind_bytes = 0 if place.shares_memory else embeddings

        # From a copy in memory, torch builds on the host, and copies what it casts or stacks.
        is_copied = is_torch and (weights != published or sizes.is_mixture)
        building_bytes = is_copied * (published if place.is_cpu else weights)
        tensor_bytes = 2 * sizes.largest.published_bytes  # one is copied while it is written
        early_bytes = int(EARLY_SHARE * published)
        large_bytes = int(CHANGES_SHARE * published) + early_bytes + tensor_bytes
        self._copy_bytes = {  # with the changes; a dense step is decoded early, and then joined
            OnDisk.NOTHING: published + max(building_bytes, 2 * published + tensor_bytes),
            OnDisk.LARGE_CHANGES: published + max(building_bytes, large_bytes),
            OnDisk.HOST_COPY: working_bytes(sizes.tensors) + early_bytes,
        }

        tokens = _SLICE_TOKENS if is_torch and not place.is_cpu else _CPU_SLICE_TOKENS
        self._step_bytes = 4 * tokens * (3 * sizes.inner_width + 6 * sizes.width)
        # The sampler's copies of a batch's logits, or those of a prompt that is being scored.
        self._logits_bytes = 4 * sizes.vocabulary * max(8 * wishes.max_batch, 2 * _CPU_SLICE_TOKENS)

    def plan(self) -> Plan | None:
        choices = [self._least(on_disk) for on_disk in self._choices() if self._has_disk(on_disk)]
        roomy = [replace(plan, cache_bytes=self._cache_for(_LONG_TOKENS)) for plan in choices]
        fitting = (p for p in (*roomy, *choices[::-1]) if self._tightest(p).spare_bytes >= 0)
        return next(map(self._enlarged, fitting), None)

    def lack(self) -> Need:
        """The tightest limit, with as much on disk as there is room for."""
        choices = [*filter(self._has_disk, self._choices())] or self._choices()
        return self._tightest(self._least(choices[-1]))

    def shortfall(self) -> str:
        if (need := self.lack()).spare_bytes >= 0:
            size, free = self._published_bytes, max(self._machine.disk_bytes, 0)
            return f"{show_bytes(size)} of disk for its host copy, and {show_bytes(free)} is free"
        # The size is rounded up, so that it is enough when it is given as a limit.
        size_text, room = show_bytes(1.02 * need.size_bytes), show_bytes(need.limit.room_bytes)
        if need.is_of_device:
            has = "it has {} free" if need.limit.source == "GPU" else "--max-memory allows {}"
            return f"{size_text} on {self.place.device}, and {has.format(room)}"
        match need.limit.source:
            case "machine":
                return f"{size_text} of memory, and this machine has {room} free"
            case "cgroup":
                return f"{size_text} of memory, and its cgroup leaves {room}"
            case source:
                return f"{size_text} of memory, and {source} allows {room}"

    def remedy(self) -> str:
        if (need := self.lack()).spare_bytes >= 0:
            return "name another disk in --host-copy"
        if self._tightest(self._least(OnDisk.HOST_COPY)).spare_bytes >= 0:
            return f"make room for {show_bytes(self._published_bytes)} more on disk"
        if need.limit.source in ("machine", "GPU") and need.size_bytes > 2 * need.limit.room_bytes:
            return "use a larger machine"
        return _REMEDIES.get(need.limit.source, f"raise {need.limit.source}")

    def _choices(self) -> list[OnDisk]:
        is_forced = self._wishes.has_copy_on_disk or self.precision != Precision.FULL
        return [OnDisk.HOST_COPY] if is_forced else list(OnDisk)

    def _has_disk(self, on_disk: OnDisk) -> bool:
        return on_disk == OnDisk.NOTHING or self._machine.disk_bytes >= self._published_bytes

    def _least(self, on_disk: OnDisk) -> Plan:
        return Plan(self.place, self.precision, on_disk, self._cache_for(_SHORT_TOKENS))

    def _cache_for(self, tokens: int, rows: int = 1) -> int:
        """A back end holds a few recurrent states beside those of its rows."""
        states_bytes = self._sizes.state_bytes * (2 * rows + 4)
        return rows * min(tokens, self._sizes.context) * self._token_bytes + states_bytes

    def _enlarged(self, plan: Plan) -> Plan:
        """Gives the cache what is left, or its share of what other programs may want too."""
        needs = [*self._device_needs(plan), *self._host_needs(plan)]
        needs = [n for n in needs if self.place.shares_memory or n.is_of_device]
        cap_bytes = plan.cache_bytes + int(min(n.spare_bytes for n in needs) / _CACHE_GROWTH)
        context = self._sizes.context
        cache_bytes = min(cap_bytes, self._cache_for(context, self._wishes.max_batch))
        for limit in (n.limit for n in needs if n.limit.source in ("machine", "GPU")):
            sizes = limit.free_bytes - self._weights_bytes, self._cache_for(context), cache_bytes
            cache_bytes = cache_bytes_for(*sizes, is_host=limit.source == "machine")
        plan = replace(plan, cache_bytes=cache_bytes, cache_cap_bytes=cap_bytes)
        resident = (n for n in self._host_needs(plan) if not n.limit.source.startswith("ulimit"))
        return replace(
            plan,
            host_bytes=max(need.size_bytes for need in resident),
            device_bytes=max((need.size_bytes for need in self._device_needs(plan)), default=0),
        )

    def _tightest(self, plan: Plan) -> Need:
        needs = *self._device_needs(plan), *self._host_needs(plan)
        return min(needs, key=lambda need: need.spare_bytes)

    def _running_bytes(self, plan: Plan) -> int:
        """What is on the device, which may be the CPU."""
        cache_bytes = math.ceil(_CACHE_GROWTH * plan.cache_bytes)
        return self._weights_bytes - self._left_behind_bytes + self._step_bytes + cache_bytes

    def _device_needs(self, plan: Plan) -> Iterator[Need]:
        if self.place.free_bytes is not None:
            size_bytes = self._running_bytes(plan) + self._logits_bytes // 4 + _KERNELS_BYTES
            yield Need(Limit("GPU", self.place.free_bytes, 0), size_bytes, True)
            if self._wishes.max_bytes is not None:
                yield Need(Limit("--max-memory", self._wishes.max_bytes, 0), size_bytes, True)

    def _host_needs(self, plan: Plan) -> Iterator[Need]:
        size_bytes = (
            _RUNNING_BYTES + _TOKENIZER_GROWTH * self._sizes.files_bytes + self._logits_bytes
        )
        size_bytes += self._left_behind_bytes + self._running_bytes(plan) * self.place.shares_memory
        size_bytes += self._copy_bytes[plan.on_disk]
        for limit in self._machine.limits:
            reserved_bytes = _THREADS_BYTES * limit.source.startswith("ulimit")
            reserved_bytes += _CORE_BYTES * self._machine.cores * (limit.source == "ulimit -v")
            yield Need(limit, limit.used_bytes + size_bytes + reserved_bytes)
