from pulse_p2p.store.drafts import DRAFTS
from pulse_p2p.store.home import Home
from pulse_p2p.store.publish import publish
from pulse_p2p.weights.checkpoint import Checkpoint
from tests.checkpoints import write_chain
from tests.compat.test_release import ask, assert_receives, new  # noqa: F401
from tests.drafts import MODEL, halfway, small_segments  # noqa: F401
from tests.processes import eventually


def test_an_old_node_takes_no_notice_of_a_draft(old, new, small_segments, tmp_path):  # noqa: F811
    publisher, early, late = (tmp_path / name for name in ("publisher", "early", "late"))
    chain = write_chain(tmp_path, 2, **MODEL)
    new.command("init", "--home", publisher)
    new.command("publish", chain[0], "--home", publisher)
    invite = new.start(publisher)
    old.start(late, new.start(early, invite))
    assert_receives(old, late, 0, chain)
    eventually(lambda: ask(old, "status", late)["peers"] == 2)
    with halfway(lambda: publish(Home(publisher), Checkpoint(chain[1]))):
        eventually(lambda: any((early / DRAFTS).glob("*/patch")))
    assert_receives(old, late, 1, chain)
    assert_receives(new, early, 1, chain)
    assert ask(old, "status", late)["peers"] == 2
    assert (old.warnings(), new.warnings()) == ([], [])
