"""A run's versions in llama.cpp, with no server around it."""

import torch

from pulse_p2p.engines.builtin.backends import choose
from pulse_p2p.engines.builtin.runner import Read
from pulse_p2p.engines.choices import Backend
from pulse_p2p.model.live import LiveModel
from pulse_p2p.store.home import Home
from pulse_p2p.weights.precision import Precision

TOKENS = torch.randint(256, (96,), generator=torch.Generator().manual_seed(1)).tolist()


class Running:
    def __init__(self, home, manifest, precision=Precision.FULL, device="cpu"):
        recipe, self._open_runner = choose(Backend.LLAMA_CPP, precision, device, "auto")
        self.live = LiveModel(Home(home), recipe)
        self.move_to(manifest)

    def move_to(self, manifest):
        self.live._home.refresh()
        self.live.move_to(manifest)

    def runner(self, max_rows=4, context=4096, cache_bytes=None):
        return self._open_runner(self.live.model, max_rows, context, cache_bytes)

    def logits(self, tokens=TOKENS):
        """Most of the tokens are read as a prompt, and the rest one by one."""
        runner, cut = self.runner(), len(tokens) - 8
        parts = tokens[:cut], *([each] for each in tokens[cut:])
        return torch.cat([runner.read([Read("row", part, len(part))]) for part in parts])

    def tensors(self):
        weights, found = self.live.model, {}
        for name in weights.layout.targets:
            with weights.loaded.editing(name, is_whole=False) as data:
                found[name] = data.tobytes()
        return found


@torch.inference_mode()
def true_logits(model, tokens=TOKENS):
    """Fused attention would leave out Gemma 2's soft cap."""
    model.set_attn_implementation("eager")
    return model(torch.tensor([tokens])).logits[0]


def errors(logits, expected):
    """For each token, as a share of how far the expected logits spread."""
    spread = (expected - expected.mean(1, keepdim=True)).norm(dim=1)
    return (logits - expected).norm(dim=1) / spread
