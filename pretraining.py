"""Pretraining as a task for the loop: its data, plan, batches and validation."""

import glob
import math
import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import architecture
import batches
import config
import estimate
import folders
import model as models
import runs
import shards
import tokenizer as tokenizing
from config.settings import Optimization, Plan, Pretrain
from errors import UserError
from markup import printable
from parallel import World
from schedules import decay_steps
from task import Step, Task, on_device, split_rows


def parent_of(settings: Pretrain) -> folders.Found | None:
    if settings.init and settings.branch:
        raise UserError("give --init or --branch, not both.")
    if not settings.branch:
        return folders.find(settings.init) if settings.init else None
    if not runs.is_checkpoint(Path(settings.branch)):
        raise UserError(
            f"--branch takes a checkpoint, RUN/checkpoints/step_N, and {settings.branch} is none. See --init."
        )
    parent = folders.find(settings.branch)
    if "phases" not in parent.record or parent.record["identity"]["optimizer"] != settings.optimizer:
        raise UserError(f"{settings.branch} is not from pretraining with {settings.optimizer}. Use --init instead.")
    return parent


def open_data(settings: Pretrain, parent: folders.Found | None) -> shards.Data:
    if glob.has_magic(settings.data) and not Path(settings.data).is_dir() or settings.data.endswith(".bin"):
        if not settings.tokenizer and not parent:
            raise UserError("shards without a manifest need --tokenizer, the one that made them.")
        tokenizer = parent.tokenizer() if parent and not settings.tokenizer else tokenizing.load(settings.tokenizer)
        data = shards.open_headerless(settings.data, tokenizer, settings.val_share)
    elif shards.is_prepared(settings.data):
        data = shards.open_prepared(Path(settings.data))
        shards.check_hashes(Path(settings.data), shards.HASHED_BYTES)
    else:
        command = ["python", "prepare.py", settings.config, "--data", settings.data]
        if given := settings.tokenizer or settings.init or settings.branch:
            command += ["--tokenizer", given]
        raise UserError(f"{settings.data} holds no prepared data. Make it with: {shlex.join(command)}")
    expected = {settings.tokenizer: tokenizing.load(settings.tokenizer)} if settings.tokenizer else {}
    if parent:
        expected[str(parent.tokenizer_folder)] = parent.tokenizer()
    for name, theirs in expected.items():
        if theirs.fingerprint != data.tokenizer.fingerprint:
            raise UserError(
                f"{settings.data} was not made with the tokenizer of {name}. Prepare it with --tokenizer {name}."
            )
        data.tokenizer = theirs  # it also has the model's chat template
    return data


def with_rules(settings: Pretrain, parent: folders.Found | None, resumed: dict[str, Any]) -> Pretrain:
    """Fills in the rates left unset. A run that resumes, and a branch, keep those of their checkpoint."""
    width, small = parent.shape.width if parent else settings.width, settings.batch_tokens < 16_384
    rules = {
        "lr": float(f"{0.045 / math.sqrt(width):.2g}"),
        "embedding_scale": round(math.sqrt(width) / 2, 1),
        "beta1": 0.8 if small else 0.9,
        "beta2": 0.99 if small else 0.95,
        "momentum": 0.9 if small else 0.95,
    }
    earlier = (resumed or (parent.record if parent and settings.branch else {})).get("identity", {})
    unset: dict[str, Any] = {key: earlier.get(key, rules[key]) for key in rules if getattr(settings, key) is None}
    if settings.decay is None:  # a cosine has come down by itself, and only the annealing goes on to zero
        usual = settings.anneal if settings.schedule == "cosine" else 0.6
        before = resumed.get("identity", {})
        unset["decay"] = before["decay"] if before.get("schedule") == settings.schedule else usual
    if parent:  # it belongs to the model, like its shape
        unset["embedding_scale"] = parent.embedding_scale
    return replace(settings, **unset)


def shape_of(settings: Pretrain, vocabulary: int, parent: folders.Found | None) -> architecture.Shape:
    main = settings.seq_len if settings.anneal < 1 else 0
    longest = max(main, (settings.anneal_seq_len or settings.seq_len) if settings.anneal else 0)
    if not parent:
        shape = architecture.from_settings(settings, vocabulary, longest)
        return replace(shape, embedding_scale=settings.embedding_scale)
    theta = settings.rope_theta or parent.shape.rope_theta
    return replace(parent.shape, max_len=max(longest, parent.shape.max_len), rope_theta=theta)


