"""The threads on which torch, our kernels and llama.cpp compute on a CPU.

Each of our threads that starts such work gets a team of its own, which outlives the work. Once the
teams together outnumber the cores, GNU's OpenMP has their threads sleep at every barrier where they
would spin. A small model then generates a third slower, though the other teams are idle.
"""

import ctypes
from functools import cache
from typing import Any

import torch

_SOFT = 1  # of omp_pause_resource_t


@cache
def function(name: str) -> Any:
    """A function of the OpenMP library that torch has loaded, or None."""
    return getattr(ctypes.CDLL(torch._C.__file__), name, None)


def dismiss_team() -> None:
    """End the calling thread's team. Its next parallel work starts another."""
    if pause := function("omp_pause_resource_all"):
        pause(_SOFT)
