"""A stolen publishing key signs manifests with each field at its extremes."""

from pulse_p2p.protocols.messages.link import Records
from pulse_p2p.protocols.records.signed import sign
from tests.protocols.core.harness import Harness
from tests.protocols.extremes import well_formed
from tests.protocols.runs import PaperRun


def test_no_value_in_a_manifest_stops_a_node_from_following_the_next_epoch():
    run = PaperRun(base_every=2)
    run.publish(2)
    lies = list(well_formed(lambda lie: sign(lie, run.key), run.publish()))
    run.rotate_key(run.manifests[1])
    first_epoch = next(iter(run.inventory.ledger.records.values()))
    true = run.publish()
    assert len(lies) > 15
    for lie in lies:
        inventory = run.follower([0, 1], first_epoch)
        node = Harness(inventory, conditions={"free_bytes": 10**12, "max_disk": 10**11})
        node.learn(lie)
        node.wait(100)
        node.link(2)
        node.hear(2, Records([run.inventory.ledger.epoch.raw, true.raw]))
        node.supply_patches(true)
        assert inventory.newest_held() == true
