"""How much memory this process may still take, and giving back what it has freed."""

import ctypes
import gc
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

Source = Literal["machine", "cgroup", "ulimit -v", "ulimit -d", "--max-memory", "GPU"]

_PROC = Path("/proc/self")
# For each kind of cgroup: its files of limits, its file of use, and the prefix of its statistics.
_CGROUP_FILES = {
    "cgroup2": (("memory.max", "memory.high"), "memory.current", ""),
    "cgroup": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}


class Limit(NamedTuple):
    source: Source
    free_bytes: int
    used_bytes: int  # by this process, as this limit counts them

    @property
    def room_bytes(self) -> int:
        """All that this process may have."""
        return self.free_bytes + self.used_bytes


def limits(max_bytes: int | None = None) -> list[Limit]:
    """Every limit on this process's memory. Swap is not counted, as a model in it would crawl."""
    use = psutil.Process().memory_info()
    own_bytes = use.rss - getattr(use, "shared", 0)  # the system counts files' pages as free
    found = [Limit("machine", psutil.virtual_memory().available, own_bytes)]
    if max_bytes is not None:
        found.append(Limit("--max-memory", max_bytes - use.rss, use.rss))
    if sys.platform == "linux":
        found += (Limit("cgroup", free, own_bytes) for free in _free_in_cgroups())
        ulimits: list[tuple[Source, int, int]] = [
            ("ulimit -v", resource.RLIMIT_AS, use.vms),
            ("ulimit -d", resource.RLIMIT_DATA, use.data),
        ]
        for source, kind, used_bytes in ulimits:
            if (most_bytes := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                found.append(Limit(source, most_bytes - used_bytes, used_bytes))
    return found


def free_bytes() -> int:
    return min(limit.free_bytes for limit in limits())


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def give_back() -> None:
    """Return freed memory to the system. glibc would keep most of a model's for later use."""
    gc.collect()
    trim()


def trim() -> None:
    """The quick part of `give_back`, which leaves garbage that is in cycles."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def _free_in_cgroups() -> Iterator[int]:
    """A cgroup's use includes cached files, which the kernel drops before it kills anything."""
    for kind, folder in _cgroups():
        limit_files, use_file, prefix = _CGROUP_FILES[kind]
        with suppress(OSError):  # this cgroup does not control memory
            words = (folder / "memory.stat").read_text().split()
            stat = dict(zip(words[::2], words[1::2], strict=True))
            stated = [(folder / name).read_text().strip() for name in limit_files]
            stated.append(stat.get("hierarchical_memory_limit", "max"))  # of ancestors out of sight
            cached_bytes = sum(int(stat.get(f"{prefix}{s}active_file", 0)) for s in ("", "in"))
            used_bytes = int((folder / use_file).read_text()) - cached_bytes
            yield from (int(most) - used_bytes for most in stated if most != "max")


def _cgroups() -> Iterator[tuple[str, Path]]:
    """The kind and folder of this process's cgroups, and of their ancestors."""
    with suppress(OSError):  # /proc is not mounted
        paths = {}
        for line in (_PROC / "cgroup").read_text(errors="replace").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                paths["cgroup" if controllers else "cgroup2"] = Path(path)
        for line in (_PROC / "mountinfo").read_text(errors="replace").splitlines():
            fields, _, about = line.partition(" - ")
            (root, mount), kind = fields.split()[3:5], about.split()[0]
            if kind in paths and paths[kind].is_relative_to(root):
                inner = paths[kind].relative_to(root)
                yield from ((kind, mount / each) for each in (inner, *inner.parents))
