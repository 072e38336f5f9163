import math

import torch

from pulse_p2p.api.seeded import Draw, pick


def test_picks_follow_the_distribution_within_and_across_groups():
    chances = {3: 0.4, 200: 0.1, 259: 0.25, 456: 0.05, 599: 0.2}
    scores = torch.full((600,), -math.inf)
    scores[list(chances)] = torch.tensor(list(chances.values())).log() + 7
    picked = pick(scores.expand(4000, -1), [Draw(-5, 0, at) for at in range(4000)])
    assert set(picked.tolist()) == set(chances)
    for token, chance in chances.items():
        assert abs((picked == token).float().mean() - chance) < 4 * math.sqrt(chance / 4000)


def test_a_pick_does_not_depend_on_its_batch_or_on_a_padded_vocabulary():
    scores = torch.randn(8, 1000, generator=torch.Generator().manual_seed(0))
    draws = [Draw(7, choice, 20) for choice in range(8)]
    alone = [pick(row[None], [draw]).item() for row, draw in zip(scores, draws, strict=True)]
    padded = torch.nn.functional.pad(scores, (0, 500), value=-math.inf)
    assert pick(padded, draws).tolist() == alone


def test_the_noise_never_changes_since_other_releases_must_repeat_it():
    draws = [Draw(0, 0, 0), Draw(1, 0, 0), Draw(0, 1, 0), Draw(0, 0, 1), Draw(-(2**63), 127, 9999)]
    assert pick(torch.zeros(5, 50_000), draws).tolist() == [32027, 5416, 38584, 17993, 34914]
