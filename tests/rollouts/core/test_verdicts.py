import itertools
import math
import random

from pulse_p2p.rollouts.core.verdicts import RECORD_TOKENS, Judge, Reading, Sample, Verdict

NOISE = 0.04
numbers = itertools.count()


def reply(count=50, size=1.0, noise=None, **fields):
    """Readings whose gaps are `size` times what rounding gives."""
    rng = random.Random(seed := next(numbers))
    gaps = (abs(rng.gauss(0, size * NOISE)) for _ in range(count))
    return [Sample(seed, [Reading(next(numbers), gap, 1.0, noise, **fields) for gap in gaps])]


def calibrated():
    judge = Judge()
    while judge.noises["full"].is_due:
        assert judge.weigh("first", reply(noise=NOISE)) == Verdict()
    return judge


def checks_until_fault(judge, worker, make):
    return next(count for count in range(1, 100) if judge.weigh(worker, make()).fault)


def test_a_volunteer_twice_as_noisy_as_we_are_earns_a_record_and_keeps_it():
    judge = calibrated()
    verdicts = [judge.weigh("noisy", reply(size=2)) for _ in range(200)]
    new = RECORD_TOKENS // 50 - 1
    assert verdicts == [Verdict()] * new + [Verdict(has_record=True)] * (200 - new)


def test_evidence_adds_up_over_short_replies_and_honest_work_earns_no_credit():
    judge = calibrated()
    for _ in range(100):
        judge.weigh("veteran", reply())
    for worker in "newcomer", "veteran":
        assert 3 < checks_until_fault(judge, worker, lambda: reply(2, margin=15 * NOISE)) <= 5


def test_one_wild_token_costs_the_reply_and_the_record_and_a_second_convicts():
    judge = calibrated()
    assert judge.weigh("w", reply(RECORD_TOKENS)).has_record
    verdict = judge.weigh("w", reply(1, margin=math.inf))
    assert verdict.doubt and not verdict.fault
    assert judge.weigh("w", reply()) == Verdict()
    assert "sampler" in judge.weigh("w", reply(1, margin=math.inf)).fault


def test_the_same_rounding_error_or_the_same_lucky_draw_counts_once():
    judge = calibrated()
    same = reply(1, margin=20 * NOISE, temperature=1.0, hotter=5.0)
    assert all(judge.weigh("w", same) == Verdict() for _ in range(50))
    assert checks_until_fault(judge, "x", lambda: reply(1, temperature=1.0, hotter=5.1)) == 4


def test_a_reply_on_which_the_model_is_noisy_is_judged_by_its_own_noise():
    judge = calibrated()
    assert not judge.suspicion("w").is_alarmed_by(reply(), judge.noises["full"].level)
    assert judge.suspicion("w").is_alarmed_by(reply(size=10), judge.noises["full"].level)
    assert judge.weigh("w", reply(size=10, noise=10 * NOISE)) == Verdict()
    assert judge.weigh("w", reply(size=10, noise=NOISE)).fault


def test_the_noise_follows_the_model_but_not_a_cheat():
    judge = calibrated()
    while not judge.noises["full"].is_due:
        judge.weigh("w", reply(1))
    assert judge.weigh("cheat", reply(size=1000, noise=1.0)).fault
    assert math.isclose(judge.noises["full"].level, NOISE)
    for _ in range(400):
        judge.weigh("w", reply(200, 0, NOISE / 2) if judge.noises["full"].is_due else reply(1, 0))
    assert math.isclose(judge.noises["full"].level, NOISE / 2)


def test_in_a_mixture_rare_wild_tokens_pass_and_frequent_ones_convict():
    def with_wild(every):
        (sample,) = reply(4000)
        wild = (r._replace(gap=5.0) if r.context % every == 0 else r for r in sample.readings)
        return [Sample(sample.seed, list(wild), is_routed=True)]

    judge = calibrated()
    assert judge.weigh("honest", with_wild(100)) == Verdict(has_record=True)
    assert judge.weigh("cheat", with_wild(10)).fault


def test_a_long_reply_is_not_measured_again_for_an_excursion_that_has_died_away():
    judge, wild = calibrated(), reply(1, margin=30 * NOISE)
    assert judge.suspicion("w").is_alarmed_by(reply(1000) + wild, judge.noises["full"].level)
    assert not judge.suspicion("w").is_alarmed_by(wild + reply(1000), judge.noises["full"].level)


def test_errors_in_the_first_token_add_up_however_long_the_replies_are():
    def make():
        (sample,) = reply(1000)
        sample.readings[0] = sample.readings[0]._replace(gap=10 * NOISE)
        return [sample]

    assert checks_until_fault(calibrated(), "w", make) < 12


def test_one_prompt_on_which_many_choices_begin_a_little_wrong_is_no_doubt():
    judge = calibrated()
    choices = [sample for _ in range(16) for sample in reply(4, size=4) + reply(200)]
    for sample in choices:
        sample.readings[0] = sample.readings[0]._replace(context=-1)
    assert not any(judge.weigh("w", choices).doubt for _ in range(3))


def test_each_precision_has_its_own_noise():
    judge = calibrated()
    while judge.noises["8bit"].is_due:
        judge.weigh("first", reply(size=5, noise=5 * NOISE), "8bit")
    assert judge.weigh("w", reply(500, size=5), "8bit") == Verdict()
    assert judge.weigh("w", reply(500, size=5), "full").fault


def test_a_volunteer_starts_afresh_after_a_fault():
    judge = calibrated()
    assert judge.weigh("w", reply(size=100)).fault
    assert judge.weigh("w", reply()) == Verdict()
