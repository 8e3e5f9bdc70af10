"""What other programs will compute from an exported folder. It shares no code with model.py, so that an edit there
cannot pass the export's check by changing both sides. The tests hold it to transformers."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from support.errors import UserError
from support.files import read_json

ACTIVATIONS: dict[str, Any] = {"silu": F.silu, "gelu": F.gelu, "relu2": lambda x: F.relu(x) ** 2}


def rope_frequencies(rope: dict, head_dim: int) -> Tensor:
    frequencies = rope["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
    if rope.get("rope_type") == "llama3":
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / rope["factor"])
    return frequencies


@torch.no_grad()
def logits(folder: Path, stored: Iterable[tuple[str, Tensor]], ids: list[int]) -> Tensor:
    """[T, V] in float32. Refuses a folder with a tensor that this architecture would not use."""
    config, weights = read_json(folder / "config.json"), dict(stored)
    family, head_dim, unused = config["model_type"], config["head_dim"], set(weights)
    if config["hidden_act"] not in ACTIVATIONS:
        raise UserError(f"the export cannot be checked with {config['hidden_act']}. Add it to support/reference.py.")

    def take(name: str) -> Tensor:
        if name not in weights:
            raise UserError(f"transformers' {family} needs {name}, which this model lacks. Nothing was exported.")
        unused.discard(name)
        return weights[name].float()

    def norm(x: Tensor, name: str) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + config["rms_norm_eps"]).rsqrt() * take(f"{name}.weight")

    def heads(x: Tensor, name: str) -> Tensor:  # [H, T, K], with shared heads repeated
        x = F.linear(x, take(f"{name}_proj.weight"), take(f"{name}_proj.bias") if family == "qwen2" else None)
        x = x.view(len(ids), -1, head_dim).transpose(0, 1)
        if not name.endswith("v"):
            first, second = (norm(x, f"{name}_norm") if family == "qwen3" else x).chunk(2, -1)
            x = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
        return x.repeat_interleave(config["num_attention_heads"] // len(x), 0)

    angles = torch.arange(len(ids))[:, None] * rope_frequencies(config["rope_parameters"], head_dim)
    cos, sin = angles.cos(), angles.sin()
    future = torch.full((len(ids), len(ids)), -math.inf).triu(1)
    x = take("model.embed_tokens.weight")[ids]
    for layer in (f"model.layers.{number}" for number in range(config["num_hidden_layers"])):
        normed = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(normed, f"{layer}.self_attn.{name}") for name in "qkv")
        attended = (q @ k.mT / math.sqrt(head_dim) + future).softmax(-1) @ v
        x = x + F.linear(attended.transpose(0, 1).flatten(1), take(f"{layer}.self_attn.o_proj.weight"))
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (F.linear(normed, take(f"{layer}.mlp.{name}_proj.weight")) for name in ("gate", "up"))
        x = x + F.linear(ACTIVATIONS[config["hidden_act"]](gate) * up, take(f"{layer}.mlp.down_proj.weight"))
    head = take("model.embed_tokens.weight" if config["tie_word_embeddings"] else "lm_head.weight")
    result = F.linear(norm(x, "model.norm"), head)
    if unused:
        raise UserError(
            f"transformers' {family} has no place for {min(unused)}, so it would compute another model. "
            "Nothing was exported: an edited architecture runs only in your own copy of onebee."
        )
    return result
