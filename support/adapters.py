"""Adapters as files in PEFT's format, and merging one into its base."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from support.errors import UserError
from support.files import read_json, write_json
from support.quantize import NF4, round_q4_0

CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
A, B, ROWS = ".lora_A.weight", ".lora_B.weight", ".token_adapter.trainable_tokens_delta"
EMBEDDING_A, EMBEDDING_B, BASE_COPY = ".lora_embedding_A", ".lora_embedding_B", ".base_layer.weight"
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
UNSUPPORTED = (
    "use_dora modules_to_save rank_pattern alpha_pattern fan_in_fan_out lora_bias layer_replication "
    "target_parameters alora_invocation_tokens use_qalora"
).split()


@dataclass
class Adapter:
    base: str
    rank: int
    alpha: float
    targets: list[str]
    rows: dict[str, list[int]]  # token ids whose whole rows are trained, by EMBEDDING or HEAD
    dropout: float = 0.0

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def adapts(self, module: str) -> bool:
        return module in self.targets or module.rpartition(".")[2] in self.targets


def read_config(folder: Path) -> Adapter:
    saved = read_json(folder / CONFIG)
    unknown = [key for key in UNSUPPORTED if saved.get(key)]
    unknown += [key for key, value in (("peft_type", "LORA"), ("bias", "none")) if saved.get(key, value) != value]
    # The other initialisations change the base as well, and those changes are not in the adapter.
    if saved.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        unknown.append("init_lora_weights")
    if unknown:
        raise UserError(f"{folder / CONFIG} sets {unknown[0]}, which onebee does not implement. Merge it with peft.")
    indices = saved.get("trainable_token_indices") or {}
    if isinstance(indices, list):
        indices = {EMBEDDING: indices}
    rows = {HEAD if HEAD in key else EMBEDDING: ids for key, ids in indices.items()}
    alpha = saved["lora_alpha"] * (math.sqrt(saved["r"]) if saved.get("use_rslora") else 1)
    return Adapter(saved.get("base_model_name_or_path") or "", saved["r"], alpha, saved["target_modules"], rows)


def write_config(folder: Path, adapter: Adapter) -> None:
    rows = adapter.rows if HEAD in adapter.rows else adapter.rows.get(EMBEDDING)
    saved = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "lora_dropout": adapter.dropout,
        "target_modules": adapter.targets,
        "bias": "none",
    }
    write_json(folder / CONFIG, saved | ({"trainable_token_indices": rows} if rows else {}))


def summed(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """In float32 and in one place, so that export finds the very values that 4-bit-aware training rounded."""
    return torch.addmm(weight.float(), b.float(), a.float(), alpha=scale)


def changes_a_table(name: str) -> bool:
    return name in (HEAD + A, EMBEDDING + EMBEDDING_A)


def narrowed_to(adapter: Adapter, earlier: dict[str, Tensor]) -> Adapter:
    """An earlier adapter's own tensors say which matrices it has: PEFT can name them by a pattern, or by layer."""
    if any(map(changes_a_table, earlier)):
        raise UserError("an adapter of the embedding or head is not trained further. Export it, and tune the export.")
    if not earlier:
        return adapter
    return replace(adapter, targets=[name.removesuffix(A) for name in earlier if name.endswith(A)])


@torch.no_grad()
def load_into(model: torch.nn.Module, earlier: dict[str, Tensor]) -> None:
    parameters = dict(model.named_parameters())
    for name, tensor in earlier.items():
        target: Tensor | None = parameters.get(name)
        if target is not None and name.endswith(ROWS):  # new data may have brought more tokens
            target = target[: len(tensor)]
        if target is None or target.shape != tensor.shape:
            raise UserError(f"the adapter's {name} does not fit the base. Check --adapter_base.")
        target.copy_(tensor)


def untied(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights:
        yield name, weight
        if name == f"{EMBEDDING}.weight":
            yield f"{HEAD}.weight", weight.clone()


def merged(
    base: Iterable[tuple[str, Tensor]], adapter: Adapter, tensors: dict[str, Tensor], rounding: str
) -> Iterator[tuple[str, Tensor]]:
    """`rounding` is the method, if the result is to have the rounding that training saw."""
    tensors = dict(tensors)
    for name, weight in base:
        module = name.removesuffix(".weight")
        if rounding == "qlora" and weight.ndim == 2 and ".layers." in name:
            weight = NF4(weight)(torch.float32)
        weight = tensors.pop(module + BASE_COPY, weight)  # PEFT saves a table that it adapts
        try:
            if module + EMBEDDING_A in tensors:
                a, b = tensors.pop(module + EMBEDDING_A), tensors.pop(module + EMBEDDING_B)
                weight = summed(weight, b.T, a.T, adapter.scale)
            if module + A in tensors:
                weight = summed(weight, tensors.pop(module + A), tensors.pop(module + B), adapter.scale)
            if module in adapter.rows:
                weight = weight.float().index_copy(
                    0, torch.tensor(adapter.rows[module]), tensors.pop(module + ROWS).float()
                )
        except (KeyError, RuntimeError, IndexError):
            raise UserError(
                f"the adapter does not fit {name} of its base. Give the right one with --adapter_base."
            ) from None
        yield name, round_q4_0(weight) if rounding == "qat" else weight
    if tensors:  # or the adapter would silently do less than it was trained to
        raise UserError(
            f"the adapter's {next(iter(tensors))} has no place in the base. Check --adapter_base, or merge with peft."
        )
