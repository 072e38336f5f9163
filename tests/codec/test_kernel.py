import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numba import njit

from pulse_p2p.codec import kernel
from pulse_p2p.codec.kernel import compiler, lanes, model, native
from pulse_p2p.tools.demo.warm import warm_codec
from tests.checkpoints import flip_bit
from tests.codec import fuzz
from tests.codec.updates import BF16


def test_mutated_hunks_fare_as_in_the_reference_decoder():
    seen = fuzz.run(300)
    assert seen.keys() >= {"dense", "difference", "sparse", "exponent", "stepped"}
    assert min(seen["refused"], seen["decoded"]) > 300


@pytest.mark.slow
def test_a_cpu_without_avx2_does_the_same_and_no_index_is_out_of_bounds():
    here = Path(__file__).parent
    settings = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CPU_NAME": "generic"}
    command = [sys.executable, "-m", "tests.codec.fuzz", "300", "1"]
    child = subprocess.run(
        command, env=os.environ | settings, cwd=here.parents[1], capture_output=True, text=True
    )
    assert child.stdout == f"{dict(fuzz.run(300, seed=1))}\n", child.stderr


def test_bounds_checking_covers_vector_loads():
    checked = njit(boundscheck=True)(lambda values, first: lanes.rank(values, first, 1))
    ones = np.ones(40, np.int32)
    assert checked(ones, 8) == 32
    for first in (-1, 9):
        with pytest.raises(IndexError):
            checked(ones, first)


def test_hazard_survived_is_the_exact_inverse_of_survival_at_every_boundary():
    @njit
    def first_wrong_hazard():
        for hazard in range(12 * model.HALVING):
            low, high = model.survival(hazard + 1), model.survival(hazard)
            if low < high and not (
                model.hazard_survived(low) == hazard == model.hazard_survived(high - 1)
            ):
                return hazard
        return -1

    assert first_wrong_hazard() == -1


def test_blocks_that_would_overrun_the_workspace_never_reach_the_kernel():
    small, large = np.zeros(2, np.uint8), np.zeros(2 << 20, np.uint8)
    for old, new in [(small, large[:4]), (large, large)]:
        with pytest.raises(ValueError, match="bytes"):
            kernel.encode(old, new, BF16)
    with pytest.raises(ValueError, match="bytes"):
        kernel.apply(large, large, b"\x04", BF16)
    with pytest.raises(ValueError, match="contiguous"):
        kernel.encode(large[:4][::-1], large[:4], BF16)
    large.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        kernel.apply(small, large[:2], b"\x04", BF16)


def test_the_compiled_kernel_is_loaded_without_numba():
    warm_codec()
    code = f"import sys, {warm_codec.__module__} as w; w.warm_codec(); print(*sys.modules)"
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "llvmlite" in child.stdout.split() and "numba" not in child.stdout, child.stderr


def test_machine_code_is_kept_where_it_can_be_and_made_again_if_damaged_or_stale(
    tmp_path, monkeypatch
):
    made = []
    monkeypatch.setattr(compiler, "to_object", lambda _: (made.append(0) or b"code", True))
    (tmp_path / "a file").touch()
    monkeypatch.setattr(native, "_folders", lambda: [tmp_path / "a file" / "in", tmp_path / "kept"])

    def compilations():
        assert native.object_code("apply") == native.object_code("apply") == b"code"
        return len(made)

    assert compilations() == 1
    flip_bit(*(tmp_path / "kept").iterdir(), -1)
    assert compilations() == 2
    monkeypatch.setenv("NUMBA_CPU_NAME", "another")
    assert compilations() == 3
