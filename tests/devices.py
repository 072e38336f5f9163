"""The devices that tests run on. Those marked `gpu` are skipped where there is none.

scripts/gpu runs them. It sets TEST_DEVICE if it is given another device, such as mps or cuda:1.
"""

import os

import pytest

GPU = os.environ.get("TEST_DEVICE", "cuda")
DEVICES = ["cpu", pytest.param(GPU, marks=pytest.mark.gpu, id="gpu")]
needs_cuda = pytest.mark.skipif(not GPU.startswith("cuda"), reason="it uses CUDA's own functions")
