"""The one training loop, and pretraining on it. The same command run again resumes.

python train.py CONFIG [--key value ...]
torchrun --nproc_per_node=8 --max-restarts=3 train.py config/1b.py
"""

import config
from config.settings import Operation, Pretrain

if __name__ == "__main__":
    config.precheck(Pretrain, __doc__)

import math
import os
import re
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import adapters
import checkpoint
import folders
import loss as losses
import model as models
import parallel
import pretraining
import runs
from config.settings import Sampling
from errors import UserError, plain_errors
from files import new_folder, write_json
from monitor import Monitor, is_spike
from optim import Optimizer
from parallel import World
from schedules import rate_at
from support.fp8 import use_fp8
from support.generation import complete
from task import Step, Task, read_ahead

FP16_START_SCALE, FP16_GROWTH_STEPS = 2.0**16, 1000


@dataclass
class Progress:
    step: int = 0
    tokens: int = 0
    rate: float = 0.0
    loss_scale: float = 1.0
    half: bool = False  # whether that scale is float16's
    milestones: list[int] = field(default_factory=list)
    validation: dict[str, Any] = field(default_factory=dict)


class Stopped(Exception):
    """Raised on all ranks together, between two micro-batches."""


def gradients(task: Task, step: Step, scale: float, world: World, should_stop: Callable[[], bool]) -> Tensor:
    """Forward and backward over one global batch. Returns this rank's part of the loss report."""
    report = torch.zeros(len(task.sources), 2, device=world.device)
    for index, micro_batch in enumerate(step.micro_batches):
        if world.any(should_stop()):
            raise Stopped
        parallel.sync_gradients(task.model, last=index == len(step.micro_batches) - 1)
        objective, reported = task.loss(micro_batch)
        (objective * (scale * world.size / step.units)).backward()  # ranks average their gradients
        report += reported
    return report


def update(
    task: Task,
    step: Step,
    optimizer: Optimizer,
    progress: Progress,
    lr: float,
    world: World,
    should_stop: Callable[[], bool],
) -> tuple[np.ndarray, float]:
    """One optimizer step, unless it is not finite. Returns the loss report and the norm before clipping."""
    usual_scale = progress.loss_scale
    while True:
        report = gradients(task, step, progress.loss_scale, world, should_stop)
        grads = optimizer.gradients()
        if not (sharded := parallel.is_sharded(task.model)):
            parallel.average(grads, world)
        copies = world.size / world.per_node if sharded else world.size  # how often the ranks hold each gradient
        squares = parallel.squared_norm(grads) / copies
        *flat, square = world.sum(torch.cat([report.flatten(), squares[None]])).tolist()  # the step's one sync
        norm = math.sqrt(square) / progress.loss_scale if math.isfinite(sum(flat)) else math.nan
        if not math.isfinite(square) and math.isfinite(sum(flat)) and progress.loss_scale > 1:
            progress.loss_scale /= 2  # float16 overflowed: the same batch again, so none is lost
            optimizer.zero_grad()
            continue
        if math.isfinite(norm):
            clip = optimizer.settings.clip
            if (factor := min(1.0, clip / (norm + 1e-6) if clip else 1.0) / progress.loss_scale) != 1:
                torch._foreach_mul_(grads, factor)
            optimizer.step(lr)
        else:
            progress.loss_scale = usual_scale  # the batch was at fault, not the scale
        optimizer.zero_grad()
        return np.reshape(flat, (-1, 2)), norm


def log_line(task: Task, step: Step, progress: Progress, report: np.ndarray, **values: Any) -> dict[str, Any]:
    if len(task.sources) > 1:
        values["loss_by_source"] = {name: total / n for name, (total, n) in zip(task.sources, report, strict=True) if n}
    if progress.half:
        values["loss_scale"] = progress.loss_scale
    return {"step": progress.step, "tokens": progress.tokens, "phase": step.phase, **values}


def watch(task: Task, step: Step, number: int, loss: float, norm: float, monitor: Monitor) -> None:
    if not math.isfinite(norm):
        monitor.warn(number, "non_finite", "not finite, so skipped", batch=task.describe_batch(number))
        return
    if step.phase == monitor.phase and is_spike(loss, monitor.losses):
        text = f"the loss jumped to {loss:.3f}; events.jsonl says what the batch was"
        monitor.warn(number, "spike", text, loss=loss, batch=task.describe_batch(number))
    monitor.losses.append(loss)


