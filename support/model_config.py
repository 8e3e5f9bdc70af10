"""A model's shape from the settings, and to and from a Hugging Face config.json."""

import math
from pathlib import Path
from typing import Any

from config.settings import ModelConfig
from model import ACTIVATIONS, Shape
from support.errors import UserError
from support.files import read_json

CLASSES = {"qwen3": "Qwen3ForCausalLM", "qwen2": "Qwen2ForCausalLM", "llama": "LlamaForCausalLM"}
NAMES = {
    "vocab": "vocab_size",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn": "intermediate_size",
    "max_len": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "tied": "tie_word_embeddings",
    "family": "model_type",
    "activation": "hidden_act",
    "embedding_scale": "onebee_embedding_scale",  # only training reads it
}
# Options that model.py implements for one value only.
FIXED = {
    "attention_bias": False,
    "attention_dropout": 0.0,
    "mlp_bias": False,
    "use_sliding_window": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
    "auto_map": None,
}


def new_shape(size: ModelConfig, tokens: int, max_len: int) -> Shape:
    head_dim = size.head_dim or size.width // size.heads
    if size.heads % size.kv_heads or head_dim % 2 or (not size.head_dim and size.width % size.heads):
        raise UserError(
            f"width {size.width}, heads {size.heads} and kv_heads {size.kv_heads} do not fit: kv_heads must "
            "divide heads, and a head's size (head_dim, or width / heads) must be even."
        )
    vocab = math.ceil(tokens / 64) * 64  # GPUs multiply such sizes faster; the spare rows are never sampled
    theta = size.rope_theta or 10_000.0
    return Shape(vocab, size.width, size.layers, size.heads, size.kv_heads, head_dim, size.ffn, max_len, theta)


def read_shape(folder: Path) -> Shape:
    path = folder / "config.json"
    saved = read_json(path)
    family, classes = saved.get("model_type"), saved.get("architectures") or []
    if family == "mistral" and classes in ([], ["MistralForCausalLM"]):  # a Llama, unless attention has a window
        window, context = saved.get("sliding_window", 4096), saved.get("max_position_embeddings", math.inf)
        if window and window < context:
            raise UserError(
                f"{path} sets sliding_window = {window}, which onebee does not implement. "
                f"In a copy of the model, lower max_position_embeddings to {window}."
            )
        family, classes = "llama", []
        saved = {"num_key_value_heads": 8} | saved | {"model_type": family}
    if family not in CLASSES or set(classes) - {CLASSES[family]}:
        name = ", ".join(classes) or family
        raise UserError(
            f"{path} describes a {name}. Supported are {', '.join(CLASSES.values())} and MistralForCausalLM."
        )
    rope = dict(saved.get("rope_scaling") or saved.get("rope_parameters") or {})
    theta = rope.pop("rope_theta", None) or saved.get("rope_theta", 10_000.0)
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    given = saved | rope
    unknown = [f"{key} = {given[key]!r}" for key, value in FIXED.items() if given.get(key) not in (value, None)]
    unknown += [f"layer type {kind!r}" for kind in set(saved.get("layer_types") or []) - {"full_attention"}]
    if rope_type not in ("default", "llama3"):
        unknown.append(f"RoPE scaling {rope_type!r}")
    if (activation := saved.get("hidden_act") or "silu") not in ACTIVATIONS:
        unknown.append(f"hidden_act = {activation!r}")
    if unknown:
        raise UserError(f"{path} sets {unknown[0]}, which onebee does not implement. Use a model without it.")
    try:
        heads = saved["num_attention_heads"]
        head_dim = 128 if family == "qwen3" else saved["hidden_size"] // heads
        defaults = {"num_key_value_heads": heads, "head_dim": head_dim, "tie_word_embeddings": False}
        defaults |= {"hidden_act": activation, "onebee_embedding_scale": 1.0}
        saved = defaults | {key: value for key, value in saved.items() if value is not None}
        values = {ours: saved[theirs] for ours, theirs in NAMES.items()}
    except KeyError as key:
        raise UserError(f"{path} lacks {key}. Add it, or fetch the model again.") from None
    return Shape(**values, rope_theta=float(theta), rope_scaling=rope if rope_type == "llama3" else None)


def to_config(shape: Shape, dtype: str) -> dict[str, Any]:
    """transformers 4 and 5 name the dtype and RoPE settings differently, and each silently skips the other's."""
    return {
        "architectures": [CLASSES[shape.family]],
        **{theirs: getattr(shape, ours) for ours, theirs in NAMES.items()},
        "rope_theta": shape.rope_theta,
        **({"rope_scaling": shape.rope_scaling} if shape.rope_scaling else {}),
        "rope_parameters": {
            "rope_type": "default",
            **(shape.rope_scaling or {}),
            "rope_theta": shape.rope_theta,
        },
        "torch_dtype": dtype,
        "dtype": dtype,
    }
