"""Tokens a second of train.py beside the plain recipe, transformers' Trainer and litgpt, on random tokens.

python bench/train.py [--shape small|medium] [--rounds N]     on the CPU; bench/gpu.py is for a GPU
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch
from common import random_data
from trainers import Job, run

from model import Shape
from support.markup import table
from support.monitor import matmul_flops

# The shape, with the sequence length as max_len; rows in a micro-batch; micro-batches in a step; steps.
SHAPES = {
    "small": (Shape(8192, 192, 4, 6, 2, 32, 512, 256), 8, 1, 18),
    "medium": (Shape(65_536, 384, 6, 6, 2, 64, 1024, 512), 4, 2, 4),
}


def contenders(values):
    documented = {"tuned": False, "allocator": "default"}
    return {
        "onebee": Job("onebee", values),
        "onebee with AdamW": Job("onebee", values, flags={"optimizer": "adamw"}),
        "plain recipe": Job("plain", values, dtype="bfloat16", **documented),
        "Trainer as documented": Job("trainer", values, **documented),
        "litgpt as documented": Job("litgpt", values, dtype="bfloat16", **documented),
        "Trainer, tuned": Job("trainer", values),
        "litgpt, tuned": Job("litgpt", values),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="small")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    shape, micro_batch, accumulation, steps = SHAPES[args.shape]
    batch = micro_batch * accumulation * shape.max_len
    values = {key: getattr(shape, key) for key in ("width", "layers", "heads", "kv_heads", "ffn")}
    values |= {"seq_len": shape.max_len, "micro_batch": micro_batch, "batch_tokens": batch, "device": "cpu"}
    with tempfile.TemporaryDirectory() as scratch:
        values |= random_data(Path(scratch), shape, 2 * batch * steps) | {"total_tokens": batch * steps, "decay": 0}
        jobs = contenders(values)
        runs = [{label: run(job) for label, job in jobs.items()} for _ in range(args.rounds)]
    peak, rows = matmul_flops(torch.device("cpu"), torch.float32), []
    for label, job in jobs.items():
        speed = statistics.median(batch * steps / results[label].seconds for results in runs)
        ratio = statistics.median(results[label].seconds / results["onebee"].seconds for results in runs)
        share, first, last = speed * shape.flops_per_token(shape.max_len) / peak, runs[0][label], runs[-1][label]
        rows.append([label, job.dtype, job.allocator or "", round(speed), f"{ratio:.2f}", f"{share:.0%}"])
        rows[-1] += [f"{sum(first.steps) - first.seconds:.0f}", f"{last.peak_gib:.2f}"]
    columns = ["dtype", "allocator", "tokens/s", "onebee's ratio", f"of {peak / 1e9:,.0f} GFLOP/s", "start, s", "GiB"]
    print(table(["", *columns], rows))


if __name__ == "__main__":
    main()
