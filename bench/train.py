"""Training speed of train.py beside transformers' Qwen3 of the same shape, on random tokens.

python bench/train.py [--shape small|medium] [--rounds N]     on the CPU
python bench/train.py --gpu                                   the 1B on one GPU
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import tokenizers
import torch
from common import ROOT, measure

from architecture import Shape, to_config
from markup import table

# The shape, with the sequence length as max_len; rows in a micro-batch; micro-batches in a step; steps.
SHAPES = {
    "small": (Shape(8192, 192, 4, 6, 2, 32, 512, 256), 8, 1, 16),
    "medium": (Shape(65_536, 384, 6, 6, 2, 64, 1024, 512), 4, 2, 4),
    "1b": (Shape(65_536, 2048, 24, 16, 4, 128, 5504, 2048), 8, 32, 5),
}
WARM_STEPS = 2


def peer(name, device, dtype, compiled):
    """The plain recipe: autocast, full logits, AdamW, clipping. Tuned, it is compiled with a fused optimizer."""
    import transformers

    shape, rows, accumulation, steps = SHAPES[name]
    if device == "cuda":  # full logits leave room for half the rows
        rows, accumulation = rows // 2, accumulation * 2
    settings = transformers.Qwen3Config(**to_config(shape, "float32"), use_cache=False)
    model = transformers.Qwen3ForCausalLM(settings).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, (0.9, 0.95), weight_decay=0.1, fused=compiled or None)
    forward, times = torch.compile(model) if compiled else model, []
    for _ in range(steps):
        started = time.perf_counter()
        for _ in range(accumulation):
            ids = torch.randint(shape.vocab, (rows, shape.max_len), device=device)
            with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
                loss = forward(input_ids=ids, labels=ids).loss
            (loss / accumulation).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        times.append(time.perf_counter() - started)
    memory = torch.cuda.max_memory_allocated() / 2**30 if device == "cuda" else None
    speed = rows * accumulation * shape.max_len / statistics.median(times[WARM_STEPS:])
    print(json.dumps([speed, times[0], memory, None]))


def run_peer(name, device, dtype, compiled, allocator):
    result = measure(__file__, "--peer", json.dumps([name, device, dtype, compiled]), allocator=allocator)
    speed, first, memory, mfu = json.loads(result.output.splitlines()[-1])
    return speed, first, memory or result.peak_gib, mfu


def run_ours(name, device, dtype, flags, allocator):
    shape, rows, accumulation, steps = SHAPES[name]
    batch = rows * accumulation * shape.max_len
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        vocabulary = {"<|endoftext|>": 0} | {str(number): number for number in range(1, shape.vocab)}
        tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "1")).save(str(folder / "tokenizer.json"))
        np.random.default_rng(0).integers(shape.vocab, size=2 * batch * steps, dtype="<u2").tofile(folder / "a.bin")
        values = {key: getattr(shape, key) for key in ("width", "layers", "heads", "kv_heads", "ffn")} | {
            "data": str(folder / "a.bin"),
            "tokenizer": str(folder / "tokenizer.json"),
            "out_dir": str(folder / "run"),
            "seq_len": shape.max_len,
            "batch_tokens": batch,
            "total_tokens": batch * steps,
            "micro_batch": rows,
            "device": device,
            "dtype": dtype,
        }
        values |= {"anneal": 0, "decay": 0, "val_share": 0, "log_every": 1, "keep_last": 1}
        (folder / "config.py").write_text("".join(f"{key} = {value!r}\n" for key, value in values.items()))
        measure(ROOT / "train.py", folder / "config.py", *flags, allocator=allocator)
        lines = list(map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines()))
    speed, mfu = (statistics.median(line[key] for line in lines[WARM_STEPS:]) for key in ("tokens_per_s", "mfu"))
    return speed, batch / lines[0]["tokens_per_s"], lines[-1]["memory_gib"], mfu


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="small")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        return peer(*json.loads(args.peer))
    if args.gpu and not torch.cuda.is_available():
        return print("skipped: there is no CUDA GPU")
    if args.gpu:
        name, device, rounds = "1b", "cuda", 1
        contenders = {
            "onebee": (run_ours, "bfloat16", [], None),
            "onebee, micro_batch 2": (run_ours, "bfloat16", ["--micro_batch", 2], None),
            "plain": (run_peer, "bfloat16", False, None),
            "compiled": (run_peer, "bfloat16", True, None),
        }
    else:
        name, device, rounds = args.shape, "cpu", args.rounds
        contenders = {
            "onebee": (run_ours, "float32", [], "tuned"),
            "onebee, AdamW": (run_ours, "float32", ["--optimizer", "adamw"], "tuned"),
            "plain, as taught": (run_peer, "bfloat16", False, "default"),
            "plain, float32": (run_peer, "float32", False, "default"),
            "plain, float32, tuned allocator": (run_peer, "float32", False, "tuned"),
            "compiled": (run_peer, "float32", True, "tuned"),
        }
    runs = [{label: run(name, device, *rest) for label, (run, *rest) in contenders.items()} for _ in range(rounds)]
    rows = []
    for label, (_, dtype, _, allocator) in contenders.items():
        speed = round(statistics.median(results[label][0] for results in runs))
        ratio = statistics.median(results["onebee"][0] / results[label][0] for results in runs)
        _, first, memory, mfu = runs[-1][label]
        rows.append([label, dtype, allocator or "", speed, f"{ratio:.2f}", f"{first:.1f}", f"{memory:.2f}"])
        rows[-1].append(f"{mfu:.0%}" if mfu else "")
    print(table(["", "dtype", "allocator", "tokens/s", "onebee's ratio", "first step, s", "peak GiB", "MFU"], rows))


if __name__ == "__main__":
    main()
