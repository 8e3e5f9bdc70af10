"""Pretrains one model with onebee or a peer, on the same batches, and times each step in the same way.

litgpt needs an older huggingface_hub than transformers does, so it gets its own Python: set LITGPT_PYTHON.
"""

import json
import math
import os
import statistics
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from common import measure
from torch.optim.optimizer import register_optimizer_step_post_hook

import train
from config.settings import Pretrain
from support import optim, start
from support.model_config import to_config
from support.records import read_record

WARMUP, WEIGHT_DECAY = 0.05, 0.1
TICKS = []


@dataclass
class Job:
    trainer: str
    values: dict  # onebee's settings: the data, the shape, the batch and the seed
    tuned: bool = True  # else as the trainer's own docs have it
    lr: float = 3e-4  # a peer's
    betas: tuple = (0.9, 0.95)
    dtype: str = "float32"
    allocator: str = "tuned"
    flags: dict = field(default_factory=dict)  # settings that differ for this contender


@dataclass
class Result:
    steps: list[float]  # the seconds of each
    loss: float
    bpb: float
    peak_gib: float

    @property
    def seconds(self):
        """Without compiling, which is in the first two steps."""
        return statistics.fmean(self.steps[2:]) * len(self.steps)


def tick(*_):
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    TICKS.append(time.perf_counter())


def qwen3(shape):
    import transformers

    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**to_config(shape, "float32"), use_cache=False))


def adamw(params, lr, betas, tuned=True):
    return torch.optim.AdamW(params, lr, betas, weight_decay=WEIGHT_DECAY, fused=tuned or None)


