"""The one model format, a Hugging Face folder: finding it from a name, reading it and writing it."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

import adapters
import runs
import sources
import tokenizer as tokenizing
from adapters import Adapter
from architecture import Shape, read_shape, to_config
from errors import UserError
from files import digest, read_json, write_json
from tokenizer import Tokenizer

SHARD_BYTES = 4_000_000_000


@dataclass
class Found:
    name: str  # a Hub name, or the folder's full path
    folder: Path
    shape: Shape
    record: dict[str, Any]  # how it was trained, if onebee trained it
    adapter: Adapter | None = None
    base: "Found | None" = None  # an adapter's

    @property
    def method(self) -> str:
        return self.record.get("identity", {}).get("method", "lora")

    @property
    def embedding_scale(self) -> float:
        return self.record.get("identity", {}).get("embedding_scale", self.shape.embedding_scale)

    @property
    def tokenizer_folder(self) -> Path:
        return self.base.folder if self.base and not (self.folder / "tokenizer.json").exists() else self.folder

    def tokenizer(self) -> Tokenizer:
        return tokenizing.load(self.tokenizer_folder)

    @cached_property
    def fingerprint(self) -> str:
        """Of the stored tensors, however they are spread over files."""
        hashes = {
            name: hashlib.sha256(tensor.flatten().view(torch.uint8).numpy().data).hexdigest()
            for name, tensor in stored(self)
        }
        return digest(hashes)[:16]

    def lineage(self) -> dict[str, Any]:
        """What a model trained from this one keeps of it, for its card."""
        card = self.folder / "README.md"
        stated = card.exists() and re.search(r"^license: *(\S+)", card.read_text("utf-8", "replace"), re.M)
        inherited = self.base.lineage() if self.base and not self.record else {}
        own = {"name": self.name, "licence": stated[1] if stated else "", "record": self.record}
        return own | {"licence": own["licence"] or inherited.get("licence", "")}


def find(name: str, base: str = "") -> Found:
    """A run folder stands for its final weights, else for its newest sound checkpoint. `base` is an adapter's."""
    folder = sources.model_folder(name)
    if (folder / runs.SETTINGS).exists():
        latest = runs.result_of(folder) or runs.newest_sound(folder)
        if not latest:
            raise UserError(f"the run in {folder} has not saved any weights yet. Let it reach a checkpoint.")
        folder = latest
    elif runs.is_checkpoint(folder) and (fault := runs.damage(folder)):
        raise UserError(f"{folder} is damaged: {fault}. Name another checkpoint.")
    return open_folder(str(folder.resolve()) if Path(name).expanduser().is_dir() else name, folder, base)


def open_folder(name: str, folder: Path, base: str = "") -> Found:
    record = runs.read_record(folder) if (folder / runs.RECORD).exists() else {}
    if not (folder / adapters.CONFIG).exists():
        if not (folder / "config.json").exists():
            raise UserError(
                f"{name} has no config.json. Name a model, run, checkpoint or adapter folder, or a Hub model."
            )
        found = Found(name, folder, read_shape(folder), record)
        found.shape = replace(found.shape, embedding_scale=found.embedding_scale)  # 0.1 kept it in the record alone
        return found
    adapter = adapters.read_config(folder)
    try:
        under = find(base or adapter.base or "(not stated)")
    except UserError as error:
        raise UserError(
            f"the base of the adapter {name} cannot be opened: {error} Give it with --adapter_base."
        ) from None
    if under.adapter or (record and under.fingerprint != record["identity"]["model"]["base"]):
        raise UserError(f"{under.name} is not the base that {name} was trained on. Give that with --adapter_base.")
    found = Found(name, folder, under.shape, record, adapter, under)
    if not record and under.shape.tied and any(map(adapters.changes_a_table, read_adapter(found))):
        found.shape = replace(under.shape, tied=False)  # PEFT changes the one and not the other
    return found


def stored(found: Found) -> Iterator[tuple[str, Tensor]]:
    """One tensor at a time, so that a caller may shard or quantise a model that would not fit whole."""
    if runs.is_checkpoint(found.folder):
        from checkpoint import read_parameters

        yield from read_parameters(found.folder)
        return
    if found.adapter:
        names = [adapters.WEIGHTS]
    elif (index := found.folder / "model.safetensors.index.json").exists():
        names = sorted(set(read_json(index)["weight_map"].values()))
    else:
        names = ["model.safetensors"]
    for name in names:
        yield from read_safetensors(found.folder / name)


def read_adapter(found: Found) -> dict[str, Tensor]:
    return {name.removeprefix(adapters.PREFIX).replace("_orig_mod.", ""): tensor for name, tensor in stored(found)}


def read_safetensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    if not path.exists():
        raise UserError(f"{path} is missing. Only safetensors weights are read: a pickle can run code.")
    try:
        with safe_open(path, "pt") as file:
            for key in file.offset_keys():
                yield key, file.get_tensor(key)
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Fetch it again.") from None


def write_description(folder: Path, shape: Shape, tokenizer: Tokenizer, dtype: str) -> None:
    """Everything but the weights."""
    eos, pad = (tokenizer.backend.token_to_id(token) for token in (tokenizer.eos, tokenizer.pad))
    ids = {"bos_token_id": tokenizer.start, "eos_token_id": eos, "pad_token_id": pad}
    write_json(folder / "config.json", to_config(shape, dtype) | ids | {"pad_token_id": None})
    generation = ids | {"eos_token_id": sorted(tokenizer.stop_ids)} | tokenizer.sampling_defaults
    write_json(folder / "generation_config.json", generation)
    tokenizer.save(folder)


def write_weights(folder: Path, weights: Iterable[tuple[str, Tensor]]) -> None:
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        write_safetensors(folder / f"{len(shards)}.part", held)
        shards.append(list(held))
        held.clear()

    for name, tensor in weights:
        if held and sum(other.nbytes for other in held.values()) + tensor.nbytes > SHARD_BYTES:
            flush()
        held[name], total = tensor.cpu().contiguous(), total + tensor.nbytes
    flush()
    files = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    for number, file in enumerate(files):
        (folder / f"{number}.part").rename(folder / (file if len(shards) > 1 else "model.safetensors"))
    if len(shards) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": places})


def write_safetensors(path: Path, tensors: dict[str, Tensor]) -> None:
    path.touch()
    mode = path.stat().st_mode  # the user's umask, where safetensors would let only the owner read
    try:
        save_file(tensors, path, metadata={"format": "pt"})
        path.chmod(mode)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
