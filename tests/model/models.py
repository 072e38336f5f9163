"""Tiny transformers models, and a run of their checkpoints."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pulse_p2p.store.home import Home
from tests.model.following import publish_folder

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
END = 256
_SIZES = {
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.3,
    "bos_token_id": END,
    "eos_token_id": END,
    "pad_token_id": None,
}


needs_tool_parser = pytest.mark.skipif(
    not hasattr(transformers.PreTrainedTokenizerBase, "get_response_parser"),
    reason="this transformers has no parser for tool calls, so `tools` is refused",
)


def tiny(kind="llama", seed=0, dtype=torch.bfloat16, **settings):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def tiny_vision(seed=0, dtype=torch.bfloat16):
    """Qwen3-VL, which transformers does not count among its causal language models."""
    torch.manual_seed(seed)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "num_position_embeddings": 16, "deepstack_visual_indexes": []}
    text = _SIZES | {"head_dim": 8, "rope_parameters": rope}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()


def byte_tokenizer(template=TEMPLATE):
    vocabulary = {char: n for n, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", chat_template=template
    )


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


class Training:
    def __init__(self, root, model, tokenizer=None):
        self.root, self.model, self.tokenizer = root, model, tokenizer
        self.home, self.folders = Home.create(root / "publisher", []).path, []

    def publish(self, edit=lambda folder: None, include=(), share=0.03, **options):
        """Change a share of the weights, save them, and publish the folder after `edit`."""
        with torch.no_grad():
            for weight in self.model.parameters():
                weight += (torch.rand(weight.shape) < share) * torch.randn_like(weight) * 0.1
        self.folders.append(folder := self.root / f"step-{len(self.folders)}")
        self.model.save_pretrained(folder)
        if self.tokenizer:
            self.tokenizer.save_pretrained(folder)
        edit(folder)
        return publish_folder(self.home, folder, include, **options)
