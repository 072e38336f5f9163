"""Joining from the run's origin: real nodes, and the real client against a stand-in for the Hub."""

import os
import shutil
import threading
from unittest.mock import Mock

import pytest
import trio

from pulse_p2p.net import hub_download
from pulse_p2p.publishing.origin import name_origin
from pulse_p2p.store.home import Home
from tests.checkpoints import contents, flip_bit
from tests.hubs import COMMIT, Hub, serving_hub, use_cache
from tests.node.swarms import publish, until
from tests.runs import Run


@pytest.fixture
def run(tmp_path, monkeypatch, request):
    """Two versions, of which the first is a step past the origin. The origin is in the cache."""
    run = Run(tmp_path, weights=1_000_000, lr=3e-7, private=getattr(request, "param", False))
    run.origin = use_cache(monkeypatch, tmp_path / "cache", run.next_checkpoint())
    name_origin(Home(run.path), "lab/toy")
    run.base_bytes = run.publish(2).base_bytes
    return run


@pytest.fixture
def hub(run, tmp_path, monkeypatch, caplog):
    """From here on the cache is empty, and only this Hub has the origin."""
    use_cache(monkeypatch, tmp_path / "joiner's" / "hub")
    with serving_hub(contents(run.origin), tmp_path / "joiner's") as server:
        for name in os.environ.keys() - server.env.keys():
            monkeypatch.delenv(name)
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def join(run, start):
    """Starts the publisher's node and a joiner, and returns that once it has exact weights."""

    async def join(**settings):
        joiner = await start("joiner", (await start("publisher")).invite, **settings)
        await joiner.holds(1)
        run.assert_exact(joiner.path)
        return joiner

    return join


async def test_a_joiner_takes_under_a_tenth_of_the_base_and_then_seeds_it(run, start, caplog):
    publisher = await start("publisher")
    joiner = await start("joiner", publisher.invite)
    await joiner.holds(1)
    assert joiner.taken_bytes < run.base_bytes / 10
    await publisher.stop()
    decliner = await start("decliner", joiner.invite, origin=False)
    await decliner.holds(1)
    assert decliner.taken_bytes > run.base_bytes
    run.assert_exact(decliner.path)
    assert caplog.messages == []


async def test_a_follower_passes_on_the_patch_of_a_later_base(run, start):
    publisher = await start("publisher")
    follower = await start("follower", publisher.invite, origin=False)
    await follower.holds(1)
    base = await publish(run, base_every=2)
    await until(lambda: follower.node.home.origin_bytes(base))
    await publisher.stop()
    joiner = await start("joiner", follower.invite)
    await joiner.holds(2)
    assert joiner.taken_bytes < run.base_bytes / 10
    run.assert_exact(joiner.path)


async def test_only_safetensors_are_downloaded(run, hub, join, caplog):
    assert (await join()).taken_bytes < run.base_bytes / 10
    assert (hub.asked, caplog.messages) == ({"model.safetensors"}, [])


async def test_the_users_own_copy_of_the_origin_will_do(run, hub, join):
    assert (await join(have=run.origin)).taken_bytes < run.base_bytes / 10
    assert hub.answers == 1000


@pytest.mark.parametrize("run", [True], indirect=True)
async def test_a_private_run_does_not_contact_the_hub(hub, join, caplog):
    await join()
    (line,) = caplog.messages
    assert "only with --origin" in line
    assert hub.answers == 1000


async def test_a_wrong_origin_is_noticed_by_its_weights_id(run, join, caplog):
    flip_bit(run.origin / "model.safetensors", 5000)
    await join()
    (line,) = caplog.messages
    assert "are not those that the run names" in line


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("GatedRepo", "it is gated"),
        pytest.param("RepoNotFound", "private or gone", marks=pytest.mark.slow),
        pytest.param("RevisionNotFound", "no longer has that commit", marks=pytest.mark.slow),
    ],
)
async def test_a_refusal_by_the_hub_is_one_line(hub, join, caplog, code, words):
    hub.refusal = 403 if code == "GatedRepo" else 404, {"X-Error-Code": code}
    await join()
    (line,) = caplog.messages
    assert words in line


async def test_files_larger_than_the_run_says_are_not_downloaded(hub, join, caplog):
    hub.files["model.safetensors"] *= 2
    await join()
    (line,) = caplog.messages
    assert "and the run says" in line
    assert hub.asked == set()


def test_a_download_may_take_at_most_half_of_the_free_space(tmp_path, monkeypatch):
    use_cache(monkeypatch, tmp_path)
    size_bytes = shutil.disk_usage(tmp_path).free * 3 // 4
    monkeypatch.setattr(hub_download, "get_hf_file_metadata", lambda _: Mock(size=size_bytes))
    with pytest.raises(hub_download.Refused, match="half of the free space"):
        hub_download.download("lab/toy", COMMIT, size_bytes, ["model.safetensors"])


@pytest.mark.slow
async def test_stopping_ends_a_download_and_leaves_no_part(hub, start, tmp_path, monkeypatch):
    reply, done = Hub.reply, threading.Event()

    def hang(self, *answer):
        return done.wait() if self.command == "GET" else reply(self, *answer)

    monkeypatch.setattr(Hub, "reply", hang)
    joiner = await start("joiner", (await start("publisher")).invite)
    await joiner.says("Downloading the run's origin, lab/toy@c0c0")
    await until(lambda: hub.asked)
    assert list(tmp_path.rglob("*.incomplete"))
    with trio.fail_after(10):
        await joiner.stop()
    done.set()
    assert not list(tmp_path.rglob("*.incomplete"))
