"""Importing this loads all that a volunteer with a tiny model needs, for `Forked` to fork from."""

from importlib import import_module

import torch

from pulse_p2p.tools.demo.warm import warm_codec

for name in ("cli.running", "engines.builtin.server", "rollouts.gateway.service"):
    import_module(f"pulse_p2p.{name}")
for name in ("llama.modeling_llama", "auto.modeling_auto", "auto.tokenization_auto"):
    import_module(f"transformers.models.{name}")
warm_codec()
torch.set_num_threads(1)
