"""eval.py's speed and agreement beside lm-evaluation-harness and transformers, in float32.

python bench/eval.py [TASK ...] [--limit N] [--model MODEL]

Each task needs lm-eval installed. A folder with dev/ (CMMLU) is scored by letter, five-shot.
"""

import argparse
import statistics
import time
from pathlib import Path

import common  # noqa: F401
import numpy as np
import torch
import transformers

from config.settings import Sampling
from support import benchmarks, model_files, parallel
from support.generation import complete
from support.markup import table

PROMPT = "The ferry left the harbour a little after six, while the town was still asleep and nobody on deck spoke much"


def timed(work):
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def multiple_choice(path, limit, model, tokenizer, reference, name):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    exam = Path(path, "dev").is_dir()
    cases = benchmarks.read_cases([path], shots=5 if exam else 0, letters=exam, limit=limit // 16 if exam else limit)
    ours, seconds = timed(lambda: benchmarks.evaluate(model, tokenizer, cases, None))
    requests = [Instance("loglikelihood", {}, (start, f" {end}"), 0) for case in cases for start, end in case.options]
    harness = HFLM(reference, tokenizer=name, batch_size=1 if exam else 16)  # its faster size on each
    theirs, their_seconds = timed(lambda: harness.loglikelihood(requests, disable_tqdm=True))
    gap = np.abs(
        np.concatenate([item["loglikelihoods"] for item in ours["items"]]) - [score for score, _ in theirs]
    ).max()
    speeds = (f"{len(cases) / spent:.2f}" for spent in (seconds, their_seconds))
    return [f"{Path(path).name}, {len(cases)} items/s", *speeds, f"{their_seconds / seconds:.2f}", f"{gap:.1e}"]


def generation(batch, model, tokenizer, reference):
    ids, count, times = tokenizer.encode(PROMPT), 48, []
    prompts, tokenizer.stop_ids = [ids[row % 8 :][:12] for row in range(batch)], set()
    inputs = torch.tensor(prompts, device=model.device)
    options = {
        "attention_mask": torch.ones_like(inputs),
        "max_new_tokens": count,
        "eos_token_id": None,
        "pad_token_id": 0,
    }
    for _ in range(3):
        ours, seconds = timed(lambda: complete(model, tokenizer, prompts, Sampling(count, temperature=0)))
        theirs, their_seconds = timed(lambda: reference.generate(inputs, do_sample=False, **options))
        times.append((seconds, their_seconds))
    same = sum(text == tokenizer.decode(row[12:].tolist()) for (text, _), row in zip(ours, theirs, strict=True))
    speeds = (f"{batch * count / statistics.median(side):.1f}" for side in zip(*times, strict=True))
    return [
        f"batch {batch}, tokens/s",
        *speeds,
        f"{statistics.median(b / a for a, b in times):.2f}",
        f"{same} of {batch} equal",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--limit", type=int, default=64)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    args = parser.parse_args()
    device = parallel.choose_device("auto")  # one process, so both sides have the tuned allocator
    model, tokenizer = model_files.load_model(args.model, device)
    reference = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    rows = [multiple_choice(path, args.limit, model, tokenizer, reference, args.model) for path in args.tasks]
    rows += [generation(batch, model, tokenizer, reference) for batch in (1, 16)]
    print(table(["", "onebee", "peer", "ratio", "largest difference"], rows))


if __name__ == "__main__":
    main()
