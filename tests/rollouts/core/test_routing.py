"""Work goes where it will finish first. The volunteers are the simulator's."""

import pytest

from pulse_p2p.rollouts.core.policy import Policy
from pulse_p2p.sim.gateway import SimGateway
from pulse_p2p.sim.volunteers import Machine


def step_times(machines, requests, tokens, check_share=0.1, **fields):
    gateway, times = SimGateway(Policy(check_share), 0, check_s=0.01, grain=100), []
    for machine in machines:
        gateway.join(machine)
    for _ in range(8):
        began_at, version = gateway.env.now, gateway.publish()
        asked = {"n": 4, "max_tokens": tokens, "min_version": version} | fields
        ends = [gateway.ask(**asked) for _ in range(requests)]
        gateway.env.run(gateway.env.all_of(ends))
        assert not any(end.value.error for end in ends)
        times.append(gateway.env.now - began_at)
    return times


@pytest.mark.parametrize("requests", [4, 12, 40])
@pytest.mark.parametrize("reply_s", [2, 20, 120])
@pytest.mark.parametrize(("fast_load_s", "slow_load_s"), [(3, 0), (0, 3)])
def test_a_slow_volunteer_does_not_hold_up_a_synchronous_step(
    requests, reply_s, fast_load_s, slow_load_s
):
    fast = [Machine(20 / reply_s, 8, fast_load_s)] * 2
    slow = Machine(2 / reply_s, 8, slow_load_s)
    alone, beside = (
        step_times(each, requests, 20, ignore_eos=True) for each in (fast, [slow, *fast])
    )
    assert sum(beside[1:]) <= 1.3 * sum(alone[1:])  # in the first step, nobody's pace is known


def test_a_slow_volunteer_is_used_while_requests_keep_coming():
    gateway, credits = SimGateway(Policy(), 0, grain=100), []
    gateway.on_credit = credits.append
    slow, *_ = (gateway.join(Machine(pace, 8)) for pace in (0.1, 1, 1))

    def keep_asking():
        while True:
            yield gateway.ask(n=4, max_tokens=20, ignore_eos=True)

    for _ in range(7):
        gateway.env.process(keep_asking())
    gateway.env.run(2400)
    assert sum(credit.volunteer == slow.id for credit in credits) >= 0.8 * 2 * 2400 / 200
    assert gateway.dispatcher.counts["jobs"] - len(credits) <= 6 + 3


@pytest.mark.parametrize("check_share", [0, 0.1])
def test_a_slow_first_token_moves_no_job(check_share):
    gateway = SimGateway(Policy(check_share), 0, grain=100)
    volunteers = [gateway.join(Machine(20, 16, first_token_s=6)) for _ in range(2)]
    for step in range(1, 4):
        gateway.env.run(gateway.env.all_of([gateway.ask(max_tokens=20) for _ in range(16)]))
        assert gateway.dispatcher.counts["jobs"] == 16 * step
        volunteers += [gateway.join(Machine(20, 16, first_token_s=6))] if step == 1 else []
    assert all(gateway.dispatcher.roster.present[each.id].is_proven for each in volunteers)


def test_a_request_with_more_choices_than_slots_is_not_taken_for_stalled():
    gateway = SimGateway(Policy(0), 0)
    for _ in range(2):
        gateway.join(Machine(1, 1))
    ends = [gateway.ask(n=8, max_tokens=20) for _ in range(3)]
    gateway.env.run(gateway.env.all_of(ends))
    assert gateway.dispatcher.counts["jobs"] == gateway.dispatcher.counts["replies"] == 3
