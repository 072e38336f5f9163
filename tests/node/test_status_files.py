import errno
import threading

import trio

from pulse_p2p.node import status
from tests.node.swarms import publish, until
from tests.runs import Run


async def test_a_section_is_written_off_the_loop_and_removed_with_its_job(tmp_path, monkeypatch):
    is_writing, may_finish, replace = threading.Event(), threading.Event(), status._replace

    def slowly(*arguments):
        is_writing.set()
        assert may_finish.wait(30)
        replace(*arguments)

    monkeypatch.setattr(status, "_replace", slowly)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(status.keep_reporting, tmp_path, "work", lambda: status.Section("busy"))
        await until(is_writing.is_set)
        may_finish.set()
        assert await until(lambda: status.sections(tmp_path)) == {"work": status.Section("busy")}
        nursery.cancel_scope.cancel()
    assert not list(tmp_path.iterdir())


async def test_a_cancelled_task_can_still_save_its_last_table(tmp_path):
    with trio.CancelScope() as scope:
        scope.cancel()
        await status.save(tmp_path / status.VOLUNTEERS, [status.VolunteerEntry("ann")])
    assert status.volunteers(tmp_path) == [status.VolunteerEntry("ann")]


async def test_a_node_outlives_a_failure_to_read_its_sections(tmp_path, start, monkeypatch):
    looks = []

    def sections(_):
        looks.append(None)
        raise OSError(errno.EMFILE, "Too many open files")

    await publish(Run(tmp_path))
    monkeypatch.setattr(status, "sections", sections)
    await start("publisher")
    await until(lambda: len(looks) >= 2)
    assert status.read(tmp_path / "publisher" / status.LIVE, status.Live)
