from pulse_p2p.protocols.policy.subnets import evicted_for


def test_the_newest_of_the_most_crowded_subnet_leaves():
    assert evicted_for("c", {"a": [1], "b": [2, 3, 4]}) == 4
    assert evicted_for("a", {"a": [1], "b": [2, 3, 4]}) == 4


def test_nobody_leaves_unless_that_evens_the_subnets_out():
    assert evicted_for("a", {"a": [1], "b": [2, 3]}) is None
    assert evicted_for("c", {"a": [1], "b": [2]}) is None
    assert evicted_for("a", {}) is None
