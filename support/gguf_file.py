"""Writes a model as one GGUF file for llama.cpp and Ollama. llama.cpp's own converter refuses a new BPE."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from model import Shape, rope_frequencies
from support import chat
from support.errors import UserError, optional
from support.quantize import Q4_BLOCK, pack_q4_0, round_q4_0
from tokenizer import Tokenizer

CHUNK_WEIGHTS = 2**17
CHECKED_ROWS = 16
SAMPLING_NAMES = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def splitter_name(tokenizer: Tokenizer) -> str:
    """llama.cpp has its splitting rules built in, by name. A wrong name gives other ids without a word."""
    if tokenizer.split_name:
        return tokenizer.split_name
    top = tokenizer.layout["pre_tokenizer"] or {}
    steps = top.get("pretokenizers") or [top]
    kinds = [step.get("type") for step in steps]
    plain_bpe = tokenizer.layout["model"]["type"] == "BPE" and not steps[-1].get("add_prefix_space")
    if plain_bpe and steps[-1].get("use_regex") and kinds in (["ByteLevel"], ["Digits", "ByteLevel"]):
        return "smollm" if len(kinds) == 2 else "gpt-2"
    raise UserError("llama.cpp has no built-in rule that splits text as this tokenizer does. Export without --gguf.")


def add_vocabulary(writer: Any, gguf: Any, tokenizer: Tokenizer, size: int) -> None:
    kinds, bpe = gguf.TokenType, tokenizer.layout["model"]
    tokens = [tokenizer.backend.id_to_token(index) for index in range(size)]
    types = [kinds.UNUSED if token is None else kinds.NORMAL for token in tokens]
    for added in tokenizer.layout["added_tokens"]:
        is_control = added["special"] or re.fullmatch(r"<\|.+\|>", added["content"])  # as llama.cpp takes them
        types[added["id"]] = kinds.CONTROL if is_control else kinds.USER_DEFINED
    merges = bpe.get("merges", [])
    if bpe.get("byte_fallback"):  # Llama 2's SentencePiece: llama.cpp merges by score, so rank stands in for it
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        for byte in range(256):
            types[bpe["vocab"][f"<0x{byte:02X}>"]] = kinds.BYTE
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        rules = json.dumps([tokenizer.layout["normalizer"], tokenizer.layout["pre_tokenizer"]])
        writer.add_add_space_prefix(any(word in rules for word in ('"Prepend"', '"first"', '"always"')))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(splitter_name(tokenizer))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list([f"[PAD{index}]" if token is None else token for index, token in enumerate(tokens)])
    writer.add_token_types(types)
    writer.add_bos_token_id(tokenizer.start)
    writer.add_add_bos_token(bool(tokenizer.prefix))


def add_chat(writer: Any, tokenizer: Tokenizer) -> None:
    """llama.cpp has room for three stop tokens, so the one that ends a turn comes first."""
    eos = tokenizer.backend.token_to_id(tokenizer.eos)
    writer.add_eos_token_id(eos)
    stops = sorted(tokenizer.stop_ids - {eos}, key=lambda index: index == tokenizer.end_of_text)
    with suppress(ValueError, UserError):  # a template that fails on a plain chat has no such token
        stops.sort(key=chat.turn_end(tokenizer).__ne__)
    for add, index in zip((writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False):
        add(index)
    writer.add_chat_template(tokenizer.chat_template)
    defaults = tokenizer.sampling_defaults
    if not defaults.get("do_sample"):
        return
    for key, name in SAMPLING_NAMES.items():
        if key in defaults:
            getattr(writer, f"add_sampling_{name}")(defaults[key] if key == "top_k" else float(defaults[key]))


def in_llama_cpp_order(name: str, weight: Tensor, shape: Shape) -> Tensor:
    """For Llama alone, llama.cpp rotates neighbours (2i, 2i + 1), where transformers rotates (i, i + K/2)."""
    if shape.family != "llama" or not name.endswith(("q_proj.weight", "k_proj.weight")):
        return weight
    return weight.view(-1, 2, shape.head_dim // 2, weight.size(1)).transpose(1, 2).reshape_as(weight)


def encode_tensor(weight: Tensor, kind: str, gguf: Any) -> tuple[np.ndarray, Any]:
    """Its bytes and their type. Raises ValueError if gguf's own reader would not get the values back."""
    types = gguf.GGMLQuantizationType
    if not torch.stack(weight.aminmax()).half().isfinite().all():  # every kind has float16 values or scales
        raise ValueError
    if weight.ndim == 1:
        return weight.float().numpy(), types.F32
    # A few rows at a time stay in cache, which is several times as fast.
    chunks = (rows.float() for rows in weight.split(max(1, CHUNK_WEIGHTS // weight.size(1))))
    expected = weight[:CHECKED_ROWS].float()
    tolerance = 0.01 * expected.abs().max().item() + 1e-7
    if kind == "f16" or weight.size(1) % Q4_BLOCK:
        data, stored = weight.half().numpy(), types.F16
    elif kind == "q8_0":
        data, stored = np.concatenate([gguf.quantize(rows.numpy(), types.Q8_0) for rows in chunks]), types.Q8_0
    else:
        data, stored = torch.cat([pack_q4_0(rows) for rows in chunks]).numpy(), types.Q4_0
        expected, tolerance = round_q4_0(expected), 0.0
    if np.abs(gguf.dequantize(data[:CHECKED_ROWS], stored) - expected.numpy()).max() > tolerance:
        raise ValueError
    return data, stored


def write(path: Path, shape: Shape, weights: Iterable[tuple[str, Tensor]], tokenizer: Tokenizer, kind: str) -> None:
    if shape.activation != "silu":
        raise UserError(f"llama.cpp would run this model with silu, not {shape.activation}. Export without --gguf.")
    gguf = optional("gguf", "--gguf")
    writer = gguf.GGUFWriter(path, shape.family)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.max_len)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.ffn)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_rope_dimension_count(shape.head_dim)
    writer.add_rope_freq_base(shape.rope_theta)
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    add_vocabulary(writer, gguf, tokenizer, shape.vocab)
    add_chat(writer, tokenizer)
    if shape.rope_scaling:
        slowing = rope_frequencies(replace(shape, rope_scaling=None)) / rope_frequencies(shape)
        writer.add_tensor("rope_freqs.weight", slowing.numpy())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[shape.family.upper()], shape.layers)
    for name, weight in weights:
        try:
            data, stored = encode_tensor(in_llama_cpp_order(name, weight, shape), kind, gguf)
        except ValueError:
            raise UserError(
                f"{name} does not survive {kind}. Export without --gguf, or from another checkpoint."
            ) from None
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