def plan_of(
    settings: Pretrain, streams: dict[str, shards.Stream], resumed: dict[str, Any], parent: dict[str, Any]
) -> tuple[list[batches.Phase], int, float]:
    """The phases, and the step and rate at which this run's schedule starts."""
    earlier = resumed or parent
    saved = [batches.phase_from_json(phase) for phase in earlier.get("phases", [])]
    past = batches.cut_at(saved, earlier["progress"]["step"]) if saved else []
    if resumed:
        origin, rate = resumed["origin"]
        same = config.values_of(settings, Plan) | {"data": ids_of(streams)}
        if not runs.differences(resumed["identity"], same):
            return saved, origin, rate
    elif settings.branch:
        origin, rate = parent["progress"]["step"], parent["progress"]["rate"]
    else:
        cursors = batches.cursors_after(past[-1], streams) if past else None
        return batches.plan(settings, settings.seed, streams, cursors=cursors), 0, 0.0
    return batches.plan(settings, settings.seed, streams, past, origin), origin, rate


def ids_of(streams: dict[str, shards.Stream]) -> dict[str, str]:
    return {name: stream.id for name, stream in streams.items()}


def identity_of(settings: Pretrain, shape: architecture.Shape, data: shards.Data, dtype: torch.dtype) -> dict[str, Any]:
    """What decides the trajectory, and so must not change unnoticed when a run resumes."""
    return config.values_of(settings, Plan, Optimization) | {
        "dtype": str(dtype).removeprefix("torch."),
        "model": asdict(shape) | {"max_len": None, "embedding_scale": None},
        "tokenizer": data.tokenizer.fingerprint[:16],
        "data": ids_of(data.train),
        "fp8": settings.fp8,
        "init": settings.init,
        "branch": settings.branch,
    }


def milestones_of(phases: list[batches.Phase], origin: int, settings: Pretrain) -> set[int]:
    """The last steps before the rate falls and before the data switches: the places to branch from."""
    end = phases[-1].end
    steps = {phase.start for phase in phases if phase.name == "anneal"} | {end - decay_steps(end - origin, settings)}
    return {step for step in steps if origin < step < end}


def validate(model: models.Decoder, data: shards.Data, settings: Pretrain, world: World) -> dict[str, Any]:
    """Always at seq_len and on the same rows, so that all values of a run compare."""
    names, length = list(data.val), settings.seq_len
    rows = [
        (index, row)
        for index, name in enumerate(names)
        for row in batches.validation_rows(data.val[name], length, settings.eval_tokens)
    ]
    if not rows:
        return {}
    totals = np.zeros((len(names), 4))  # loss, tokens, loss on text, bytes
    for numbers in split_rows(np.arange(len(rows)), settings.micro_batch, world):
        own = [rows[number] for number in numbers if number >= 0]
        padded = np.zeros((max(1, len(own)), length + 1), np.int64)
        for place, (_, row) in enumerate(own):
            padded[place, : len(row)] = row
        shards.check_ids(padded, data.tokenizer, settings.data)
        tokens = on_device(padded, world.device)
        nats = model.losses(tokens[:, :-1], tokens[:, 1:]).view(len(padded), -1).cpu().numpy()
        for (index, row), row_nats in zip(own, nats, strict=False):
            sizes, row_nats = data.tokenizer.token_bytes[row[1:]], row_nats[: len(row) - 1]
            totals[index] += row_nats.sum(), len(row_nats), row_nats[sizes > 0].sum(), sizes.sum()
    totals = world.sum(torch.tensor(totals, dtype=torch.float32, device=world.device)).cpu().numpy()

    def bits_per_byte(part: int) -> dict[str, float]:
        keys = np.array([name.split("/")[part] for name in names])
        sums = {str(key): totals[keys == key].sum(axis=0) for key in np.unique(keys)}
        return {key: float(total[2] / total[3] / math.log(2)) for key, total in sums.items() if total[3]}

    nats_sum, count, text_nats, size = totals.sum(axis=0).tolist()
    overall = {"val_loss": nats_sum / count, "val_bpb": text_nats / max(1, size) / math.log(2)}
    return overall | {"val_bpb_by_source": bits_per_byte(0), "val_bpb_by_language": bits_per_byte(1)}


def places_of(step: int, phases: list[batches.Phase], data: shards.Data) -> list[dict[str, Any]]:
    places = []
    for name, position in batches.rows_of(batches.phase_at(phases, step), step, data.train):
        shard, offset = data.train[name].locate(position)
        places.append({"source": name, "shard": data.train[name].files[shard].name, "offset": offset})
    return places


