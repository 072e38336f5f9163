"""The llama.cpp back end. The library runs in this process, and our sampler draws from its logits.

No model file is converted. llama.cpp loads an empty model of the right shape, and we write the
published bits into its tensors, and then each step's changes.

families  which models llama.cpp computes as transformers does, and their settings in its terms
layout    where each value of a checkpoint goes among llama.cpp's tensors
library   the calls into the C library: devices, a model's memory, and a context's cache
weights   writes a version, and then its changes, into a running model
runner    turns tokens into logits

Only `families` and `layout` can be imported without llama-cpp-python. They need the gguf package.
"""
