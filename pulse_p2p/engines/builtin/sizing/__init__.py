"""Whether a run's model fits this machine, and how. `doctor` and `serve` both ask, before any
weights are fetched.

sizes    what the model takes, from its table of tensors and its config
plan     the decision, with no I/O: a back end, a device, a precision, and the use of what is left
machine  measures the memory, and finds the devices that each back end can use
planner  makes that decision for a home, at the start and before each load

None of them needs torch.
"""
