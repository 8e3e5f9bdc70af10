"""Fine-tunes a model on chats, or with DPO on preference pairs. The same command run again resumes.

python finetune.py [CONFIG] --base MODEL --data FILE ... --out_dir DIR [--method lora|qlora|qat|full]

MODEL is a model folder, a run folder, a Hub name, or an adapter to go on training.
"""

import config
from config.settings import Finetune, Optimization, Tuning

if __name__ == "__main__":
    config.precheck(Finetune, __doc__)

import os
import time
from contextlib import nullcontext
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

import adapters
import chat
import conversations
import estimate
import folders
import lora
import model as models
import parallel
import runs
import tokenizer as tokenizing
import train
import tuning
from adapters import Adapter
from architecture import Shape
from errors import UserError, plain_errors
from files import digest, new_folder, read_json, write_json
from markup import printable
from monitor import peak_memory
from optim import Optimizer
from parallel import World
from task import Task
from tokenizer import Tokenizer

RATES = {"sft": {"adapter": 1e-3, "full": 5e-5}, "dpo": {"adapter": 5e-5, "full": 2e-6}}
RESERVE = 1.5


def adapter_for(found: folders.Found, tokenizer: Tokenizer, rows: tuning.Rows, settings: Finetune) -> Adapter:
    dropout = 0.0 if settings.method == "qat" else settings.dropout  # dropout has no form as a rounded matrix
    if found.adapter and found.base:  # it keeps its own rank and targets
        adapter = replace(found.adapter, base=found.base.name, dropout=dropout)
    else:
        targets = [f"{target}_proj" for target in settings.targets]
        adapter = Adapter(found.name, settings.rank, settings.alpha, targets, {}, dropout)
    used = set()
    for row in rows.train if settings.train_chat_tokens else []:
        for sample in row.samples:
            used |= tokenizer.added_ids.intersection(sample.ids)
    trained_rows = {}
    for table in [adapters.EMBEDDING] if found.shape.tied else [adapters.EMBEDDING, adapters.HEAD]:
        earlier = adapter.rows.get(table, [])
        if ids := earlier + sorted(used.difference(earlier)):
            trained_rows[table] = ids
    return replace(adapter, rows=trained_rows)