def plain(job, settings, shape, rows):
    """A loop as tutorials write it. Tuned, it is compiled, with a fused optimizer."""
    model = qwen3(shape).to(settings.device)
    optimizer = adamw(model.parameters(), job.lr, job.betas, job.tuned)
    forward, steps = torch.compile(model) if job.tuned else model, rows.split(settings.batch_tokens // shape.max_len)
    schedule = Pretrain(schedule="cosine", warmup=WARMUP)
    for number, step in enumerate(steps, 1):
        optimizer.param_groups[0]["lr"] = job.lr * train.lr_multiplier(number, len(steps), schedule, decay=0.1)
        for ids in step.to(settings.device).split(settings.micro_batch):
            with torch.autocast(settings.device, torch.bfloat16, enabled=job.dtype == "bfloat16"):
                loss = forward(input_ids=ids[:, :-1], labels=ids[:, :-1], shift_labels=ids[:, 1:].contiguous()).loss
            (loss * len(ids) / len(step)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return lambda ids: model(ids).logits


def trainer(job, settings, shape, rows):
    """Tuned, it is compiled and has onebee's kind of schedule."""
    import transformers

    batch = settings.batch_tokens // shape.max_len
    steps, model = len(rows) // batch, qwen3(shape)
    tuning = {
        "torch_compile": True,
        "learning_rate": job.lr,
        "adam_beta1": job.betas[0],
        "adam_beta2": job.betas[1],
        "weight_decay": WEIGHT_DECAY,
        "warmup_steps": math.ceil(WARMUP * steps),
        "lr_scheduler_type": "warmup_stable_decay",
        "lr_scheduler_kwargs": {"num_decay_steps": round(0.6 * steps), "decay_type": "linear"},
    }
    arguments = transformers.TrainingArguments(
        settings.out_dir,
        per_device_train_batch_size=settings.micro_batch,
        gradient_accumulation_steps=batch // settings.micro_batch,
        max_steps=steps,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=settings.device == "cpu",
        bf16=job.dtype == "bfloat16",
        **tuning if job.tuned else {},
    )
    records = [{"input_ids": row[:-1], "labels": row[:-1], "shift_labels": row[1:]} for row in rows]
    transformers.Trainer(model, arguments, train_dataset=records).train()
    return lambda ids: model(ids).logits


def litgpt(job, settings, shape, rows):
    """It always compiles. Tuned, it has a fused optimizer and logs less."""
    import lightning
    from litgpt import Config, pretrain
    from litgpt.args import EvalArgs, TrainArgs

    sizes = {"n_layer": shape.layers, "n_embd": shape.width, "n_head": shape.heads, "n_query_groups": shape.kv_heads}
    sizes |= {"intermediate_size": shape.ffn, "block_size": shape.max_len, "padded_vocab_size": shape.vocab}
    like_qwen3 = {"norm_class_name": "RMSNorm", "norm_eps": shape.norm_eps, "norm_qk": True, "rotary_percentage": 1.0}
    like_qwen3 |= {"mlp_class_name": "LLaMAMLP", "parallel_residual": False, "bias": False}
    batch, trained = settings.batch_tokens // shape.max_len, []
    arguments = TrainArgs(
        save_interval=None,
        log_interval=50 if job.tuned else 1,
        global_batch_size=batch,
        micro_batch_size=settings.micro_batch,
        lr_warmup_steps=math.ceil(WARMUP * len(rows) / batch),
        max_tokens=len(rows) * shape.max_len,
        tie_embeddings=True,
        max_norm=1.0,
        min_lr=0.0,
    )
    loaders = [torch.utils.data.DataLoader(rows, settings.micro_batch) for _ in ("training", "validation")]
    pretrain.get_dataloaders = lambda *_: loaders
    pretrain.save_checkpoint = lambda _, state, *__: trained.append(state["model"])
    precision = "32-true" if job.dtype == "float32" else "bf16-mixed"
    fabric = lightning.Fabric(accelerator=settings.device, devices=1, precision=precision)
    fused = {"class_path": "__main__.adamw", "init_args": {"lr": job.lr, "betas": job.betas}}
    optimizer = fused if job.tuned else "AdamW"
    model, checks = Config(**sizes, **like_qwen3), EvalArgs(interval=10**9, final_validation=False)
    folder = Path(settings.out_dir)
    pretrain.main(fabric, 1, settings.seed, None, False, model, None, folder, None, None, arguments, checks, optimizer)
    assert sum(parameter.numel() for parameter in trained[0].parameters()) == shape.parameters
    return trained[0]


def onebee(job, settings):
    step = optim.Optimizer.step
    optim.Optimizer.step = lambda *arguments: tick(step(*arguments))
    with train.parallel.joined(settings.device) as world:
        train.pretrain(settings, world, None)
    validation = read_record(Path(settings.out_dir, "model")).progress.validation
    return validation.get("val_loss"), validation.get("val_bpb")


def peer(job, settings):
    data = start.open_data(settings, start.Start())
    shape = start.shape_to_train(
        settings, start.Start(), data.tokenizer.size, train.default_rates(settings, settings.width)
    )
    (phase,) = train.plan_phases(settings, settings.seed, data.train, start.Start())
    places = [place for step in range(phase.end) for place in train.sample_rows(phase, step + 1, data.train)]
    rows = torch.from_numpy(train.load_rows(places, settings.seq_len, data.train))
    torch.manual_seed(settings.seed)
    register_optimizer_step_post_hook(tick)
    logits_of = {"plain": plain, "trainer": trainer, "litgpt": litgpt}[job.trainer](job, settings, shape, rows)
    if not data.val:
        return None, None
    nats, sizes = [], []
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for stream in data.val.values():
            for row in train.validation_rows(stream, settings.seq_len, settings.eval_tokens):
                ids = torch.from_numpy(row.astype(np.int64)).to(settings.device)
                nats += F.cross_entropy(logits_of(ids[None, :-1])[0].float(), ids[1:], reduction="none").tolist()
                sizes += data.tokenizer.token_bytes[row[1:]].tolist()
    return np.mean(nats), np.dot(nats, np.array(sizes) > 0) / sum(sizes) / math.log(2)


def run(job):
    python = os.environ.get("LITGPT_PYTHON") if job.trainer == "litgpt" else None
    measured = measure(__file__, json.dumps(asdict(job)), allocator=job.allocator, python=python)
    steps, loss, bpb, gpu_gib = json.loads(measured.output.splitlines()[-1])
    return Result(steps, loss, bpb, gpu_gib or measured.peak_gib)


if __name__ == "__main__":
    job = Job(**json.loads(sys.argv[1]))
    with tempfile.TemporaryDirectory() as scratch:
        fixed = {"out_dir": scratch, "dtype": job.dtype, "anneal": 0, "eval_every": 0, "save_every": 0, "keep_last": 1}
        settings = Pretrain(**fixed | job.values | job.flags)
        tick()
        loss, bpb = (onebee if job.trainer == "onebee" else peer)(job, settings)
    gpu_gib = torch.cuda.max_memory_reserved() / 2**30 if settings.device == "cuda" else None
    print(json.dumps([np.diff(TICKS).tolist(), loss, bpb, gpu_gib]))