def show_step(step: int, phases: list[batches.Phase], data: shards.Data) -> None:
    if step > phases[-1].end:
        raise UserError(f"--show_step {step} is past the run's {phases[-1].end} steps.")
    phase = batches.phase_at(phases, step)
    if any(name not in data.train or data.train[name].id not in phase.cursors for name in phase.weights):
        raise UserError(f"step {step} was trained on other data. Give that with --data.")
    rows = batches.read_rows(batches.rows_of(phase, step, data.train), phase.seq_len, data.train)
    for place, row in zip(places_of(step, phases, data), rows, strict=True):
        print(
            "--- {source}, {shard}, token {offset}".format(**place),
            printable(data.tokenizer.decode(row.tolist())),
            sep="\n",
        )


def task_of(
    model: models.Decoder,
    data: shards.Data,
    phases: list[batches.Phase],
    settings: Pretrain,
    world: World,
    record: dict[str, Any],
) -> Task:
    origin, origin_rate = record["origin"]
    sources = list(dict.fromkeys(name.split("/")[0] for name in data.train))

    def batch(number: int) -> Step:
        phase = batches.phase_at(phases, number)
        rows, micro_batches = batches.rows_of(phase, number, data.train), []
        most = max(1, settings.micro_batch * settings.seq_len // phase.seq_len)  # as many tokens at any length
        for numbers in split_rows(np.arange(len(rows)), most, world):
            own = [rows[number] for number in numbers]
            tokens = batches.read_rows(own, phase.seq_len, data.train)
            shards.check_ids(tokens, data.tokenizer, settings.data)
            # [rows, sources]; all zero for a row that only fills the micro-batch up
            origins = np.eye(len(sources), dtype=np.float32)[[sources.index(name.split("/")[0]) for name, _ in own]]
            micro_batches.append(
                [on_device(array, world.device) for array in (tokens, origins * (numbers >= 0)[:, None])]
            )
        count = phase.rows * phase.seq_len
        return Step(micro_batches, count, count, count * model.shape.flops_per_token(phase.seq_len), phase.name)

    def loss(micro_batch: list[Tensor]) -> tuple[Tensor, Tensor]:
        tokens, origins = micro_batch
        weights = origins.sum(1, keepdim=True).expand_as(tokens[:, 1:]).contiguous()
        objective, nats = model.loss(tokens[:, :-1], tokens[:, 1:], weights, settings.z_loss)
        return objective, origins.T @ torch.stack([nats.view_as(weights).sum(1), weights.sum(1)], 1)

    return Task(
        model,
        data.tokenizer,
        phases[-1].end,
        batch,
        loss,
        sources,
        validate=lambda: validate(model, data, settings, world),
        describe_batch=lambda number: places_of(number, phases, data),
        encode_prompt=data.tokenizer.encode_document,
        record=record,
        eval_steps={phase.start for phase in phases if phase.name == "anneal"},
        milestones=milestones_of(phases, origin, settings),
        origin=origin,
        origin_rate=origin_rate,
    )


def check_epochs(phases: list[batches.Phase], data: shards.Data, settings: Pretrain) -> None:
    for source, epochs in batches.epochs_by_source(phases, data.train).items():
        if epochs > settings.max_epochs:
            raise UserError(
                f"the plan reads {source} {epochs:.1f} times, and the limit is {settings.max_epochs:g}. Add data, "
                "lower --total_tokens or its share of the mix, or raise --max_epochs."
            )


def preview(settings: Pretrain, parent: folders.Found | None) -> None:
    """--dry_run and --show_step, which change nothing and may run beside the job."""
    run, settings = Path(settings.out_dir), with_rules(settings, parent, {})
    if settings.dry_run and not glob.glob(settings.data):  # plan as if there were one endless source
        data, vocabulary = None, settings.vocab_size
        streams = {"text/all": shards.Stream([], [2 * settings.total_tokens + 10**6], "", "")}
        settings = replace(settings, mix={}, anneal_mix={})
    else:
        data = open_data(settings, parent)
        streams, vocabulary = data.train, data.tokenizer.size
    saved = runs.checkpoints(run) if settings.show_step else []
    if saved:  # the run's own phases, whatever flags this command has
        phases, origin = [batches.phase_from_json(phase) for phase in runs.read_record(saved[-1])["phases"]], 0
    else:
        phases, origin, _ = plan_of(settings, streams, {}, parent.record if parent else {})
    if data and settings.show_step:
        show_step(settings.show_step, phases, data)
        return
    kept = settings.keep_last + 1 + len(milestones_of(phases, origin, settings) | set(settings.milestones))
    ahead = [phase for phase in phases if phase.end > origin]
    print(estimate.dry_run(shape_of(settings, vocabulary, parent), ahead, data.train if data else None, settings, kept))
    if data:
        check_epochs(phases, data, settings)
