import pytest
import torch

from pulse_p2p.engines.builtin.llama import runner as llama
from pulse_p2p.engines.builtin.runner import Read
from tests.engines.builtin.llama.families import FAMILIES
from tests.engines.builtin.llama.running import TOKENS, Running, errors, true_logits
from tests.model.models import Training

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["qwen3", "gemma3", "qwen3.5"])
def run(request, tmp_path_factory):
    """With a plain cache, with sliding windows, and with recurrent layers."""
    model = FAMILIES[request.param](dtype=torch.float32)
    training = Training(tmp_path_factory.mktemp("run"), model)
    return Running(training.home, training.publish()), model


def read_and_compare(runner, model, rows, added):
    """Adds tokens to `rows` in one call, and wants the logits of each one."""
    reads = [Read(row, tokens, len(tokens)) for row, tokens in added.items()]
    expected = []
    for row, tokens in added.items():
        rows[row] = rows.get(row, []) + tokens
        expected.append(true_logits(model, rows[row])[-len(tokens) :])
    assert errors(runner.read(reads), torch.cat(expected)).max() < 0.02


def test_rows_of_any_lengths_share_a_call(run):
    runner, model, rows = run[0].runner(), run[1], {}
    read_and_compare(runner, model, rows, {"a": TOKENS[:40], "b": TOKENS[40:43]})
    read_and_compare(runner, model, rows, {"b": [1], "c": TOKENS, "a": [2], "d": [3]})
    runner.drop("a")
    read_and_compare(runner, model, rows, {"d": [4], "e": TOKENS[5:30], "c": [5], "b": [6]})
    assert runner.room - runner.free == sum(len(rows[row]) for row in "bcde")


def test_forks_share_cells_and_outlive_their_source(run):
    runner, model, rows = run[0].runner(), run[1], {}
    read_and_compare(runner, model, rows, {"a": TOKENS[:40]})
    for row in ("b", "c", "idle"):
        runner.fork("a", row, 40)
        rows[row] = rows["a"]
    assert runner.room - runner.free == 40
    for token in range(20):  # which is longer than a window
        read_and_compare(runner, model, rows, {"c": [token], "a": [7], "b": [token + 1]})
    runner.drop("a")
    read_and_compare(runner, model, rows, {"b": [1], "idle": TOKENS[:5]})


def test_only_a_plain_cache_is_forked_partway(run):
    runner, model, rows = run[0].runner(), run[1], {"b": TOKENS[:25]}
    read_and_compare(runner, model, rows, {"a": TOKENS[:40]})
    runner.fork("a", "b", 25)
    assert runner.can_cut == (model.config.model_type == "qwen3") == (runner.held("b") == 25)
    rows["b"] = TOKENS[: runner.held("b")]
    read_and_compare(runner, model, rows, {"b": [9, 8]})


def test_the_cache_grows_with_the_load_and_keeps_what_it_holds(run, monkeypatch):
    monkeypatch.setattr(llama, "_FIRST_CELLS", 256)
    runner, model, rows = run[0].runner(), run[1], {}
    read_and_compare(runner, model, rows, {"a": TOKENS, "gap": TOKENS, "b": TOKENS[:50]})
    runner.drop("gap")
    runner.fork("a", "fork", len(TOKENS))
    rows["fork"], first_cells = TOKENS, runner._context.shape.cells
    read_and_compare(runner, model, rows, {"long": TOKENS * 6, "a": [1]})
    assert first_cells < runner._context.shape.cells < runner.room
    read_and_compare(runner, model, rows, {"a": [2], "fork": [3], "b": [4], "long": [5]})


def test_a_small_cache_can_be_filled_to_its_last_cell_again_and_again(run):
    runner, model = run[0].runner(context=256), run[1]
    for turn in range(3):
        rows = {}
        while runner.free:
            size = min(runner.free // 4, 31 + turn)
            read_and_compare(runner, model, rows, dict.fromkeys("abcd", TOKENS[:size]))
        for row in rows:
            runner.drop(row)
    assert runner.free == runner.room == 1024
