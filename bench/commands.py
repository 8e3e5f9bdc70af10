"""Times each command on a small input and on one ten times as large, start-up included.

python bench/commands.py start
python bench/commands.py data FILE ...                           the tokenizer, each stage of prepare.py, the loader
python bench/commands.py 1b                                      saving, loading and exporting it; 30 GB of disk
python bench/commands.py tuning CHATS PAIRS                      JSONL files, with SmolLM2-135M
python bench/commands.py eval TEXTS TASK
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from unittest import mock

from common import ROOT, measure

import batches
import prepare
import shards
from config.settings import Plan
from files import write_json

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def timed(label):
    started = time.perf_counter()
    yield
    print(f"{label}: {time.perf_counter() - started:.2f} s", flush=True)


def command(label, script, *arguments):
    result = measure(ROOT / f"{script}.py", *arguments)
    print(f"{label}: {result.seconds:.2f} s, {result.peak_gib:.2f} GiB", flush=True)


def lines_of(path):
    return (gzip.open if path.endswith(".gz") else open)(path, "rb").readlines()


def written(lines):
    Path(name := f"{len(lines)}.jsonl").write_bytes(b"".join(lines))
    return name


def start():
    for script in ("prepare", "tokenizer", "train", "finetune", "instruct", "eval", "export"):
        command(f"{script}.py --help", script, "--help")
        with timed(f"{script}.py --typo"):
            result = subprocess.run([sys.executable, ROOT / f"{script}.py", "--typo"], capture_output=True)
        assert b"unknown setting" in result.stderr


def data(*paths):
    lines = [line for path in paths for line in lines_of(path)]
    for file in (written(lines[::10]), written(lines)):
        size, spent = f"{os.path.getsize(file) / 1e6:.1f} MB", Counter()
        command(f"tokenizer.py train, {size}", "tokenizer", "train", f"{file}.json", "--input", file)

        def counted(stage, spent=spent):
            def run(*arguments):
                spent[stage.__name__] -= time.perf_counter()
                result = stage(*arguments)
                spent[stage.__name__] += time.perf_counter()
                return result

            return run

        names = ("refine_batch", "decide", "train_tokenizer", "finish_batch", "assemble", "describe")
        stages = {name: counted(getattr(prepare, name)) for name in names}
        sys.argv[1:] = ["--input", file, "--data", f"{file}.data", "--workers", "1", "--vocab_size", "65536"]
        with mock.patch.multiple(prepare, **stages), timed(f"prepare.py, {size}"), redirect_stdout(None):
            prepare.main()
        print("  " + ", ".join(f"{name} {seconds:.2f}" for name, seconds in spent.items()))
    folder = Path(f"{file}.data")
    loader("that data", folder, 1)
    manifest = shards.read_manifest(folder) | {"train": {}}
    for number in range(1000):  # sparse files, in ten sources
        with open(folder / (name := f"train/{number}.bin"), "wb") as shard:
            shard.truncate(2 * 10**8)
        listed = manifest["train"].setdefault(f"source{number % 10}/en", [])
        listed.append({"file": name, "tokens": 10**8, "sha256": name})
    write_json(folder / "manifest.json", manifest)
    loader("100B tokens, from step 150,000", folder, 150_000)


def loader(label, folder, first):
    def read(step):
        return batches.read_rows(batches.rows_of(batches.phase_at(phases, step), step, streams), 2048, streams).size

    with timed(f"loader's first batch, {label}"):
        streams = shards.open_prepared(folder).train
        for stream in streams.values():
            stream.prepared = first == 1  # the sparse files are all zeros, which the loader would refuse
        phases = batches.plan(Plan(total_tokens=10**11), 0, streams)
        read(first)
    started = time.perf_counter()
    tokens = sum(read(first + step) for step in range(1, 21))
    print(f"  then {tokens / (time.perf_counter() - started) / 1e6:.1f}M tokens/s")


def save_and_load():
    import torch

    import checkpoint
    import folders
    import model as models
    import runs
    import tokenizer as tokenizing
    from architecture import Shape
    from config.settings import Optimization
    from optim import Optimizer
    from parallel import World

    shape, tokenizer, run = Shape(65_536, 2048, 24, 16, 4, 128, 5504, 2048), tokenizing.load(MODEL), Path("run")
    with timed("initial weights"):
        weights = dict(models.initial_weights(shape, 0))
    state = {checkpoint.WEIGHTS + name: weight for name, weight in weights.items()}
    state |= Optimizer(weights, Optimization(), torch.float32).state
    with timed(f"saving a checkpoint of {sum(tensor.nbytes for tensor in state.values()) / 1e9:.1f} GB"):
        saver = checkpoint.Saver(run, World(torch.device("cpu")), 1, set())
        saver.save(1, state, lambda folder: folders.write_description(folder, shape, tokenizer, "float32"))
    with timed("checking it"):
        point = runs.newest_sound(run)
    with timed("loading it"):
        checkpoint.load(point, state)
    with timed("saving the model"):
        models.save(Path("model"), shape, weights.items(), tokenizer, "float32")


def one_billion():
    with ProcessPoolExecutor(1) as pool:  # or this process's peak memory would count as each command's
        pool.submit(save_and_load).result()
    command("loading it, and one token", "eval", "sample", "model", "--prompts", "a", "--max_new_tokens", 1)
    for name in (MODEL, "model"):
        command(f"export.py {name}", "export", name, "out", "--overwrite")
        command(f"export.py {name} --gguf q4_0", "export", name, "out", "--overwrite", "--gguf", "q4_0")


def tuning(chats, pairs):
    for label, path, method in [*((m, chats, m) for m in ("lora", "qlora", "qat", "full")), ("dpo", pairs, "lora")]:
        for count in (3, 30):
            run = f"{label}-{count}"
            flags = ["--data", written(lines_of(path)[:count]), "--method", method, "--epochs", 1, "--val_share", 0]
            command(f"{label}, {count} rows", "finetune", "--base", MODEL, "--out_dir", run, *flags)
            steps = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
            print(f"  {max(step['tokens'] for step in steps if 'tokens' in step):,} tokens")
    command("curves", "eval", "curves", run)


def evaluation(texts, task):
    for count in (3, 30):
        short = ["--max_new_tokens", 32]
        cases = [
            json.dumps({"prompt": f"What is {n} plus {n}?", "number": 2 * n}).encode() + b"\n" for n in range(count)
        ]
        command(f"ppl, {count} documents", "eval", "ppl", MODEL, "--data", texts, "--limit", count)
        command(f"choice, {10 * count} items", "eval", "choice", MODEL, "--data", task, "--limit", 10 * count)
        command(f"rules, {count} cases", "eval", "rules", MODEL, "--data", written(cases), *short)
        command(f"sample, {count} prompts", "eval", "sample", MODEL, *short, "--prompts", *range(count))
        with open(written(cases[: count // 3])) as turns:
            os.dup2(turns.fileno(), 0)
            command(f"chat, {count // 3} turns", "eval", "chat", MODEL, *short)


if __name__ == "__main__":
    parts = {"start": start, "data": data, "1b": one_billion, "tuning": tuning, "eval": evaluation}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    part, paths = parts[sys.argv[1]], list(map(os.path.abspath, sys.argv[2:]))
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        part(*paths)
