import pytest
import torch
from transformers import TopPLogitsWarper

from pulse_p2p.api.requests import Completion
from pulse_p2p.api.sampling import shift, truncate


def kept_by(top_p, logits):
    request = Completion(prompt="", top_p=top_p)
    return truncate(shift(logits, request, [], [[]] * len(logits), ()), request).isfinite()


@pytest.mark.parametrize("spread", [0.1, 3, 10])
@pytest.mark.parametrize("top_p", [1e-9, 0.5, 0.95])
def test_top_p_keeps_what_a_sort_of_the_whole_vocabulary_would(top_p, spread):
    logits = spread * torch.randn(4, 2000, generator=torch.Generator().manual_seed(0))
    assert kept_by(top_p, logits).equal(TopPLogitsWarper(top_p)(None, logits).isfinite())


def test_top_p_keeps_the_lowest_ids_among_ties():
    assert kept_by(0.7, torch.tensor([[1.0, 2.0, 1.0, -5.0]])).tolist() == [[1, 1, 0, 0]]


@pytest.mark.parametrize(
    ("fields", "needs"),
    [
        ({}, set()),
        ({"logprobs_mode": "processed_logprobs", "temperature": 0, "top_k": 2}, set()),
        ({"temperature": 0.6, "logprobs": None}, set()),
        ({"temperature": 0.6}, {"raw_logprobs"}),
        ({"min_tokens": 1}, {"raw_logprobs", "raw_logprobs_of_shifted_logits"}),
        ({"logprobs_mode": "processed_logprobs", "min_tokens": 1}, {"processed_logprobs"}),
        (
            {"logprobs_mode": "processed_logprobs", "top_p": 0.9},
            {"processed_logprobs", "processed_logprobs_of_truncated_logits"},
        ),
    ],
)
def test_a_request_needs_a_kind_of_logprobs_only_where_the_kinds_differ(fields, needs):
    assert Completion(prompt="", **{"logprobs": 0} | fields).needs == needs