def fitted(settings: Finetune, shape: Shape, world: World) -> Finetune:
    """Fills in what was left unset and decides only speed and memory."""
    on_gpu, fitting = world.device.type == "cuda", 2048
    if on_gpu:
        itemsize = parallel.choose_dtype(settings.dtype, world.device).itemsize
        capacity = world.from_first(lambda: torch.cuda.get_device_properties(world.device).total_memory)
        fitting = estimate.tuning_tokens(shape, settings.method, itemsize, world.size, capacity)
    micro_tokens = settings.micro_tokens or min(8192, max(2048, fitting // 1024 * 1024))
    too_small = on_gpu and fitting < micro_tokens
    rules: dict[str, Any] = {"micro_tokens": micro_tokens, "compile": on_gpu, "activation_checkpointing": too_small}
    return replace(settings, **{key: value for key, value in rules.items() if getattr(settings, key) is None})


def build(found: folders.Found, adapter: Adapter | None, settings: Finetune, world: World) -> models.Decoder:
    """Full tuning is sharded like pretraining. With an adapter every rank holds the base."""
    model = models.Decoder(found.shape, parallel.choose_dtype(settings.dtype, world.device))
    if adapter:
        base, earlier = found.base or found, folders.read_adapter(found) if found.adapter else {}
        lora.attach(model, models.read_weights(base), adapter, settings.method, world.device, settings.seed, earlier)
    train.tune(model, settings, world, dynamic=True)
    if not adapter:
        parallel.shard(model, world)
        parallel.fill(model.to_empty(device=world.device), models.read_weights(found))
    return model


def add_references(task: Task, rows: tuning.Rows, key: str, settings: Finetune, world: World) -> None:
    """DPO's reference is the model as it is now, before any step or checkpoint has touched it."""
    path, both = Path(settings.out_dir, "reference.json"), rows.train + rows.val
    saved = world.from_first(lambda: read_json(path) if path.exists() else {})
    if saved.get("key") != key:
        world.say("scoring every pair with the starting model")
        with train.evaluating(task.model):
            saved = {
                "key": key,
                "values": tuning.pair_advantages(task.model, both, settings.micro_tokens, world).tolist(),
            }
        world.from_first(lambda: write_json(path, saved))
    for row, value in zip(both, saved["values"], strict=True):
        row.reference = value


def pilot(task: Task, rows: tuning.Rows, settings: Finetune, world: World) -> str:
    """Trains a few micro-batches and keeps nothing. The first is the fullest there can be, for the peak memory."""
    optimizer = Optimizer(task.trained, settings, task.model.dtype)
    longest = sorted(rows.train, key=lambda row: -row.tokens)[: settings.batch_size]
    bins = tuning.own_bins(longest, rows.pairs, settings.micro_tokens, world)
    fullest = tuning.pack(max(bins, key=lambda members: sum(row.tokens for row in members)), rows.pairs, world.device)
    usual = [packed for number in range(1, 4) for packed in task.batch(number).micro_batches][:3]
    times = [time.perf_counter()]
    for packed in [fullest, *usual]:
        step = replace(task.batch(1), micro_batches=[packed])
        train.update(task, step, optimizer, train.Progress(), 0.0, world, lambda: False)
        times.append(time.perf_counter())
    speed = world.size * sum(sum(packed.lengths) for packed in usual) / (times[-1] - times[1])
    per_epoch, memory = sum(row.tokens for row in rows.epoch(0, settings.seed)), peak_memory(world.device)
    seconds = per_epoch * (settings.epochs + 0.4 * rows.pairs) / speed  # the reference is a forward pass
    cost = f", cost {RESERVE * seconds / 3600 * settings.price_per_hour:.2f}" * bool(settings.price_per_hour)
    expected, budget = (timedelta(seconds=round(factor * seconds)) for factor in (1, RESERVE))
    return (
        f"pilot: {speed:,.0f} tokens/s, peak memory {memory:.1f} GiB\n"
        f"{settings.epochs:g} epochs of {per_epoch:,} tokens: {task.steps:,} steps in about {expected}\n"
        f"budget with a {RESERVE}x reserve: {budget}, {RESERVE * memory:.1f} GiB{cost}"
    )


def lasting_base(settings: Finetune) -> folders.Found:
    """A checkpoint gets pruned, and an adapter is nothing without its base. So the run keeps a copy of one."""
    copy = Path(settings.out_dir, f"base-{digest(settings.base)[:8]}")
    if copy.exists():
        return folders.find(str(copy))
    found = folders.find(settings.base, settings.adapter_base)
    if found.folder.resolve().is_relative_to(Path(settings.out_dir).resolve()):
        raise UserError(f"--base is inside --out_dir {settings.out_dir}. Give the new run a new folder.")
    if found.adapter or not runs.is_checkpoint(found.folder) or settings.preview or settings.dry_run:
        return found
    with new_folder(copy) as folder:
        models.save(folder, found.shape, models.read_weights(found), found.tokenizer(), "float32")
        write_json(folder / runs.RECORD, found.record)
    return folders.find(str(copy))


def finetune(settings: Finetune, world: World, point: Path | None) -> None:
    """From `point` on, if the run has saved before."""
    found = world.from_first(lambda: lasting_base(settings))
    resumed = runs.read_record(point) if point else {}
    if "stage" not in resumed:
        tokenizer = found.tokenizer()
    else:  # a run keeps the template that it began with, and its way with personal data
        tokenizer = tokenizing.load(point or "")
        if settings.mask_personal is None:
            settings.mask_personal = resumed["identity"]["mask_personal"]
    rows = tuning.read_rows(settings, tokenizer, min(settings.seq_len, found.shape.max_len), new_run=not point)
    if found.shape.max_len < settings.seq_len:
        world.say(f"the model's context is {found.shape.max_len}, so that is the longest row")
    world.say(printable(rows.notes))
    if settings.preview:
        for row in rows.train[: settings.preview]:
            world.say("\n".join([f"\n--- {row.origin}", *(printable(chat.marked(tokenizer, s)) for s in row.samples)]))
        return

    method = settings.method or (found.method if found.adapter else "lora")
    stage, kind = "dpo" if rows.pairs else "sft", "full" if method == "full" else "adapter"
    settings = replace(settings, method=method, lr=settings.lr or RATES[stage][kind])  # type: ignore[arg-type]
    settings.embedding_scale = settings.embedding_scale or found.embedding_scale
    settings = fitted(settings, found.shape, world)
    adapter = adapter_for(found, tokenizer, rows, settings) if kind == "adapter" else None
    if adapter and "stage" in resumed and settings.train_chat_tokens == resumed["identity"]["train_chat_tokens"]:
        adapter.rows = resumed["identity"]["model"].get("rows", {})
    model = build(found, adapter, settings, world)
    epoch_rows = len(rows.epoch(0, settings.seed))
    place = tuning.place_of(resumed, epoch_rows, settings.batch_size) if "stage" in resumed else None
    task = tuning.task_of(model, tokenizer, rows, settings, world, place)
    task.adapter = adapter
    count = sum(parameter.numel() for parameter in task.trained.values())
    world.say(
        f"{stage} with {method}: {count:,} trained parameters on {found.shape.parameters:,}, {task.steps:,} steps, "
        f"{world.size} x {world.device.type}, {str(model.dtype).removeprefix('torch.')}"
    )
    if model.recompute:
        world.say("with activation checkpointing, which saves memory and takes about a third longer")
    if settings.dry_run:
        world.say(pilot(task, rows, settings, world))
        return

    base = world.from_first(lambda: (found.base or found).fingerprint)
    identity = config.values_of(settings, Tuning, Optimization) | {
        "dtype": str(model.dtype).removeprefix("torch."),
        "model": {"method": method, "base": base}
        | (asdict(adapter) | {"base": base, "dropout": None} if adapter else {}),
        "start": world.from_first(lambda: found.fingerprint) if found.adapter else base,
        "data": digest([[vars(sample) for sample in row.samples] for row in rows.train + rows.val])[:16],
    }
    task.record |= {
        "identity": identity,
        "settings": asdict(settings)
        | {"data": [name if "://" in name else os.path.abspath(name) for name in settings.data]},
        "stage": {"kind": stage, "rows": len(rows.train), "epoch_rows": epoch_rows, "validation_rows": len(rows.val)},
        "files": world.from_first(lambda: conversations.fingerprint(settings.data)),
        "parent": found.lineage(),
    }
    if train.is_finished(point, identity, settings, world):
        return
    if rows.pairs:
        key = digest([identity[key] for key in ("start", "data", "dtype", "method")])
        add_references(task, rows, key, settings, world)
    train.fit(task, settings, world, point)


def main() -> None:
    settings = config.parse(Finetune, __doc__)
    with parallel.joined(settings.device) as world, train.memory_advice(settings):
        writes = not (settings.preview or settings.dry_run)
        with train.opened_run(settings, world) if writes else nullcontext() as point:
            finetune(settings, world, point)


if __name__ == "__main__":
    with plain_errors():
        main()
