"""What vLLM loads of ours, when the node starts it.

orders      what a request tells our sampler, and how the answer is read
processor   our sampler, as a logits processor
guard       keeps strangers from the routes that change weights

These run in vLLM's own Python, so they import only libraries that vLLM has installed.
"""

PROCESSOR = f"{__name__}.processor:Processor"
GUARD = f"{__name__}.guard.Guard"
SHARED_GUARD = f"{__name__}.guard.SharedGuard"
KEY_VARIABLE = "PULSE_P2P_ENGINE_KEY"
