"""The limits on this process's memory. The cgroups here are made-up folders."""

import subprocess
import sys

import pytest

from pulse_p2p.common import memory

GB = 10**9
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these limits")


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Gives the free bytes that are found in these folders, each given with its files."""
    monkeypatch.setattr(memory, "_PROC", tmp_path)

    def free_in(kind, membership, folders, root="/"):
        (tmp_path / "cgroup").write_text(f"3:cpu:/other\n{membership}\n")
        mounts = (
            f"1 0 0:1 / / rw - ext4 /dev/a rw\n2 1 0:2 {root} {tmp_path} rw a:1 - {kind} x rw\n"
        )
        (tmp_path / "mountinfo").write_text(mounts)
        for folder, files in folders.items():
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (tmp_path / folder / f"memory.{name}").write_text(f"{content}\n")
        return [limit.free_bytes for limit in memory.limits() if limit.source == "cgroup"]

    return free_in


def test_an_ancestors_limit_counts_and_its_cached_files_are_free(cgroups):
    stat = f"anon {2 * GB}\nactive_file {GB}\ninactive_file {2 * GB}"
    own = {"max": "max", "high": 7 * GB, "current": GB, "stat": "anon 5"}
    above = {"max": 6 * GB, "high": "max", "current": 5 * GB, "stat": stat}
    assert cgroups("cgroup2", "0::/a/b", {"a/b": own, "a": above}) == [6 * GB, 4 * GB]


def test_a_container_sees_its_own_cgroup_as_the_root_and_the_limit_above_it(cgroups):
    stat = f"hierarchical_memory_limit {3 * GB}\ntotal_inactive_file {GB}"
    files = {"limit_in_bytes": 1 << 62, "usage_in_bytes": 2 * GB, "stat": stat}
    assert min(cgroups("cgroup", "4:memory:/docker/x", {".": files}, "/docker/x")) == 2 * GB


def test_a_cgroup_that_does_not_control_memory_sets_no_limit(cgroups):
    assert cgroups("cgroup2", "0::/a", {"a": {}}) == []


@pytest.mark.parametrize("flag", ["-v", "-d"])
def test_what_a_ulimit_is_said_to_leave_can_be_had_and_no_more(flag):
    program = (
        "from pulse_p2p.common.memory import free_bytes; free = free_bytes(); "
        "bytes(free - 10**7); print('had'); bytes(free + 10**7)"
    )
    command = ["bash", "-c", f'ulimit {flag} 300000; exec "$@"', "-", sys.executable, "-c", program]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "had\n" and "MemoryError" in done.stderr