def fit(task: Task, settings: Any, world: World, start: Path | None) -> None:
    """Trains to the task's last step, from the checkpoint `start` if there is one."""
    model, trained, run = task.model, task.trained, Path(settings.out_dir)
    optimizer = Optimizer(trained, settings, model.dtype)
    state = {checkpoint.WEIGHTS + name: parameter.detach() for name, parameter in trained.items()} | optimizer.state
    progress, half = Progress(), model.dtype == torch.float16
    if start:
        checkpoint.load(start, state)
        progress = Progress(**runs.read_record(start)["progress"])
        world.say(f"going on from step {progress.step} of {start}")
    if progress.half != half:
        progress.loss_scale, progress.half = FP16_START_SCALE if half else 1.0, half
    passed = {step for step in progress.milestones if runs.checkpoint_path(run, step).exists()}  # whatever changes
    milestones = passed | task.milestones | set(settings.milestones)
    progress.milestones = sorted(milestones)
    state_bytes = sum(4 * tensor.numel() for tensor in state.values())
    world.from_first(
        lambda: checkpoint.check_disk(
            run, state_bytes * (settings.keep_last + len(milestones) + (3 if task.keep_best else 2))
        )
    )
    world.from_first(lambda: runs.begin(run, progress.step, asdict(settings)))
    saver = checkpoint.Saver(run, world, settings.keep_last, milestones, task.keep_best, progress.step)
    monitor = Monitor(run, world, model.dtype, progress.step, task.steps, settings.tensorboard)
    prompts = [task.encode_prompt(prompt)[-(model.shape.max_len // 2) :] for prompt in settings.prompts]
    saved_at, bad_steps = time.monotonic(), 0
    best_loss = world.from_first(lambda: runs.best_checkpoint(run)[0])

    def save(sample: bool = True) -> None:
        nonlocal saved_at
        if sample:
            with evaluating(model):
                samples = complete(model, task.tokenizer, prompts, Sampling(max_new_tokens=64))
            for prompt, (text, _) in zip(settings.prompts, samples, strict=True):
                monitor.write("samples", {"step": progress.step, "prompt": prompt, "text": text})
        monitor.flush()
        snapshot = asdict(progress)
        saver.save(
            progress.step, state, lambda folder: describe(folder, task, snapshot | {"milestones": sorted(milestones)})
        )
        saved_at = time.monotonic()

    def save_or_fail() -> None:
        saver.wait()
        if saver.saved_step < progress.step:
            save(sample=False)
            saver.wait()
        if saver.saved_step < progress.step:
            raise UserError(f"could not save to {run}. Make room there; the same command then resumes.")

    steps = read_ahead(task, progress.step + 1, world.device)
    with stop_requests(run / "STOP", world) as should_stop, closing(steps):
        while progress.step < task.steps:
            number, started = progress.step + 1, time.perf_counter()
            rate = rate_at(number - task.origin, task.steps - task.origin, settings, task.origin_rate)
            step, skipped = next(steps), number in settings.skip_steps
            torch.manual_seed(hash((settings.seed, number, world.rank)) % 2**32)  # the only random state there is
            report, norm = np.zeros((len(task.sources), 2)), math.nan
            try:
                if not skipped:
                    report, norm = update(task, step, optimizer, progress, settings.lr * rate, world, should_stop)
            except Stopped:
                if not bad_steps:
                    save_or_fail()
                saver.wait()
                world.say(f"stopped after step {progress.step}; the same command resumes from step {saver.saved_step}")
                return
            progress.step, progress.tokens, progress.rate = number, progress.tokens + step.tokens, rate
            progress.loss_scale *= 2 if half and number % FP16_GROWTH_STEPS == 0 else 1
            loss = math.nan if skipped else float(report[:, 0].sum() / step.units)

            bad_steps = 0 if skipped or math.isfinite(norm) else bad_steps + 1
            if not skipped:
                watch(task, step, number, loss, norm, monitor)
            if bad_steps >= settings.max_bad_steps:
                saver.wait()
                raise UserError(
                    f"{bad_steps} steps in a row were not finite; the checkpoints up to step {saver.saved_step} are "
                    "intact. Lower --lr or set --skip_steps, with --accept_changes. See docs/troubleshooting.md."
                )

            last = number == task.steps
            done = (0, 0.0) if skipped else (step.tokens, step.flops)
            monitor.count(*done, time.perf_counter() - started)
            if last or number == 1 or number % settings.log_every == 0 or number - 1 in task.eval_steps:
                monitor.log(log_line(task, step, progress, report, loss=loss, lr=settings.lr * rate, grad_norm=norm))
            if last or number in task.eval_steps or (settings.eval_every and number % settings.eval_every == 0):
                with evaluating(model):
                    progress.validation = task.validate()
                if progress.validation:
                    monitor.validated(number, progress.validation)
            due = number in milestones | task.save_steps or (settings.save_every and number % settings.save_every == 0)
            if task.keep_best and progress.validation.get("val_loss", math.inf) < best_loss:
                best_loss, due = progress.validation["val_loss"], True
            overdue = world.any(
                0 < settings.save_minutes * 60 < time.monotonic() - saved_at or number >= saver.retry_step
            )
            if (last or due or overdue) and not bad_steps:
                save()
            monitor.draw()
        save_or_fail()
        save_result(task, progress, run, world)
        monitor.draw(now=True)
    best_loss, best = runs.best_checkpoint(run)
    if task.keep_best and best:
        world.say(f"the best validation loss, {best_loss:.4f}, is that of {best}")


def describe(folder: Path, task: Task, progress: dict[str, Any]) -> None:
    """The small files that go beside the tensors, in a checkpoint and in the result."""
    folders.write_description(folder, task.model.shape, task.tokenizer, "float32")
    if task.adapter:
        (folder / "config.json").unlink()
        adapters.write_config(folder, task.adapter)
    write_json(folder / runs.RECORD, {"format_version": runs.FORMAT_VERSION, **task.record, "progress": progress})


def save_result(task: Task, progress: Progress, run: Path, world: World) -> None:
    """Every rank helps to gather each tensor, and the first writes them."""
    weights = ((name, parallel.whole(tensor)) for name, tensor in task.trained.items())
    if world.rank:
        for _ in weights:
            pass
        return
    with new_folder(target := run / ("adapter" if task.adapter else "model")) as folder:
        if task.adapter:
            folders.write_safetensors(
                folder / adapters.WEIGHTS, {adapters.PREFIX + key: value for key, value in weights}
            )
        else:
            folders.write_weights(folder, weights)
        describe(folder, task, asdict(progress))
    print(f"wrote {target}")


@contextmanager
def memory_advice(settings: Operation) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and not re.search("out of memory|can't allocate", str(error)):
            raise
        size, more = (
            ("micro_batch", "more GPUs") if isinstance(settings, Pretrain) else ("micro_tokens", "--method qlora")
        )
        raise UserError(
            f"out of memory. Lower --{size} or set --activation_checkpointing: neither changes the result, "
            f"and the same command resumes. After those, lower --seq_len or use {more}."
        ) from None


@contextmanager
def evaluating(model: models.Decoder) -> Iterator[None]:
    """Eagerly: compiling for these shapes too would cost more than it saves."""
    model.eval()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield
    model.train()
    parallel.reshard(model)


@contextmanager
def stop_requests(stop_file: Path, world: World) -> Iterator[Callable[[], bool]]:
    received: list[int] = []
    before = {
        kind: signal.signal(kind, lambda kind, _: received.append(kind)) for kind in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield lambda: bool(received) or (world.rank == 0 and stop_file.exists())
    finally:
        for kind, handler in before.items():
            signal.signal(kind, handler)
    if world.rank == 0:
        stop_file.unlink(missing_ok=True)


@contextmanager
def opened_run(settings: Operation, world: World) -> Iterator[Path | None]:
    """Holds the run folder for this job alone, and yields its finished model or checkpoint, if it has one."""
    run = Path(settings.out_dir)
    with ExitStack() as stack:
        world.from_first(lambda: stack.enter_context(runs.claimed(run)))
        point = world.from_first(lambda: runs.resume_point(run))
        if world.any(not run.exists()):
            raise UserError(f"not every node sees {run}. Put --out_dir on a file system that they share.")
        yield point


def is_finished(point: Path | None, identity: dict[str, Any], settings: Operation, world: World) -> bool:
    """Also refuses a command that does not fit what the run has saved."""
    if not point:
        return False
    world.from_first(lambda: runs.check_changes(point, identity, settings.accept_changes))
    if finished := point.name in runs.RESULTS:
        world.say(f"{settings.out_dir} is finished; its result is in {point}")
    return finished


def tune(model: models.Decoder, settings: Operation, world: World, dynamic: bool = False) -> None:
    """Kernels, determinism and activation checkpointing. `dynamic` if micro-batches differ in length."""
    deterministic = world.device.type == "cpu" if settings.deterministic == "auto" else settings.deterministic == "true"
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(deterministic)
    missing = settings.compile and parallel.compiler_missing(world.device)
    if missing:
        world.say(f"running eagerly, which is slower: {missing}")
    model.recompute, compiled = settings.activation_checkpointing, settings.compile and not missing
    losses.use_compiler(compiled, dynamic)
    if not compiled:
        return
    from torch.fx.experimental import _config as shapes_config

    shapes_config.use_duck_shape = False  # or two sizes that are equal by chance would compile again when they differ
    # Without the variable-length kernel, packed attention is a loop, and each count of samples would compile anew.
    whole = not dynamic or models.has_varlen(model.shape, world.device, model.dtype)
    for block in model.model.layers:  # one compilation serves every block
        (block if whole else block.get_submodule("mlp")).compile(dynamic=dynamic)


def pretrain(settings: Pretrain, world: World, point: Path | None) -> None:
    """From `point` on, if the run has saved before."""
    resumed, parent = runs.read_record(point) if point else {}, None
    if not point:  # on one rank, as finding a checkpoint reads all of it for the checksums
        parent = world.from_first(lambda: pretraining.parent_of(settings))
    elif settings.init or settings.branch:  # the run now describes itself, and its parent may be gone
        parent = folders.open_folder(settings.out_dir, point)
    settings = pretraining.with_rules(settings, parent, resumed)
    data, dtype = pretraining.open_data(settings, parent), parallel.choose_dtype(settings.dtype, world.device)
    shape = pretraining.shape_of(settings, data.tokenizer.size, parent)
    identity = pretraining.identity_of(settings, shape, data, dtype)
    if is_finished(point, identity, settings, world):
        return
    phases, origin, origin_rate = pretraining.plan_of(settings, data.train, resumed, parent.record if parent else {})
    pretraining.check_epochs(phases, data, settings)

    model = models.Decoder(shape, dtype)
    if settings.fp8:
        use_fp8(model, {phase.seq_len for phase in phases}, world.device)
    tune(model, settings, world)
    parallel.shard(model, world)
    model.to_empty(device=world.device)
    start = point or (parent.folder if parent and settings.branch else None)
    if not start:
        parallel.fill(model, models.read_weights(parent) if parent else models.initial_weights(shape, settings.seed))

    record = {
        "identity": identity,
        "settings": asdict(settings) | {"data": os.path.abspath(settings.data)},
        "phases": [asdict(phase) for phase in phases],
        "origin": [origin, origin_rate],
        "inputs": data.inputs,
        "parent": resumed.get("parent") if resumed else parent and parent.lineage(),
    }
    task = pretraining.task_of(model, data, phases, settings, world, record)
    world.say(
        f"{shape.parameters:,} parameters, {task.steps:,} steps of {settings.batch_tokens:,} tokens, "
        f"{world.size} x {world.device.type}, {identity['dtype']}, peak rate {settings.lr:g}"
    )
    fit(task, settings, world, start)


def main() -> None:
    settings = config.parse(Pretrain, __doc__)
    if settings.dry_run or settings.show_step:
        pretraining.preview(settings, pretraining.parent_of(settings))
        return
    with parallel.joined(settings.device) as world, memory_advice(settings), opened_run(settings, world) as point:
        pretrain(settings, world, point)


if __name__ == "__main__":
    with plain_errors():
        main()
