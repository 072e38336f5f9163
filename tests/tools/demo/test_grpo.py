import msgspec
import pytest
import torch

from pulse_p2p.errors import BadInput
from pulse_p2p.tools.demo.grpo import Trainer, cast, settle, share_changed
from pulse_p2p.tools.demo.models import load_model, tiny_model
from pulse_p2p.tools.demo.task import Question
from scripts.bench.training import PureBf16Trainer, sample
from tests.checkpoints import write_chain

QUESTION = Question("What is 6 times 7?", 42)


@pytest.fixture
def tiny():
    torch.manual_seed(0)
    return tiny_model(width=32, layers=1)


def contest(model, tokenizer, shifts=(0, 0)):
    """A right and a wrong answer, as if sampled when their log-chances differed by `shifts`."""
    group = sample(model, tokenizer, QUESTION, answers=2, answer_tokens=1)
    answers = [tokenizer.encode("42"), tokenizer.encode("41")]
    now = model(torch.tensor([group.prompt])).logits[0, -1].log_softmax(-1)
    chances = [[now[token].item() + by] for (token,), by in zip(answers, shifts, strict=True)]
    return msgspec.structs.replace(group, answers=answers, log_chances=chances)


def test_a_step_makes_the_better_answer_likelier(tiny):
    before = contest(*tiny)
    Trainer(*tiny, lr=1e-3).learn([before])
    (right, wrong), (was_right, was_wrong) = contest(*tiny).log_chances, before.log_chances
    assert right > was_right
    assert wrong < was_wrong


def test_stale_answers_that_have_moved_far_enough_teach_nothing(tiny):
    before = cast(tiny[0])
    Trainer(*tiny, lr=1e-3).learn([contest(*tiny, shifts=(-1, 1))])
    assert share_changed(before, cast(tiny[0])) == 0


def test_pure_bf16_keeps_nothing_below_the_rounding_step(tiny):
    trainer, before = PureBf16Trainer(*tiny, lr=1e-4), cast(tiny[0])
    trainer.learn([contest(*tiny)])
    assert 0 < share_changed(before, cast(tiny[0])) < 0.5
    assert all(weight.equal(weight.bfloat16().float()) for weight in tiny[0].parameters())


def test_settling_moves_the_masters_but_not_their_cast(tiny):
    model = tiny[0].bfloat16().float()
    before = cast(model)
    settle(model)
    assert share_changed(before, cast(model)) == 0
    assert not model.lm_head.weight.equal(before["lm_head.weight"].float())


def test_a_folder_that_is_no_language_model_is_refused(tmp_path):
    with pytest.raises(BadInput, match=r"cannot load .* as a language model"):
        load_model(str(write_chain(tmp_path, 1)[0]))
