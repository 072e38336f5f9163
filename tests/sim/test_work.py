from pulse_p2p.sim.work import Workload, simulate


def test_volunteers_that_come_go_and_cheat_are_kept_busy():
    load = Workload(volunteers=20, duration_s=60, stay_s=300, cheat_share=0.2, choices=4)
    outcome = simulate(load)
    counts = outcome.counts
    assert outcome.busy_share >= 0.9 and outcome.useful_share >= 0.8
    assert counts["left"] and counts["dropped"] and counts["moved"]
    assert counts["from_cheats"] == counts["refused"] == 0
