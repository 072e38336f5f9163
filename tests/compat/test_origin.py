"""A run with an origin, of which release 0.1.0 knows nothing."""

from tests.checkpoints import write_chain
from tests.commands import cli
from tests.compat.test_release import assert_receives, new  # noqa: F401
from tests.hubs import use_cache


def test_the_release_follows_and_seeds_and_blames_nobody(old, new, tmp_path, monkeypatch):  # noqa: F811
    (origin, *folders), home = write_chain(tmp_path, 4, weights=20_000), tmp_path / "home"
    use_cache(monkeypatch, tmp_path / "cache", origin)
    cli("init", "--home", home)
    cli("publish", folders[0], "--home", home, "--origin", "lab/toy")
    invite = old.start(follower := tmp_path / "follower", new.start(home))
    assert_receives(old, follower, 0, folders)
    for folder in folders[1:]:
        cli("publish", folder, "--home", home, "--base-every", 2)
    assert_receives(old, follower, 2, folders)
    new.stop()  # so nobody has the origin's patch
    monkeypatch.setattr("pulse_p2p.protocols.core.transfers.STALL_S", 0.1)
    new.start(joiner := tmp_path / "joiner", invite)
    assert_receives(new, joiner, 2, folders)
    assert old.warnings() == []
    assert [line for line in new.warnings() if "using the cached commit" not in line] == []
