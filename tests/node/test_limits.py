"""Rate caps, the monthly budget and the disk."""

import errno
import shutil
import time

import pytest
import trio
import trio.testing

from pulse_p2p.common.disk import Handle
from pulse_p2p.errors import BadInput
from pulse_p2p.node.settings import Settings
from pulse_p2p.node.traffic import Traffic
from pulse_p2p.store import state
from pulse_p2p.store.home import Home, open_index
from tests.node.swarms import publish, until
from tests.runs import Run


async def test_a_new_month_renews_the_budget(tmp_path, nursery, monkeypatch):
    index, changes = open_index(tmp_path), []
    index.set(state.USAGE(state.Usage(5000, 5000, "2001-01", 9000)))
    Settings(monthly_bytes=1000).resolve(index)
    traffic = Traffic(index)
    nursery.start_soon(traffic.run, changes.append)
    await trio.testing.wait_all_tasks_blocked()
    traffic.meters.received(1000)
    await until(lambda: Traffic(index).budget_is_spent)
    monkeypatch.setattr("pulse_p2p.node.traffic._this_month", lambda: "2999-01")
    await until(lambda: changes == [True, False])


def test_limits_last_until_they_are_changed_or_lifted(tmp_path):
    index = open_index(tmp_path)
    limited = Settings(max_up_bytes_per_s=2e4, monthly_bytes=0, upload=False, report=False)
    assert limited.resolve(index) == Settings().resolve(index) == limited
    Settings(monthly_bytes=5, remember=[state.MAX_UP(None), state.UPLOAD(True)]).resolve(index)
    assert Settings().resolve(index) == Settings(monthly_bytes=5, report=False)


async def test_a_spent_budget_pauses_the_node_across_restarts(tmp_path, start):
    run = Run(tmp_path, weights=2_000_000)
    budget_bytes = (await publish(run)).base_bytes // 2
    publisher = await start("publisher")
    node = await start("node", publisher.invite, monthly_bytes=budget_bytes)
    await node.says("data budget is spent")
    await node.stop()
    assert node.taken_bytes + node.given_bytes < budget_bytes + 300_000  # one receive buffer
    node = await start("node")
    await node.says("data budget is spent")
    assert not node.held
    await node.stop()
    await (await start("node", remember=[state.MONTHLY_DATA(None)])).holds(0)


async def test_a_node_with_a_small_budget_tells_the_publisher_why_it_paused(tmp_path, start):
    budget_bytes = (await publish(Run(tmp_path, weights=1_000_000))).base_bytes // 2
    publisher = await start("publisher")
    await start("node", publisher.invite, monthly_bytes=budget_bytes)
    fleet = publisher.node.core.fleet
    await until(lambda: [each.report.reason for each in fleet.listings.values()] == ["data_budget"])


async def test_a_paused_node_follows_manifests_on_its_reserve(tmp_path, start):
    run = Run(tmp_path)
    await publish(run, 2)
    usage = state.Usage(0, 96_000_000, time.strftime("%Y-%m", time.gmtime()), 96_000_000)
    invite = (await start("publisher")).invite
    node = await start("node", invite, monthly_bytes=100_000_000, remember=[state.USAGE(usage)])
    await until(lambda: node.summary().newest == 1)
    await node.says("data budget is spent")
    assert not node.held


async def test_a_download_only_node_gives_no_chunks(tmp_path, start):
    base = await publish(Run(tmp_path))
    publisher = await start("publisher")
    leech = await start("leech", publisher.invite, upload=False)
    await leech.holds(0)
    await publisher.stop()
    other = await start("other", leech.invite)
    await other.says("no peer offers it")
    assert leech.given_bytes < base.base_bytes / 4


async def test_too_small_a_disk_budget_is_named_before_downloading(tmp_path, start):
    base = await publish(Run(tmp_path))
    node = await start("node", (await start("publisher")).invite, remember=[state.MAX_DISK(1000)])
    await node.says("raise --max-disk")
    assert node.taken_bytes < base.base_bytes / 4
    Home(node.path).index.set(state.MAX_DISK(None))
    await node.holds(0)


async def test_a_node_stays_within_its_disk_budget(tmp_path, start):
    run = Run(tmp_path)
    max_disk = int(2.4 * (await publish(run)).base_bytes)
    publisher = await start("publisher")
    node = await start("node", publisher.invite, remember=[state.MAX_DISK(max_disk)])
    for version in range(1, 10):
        await publish(run, base_every=3)
        await node.holds(version)
        await until(lambda: not node.node.core.planner.bases.recipe)
        assert node.node.home.disk_bytes() <= max_disk


async def test_a_nearly_full_disk_is_named_before_downloading(tmp_path, start, monkeypatch):
    base = await publish(Run(tmp_path))
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    node = await start("node", (await start("publisher")).invite)
    await node.says("its disk has 1 kB free")
    assert node.taken_bytes < base.base_bytes / 4
    monkeypatch.undo()
    await node.holds(0)


async def test_a_disk_that_fills_pauses_the_node_until_there_is_room(tmp_path, start, monkeypatch):
    run, write, is_full = Run(tmp_path), Handle.write, True
    await publish(run)

    def write_unless_full(file, offset, data):
        if is_full and file.path.parent.name == "items":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(file, offset, data)

    monkeypatch.setattr(Handle, "write", write_unless_full)
    monkeypatch.setattr("pulse_p2p.protocols.core.storage.PAUSE_S", 0.2)
    node = await start("node", (await start("publisher")).invite)
    await node.says("No space left on device")
    is_full = False
    await node.holds(0)
    run.assert_exact(node.path)


async def test_a_link_too_slow_to_keep_up_says_what_it_needs(tmp_path, start):
    await publish(Run(tmp_path, lr=1e-3, weights=1_000_000), 4)
    node = await start("node", (await start("publisher")).invite, max_down_bytes_per_s=20_000)
    assert "b/s" in (await node.says("keeping up needs")).partition("needs")[2]


async def test_a_joiner_that_the_run_outpaces_still_holds_a_version(tmp_path, start):
    run = Run(tmp_path, lr=1e-3, weights=300_000)
    head = await publish(run, 12)
    assert head.chain_bytes > 3 * head.base_bytes
    invite = (await start("publisher")).invite
    node = await start("node", invite, max_down_bytes_per_s=head.base_bytes)
    await node.holds(0)
    assert node.taken_bytes < 2.2 * head.base_bytes
    run.assert_exact(node.path, 0)


@pytest.mark.parametrize("name", ["\U0001f469\u200d\U0001f52c's lab", "\u0645\u06cc\u200c\u0631"])
def test_a_name_may_have_joined_letters_but_no_other_invisible_character(name):
    assert Settings(name=name).name == name
    for hidden in ("a\u200db", "\u00e9\u202e\u00e9", "\x1b[2J", "\u200d" * 3):
        with pytest.raises(BadInput, match="printable"):
            Settings(name=name + hidden)
