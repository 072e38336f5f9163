"""Write a Llama with random weights, and its next step, for benchmarks that need no download.

    python -m scripts.bench.made_up OUT [--width 2048] [--layers 16] [--vocabulary 49152]

The folders are OUT/0 and OUT/1. The defaults give 0.9 billion weights.
"""

import argparse
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.model.models import END, byte_tokenizer


def write(folder: Path, width: int, layers: int, vocabulary: int) -> None:
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=max(width // 256, 1),
        max_position_embeddings=8192,
        bos_token_id=END,
        eos_token_id=END,
        dtype=torch.bfloat16,
    )
    with torch.device("meta"):
        shapes = transformers.LlamaForCausalLM(config).state_dict()
    drawn = (torch.randn(width * max(vocabulary, 3 * width) + len(shapes)) * 0.02).bfloat16()
    weights = {
        name: drawn[at : at + each.numel()].view(each.shape) + (each.ndim == 1)
        for at, (name, each) in enumerate(shapes.items())
    }
    config.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def write_step(old: Path, new: Path, every: int) -> None:
    """Moves one weight in `every` to a neighbouring value."""
    shutil.copytree(old, new, ignore=shutil.ignore_patterns("*.safetensors"))
    for shard in old.glob("*.safetensors"):
        weights = load_file(shard)
        for weight in weights.values():
            weight.view(-1).view(torch.uint8)[:: every * weight.element_size()] ^= 1
        save_file(weights, new / shard.name, metadata={"format": "pt"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--vocabulary", type=int, default=49152)
    options = parser.parse_args()
    write(options.out / "0", options.width, options.layers, options.vocabulary)
    write_step(options.out / "0", options.out / "1", 101)


if __name__ == "__main__":
    main()
