"""eval.py's speed and agreement beside lm-evaluation-harness and transformers, in float32.

python bench/eval.py [TASK ...] [--limit N] [--model MODEL] [--chats FILE [--rows N ...]]

Each task needs lm-eval installed. A folder with dev/ (CMMLU) is scored by letter, five-shot.
"""

import argparse
import time
from functools import partial
from itertools import takewhile
from pathlib import Path

import common  # noqa: F401
import numpy as np
import torch
import transformers

from config.settings import Sampling
from support import benchmarks, chat, conversations, model_files, parallel
from support.generation import complete
from support.markup import table

NEW_TOKENS = 256  # eval.py's default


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


def generation(rows, path, model, tokenizer, reference):
    """Real questions, each answered until the model stops, so prompts and answers are of unequal length."""
    examples = conversations.read_examples([path], "utf-8", conversations.Notes())
    prompts = [chat.prompt_ids(tokenizer, example.messages[:1]) for example in examples]
    prompts = [ids for ids in prompts if len(ids) < 200][:rows]
    ours, seconds = timed(lambda: complete(model, tokenizer, prompts, Sampling(NEW_TOKENS, temperature=0)))
    tensors = [torch.tensor(ids, device=model.device) for ids in prompts]
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
    inputs = {"input_ids": pad(tensors), "attention_mask": pad([torch.ones_like(ids) for ids in tensors])}
    theirs, their_seconds = timed(lambda: reference.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS))
    answers = [
        list(takewhile(lambda token: token not in tokenizer.stop_ids, row))
        for row in theirs[:, inputs["input_ids"].size(1) :].tolist()
    ]
    same = sum(text == tokenizer.decode(ids) for (text, _), ids in zip(ours, answers, strict=True))
    speeds = (f"{sum(map(len, answers)) / spent:.1f}" for spent in (seconds, their_seconds))
    return [f"{rows} rows, tokens/s", *speeds, f"{their_seconds / seconds:.2f}", f"{same} of {rows} equal"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--limit", type=int, default=64)
    parser.add_argument("--chats")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 32])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    args = parser.parse_args()
    device = parallel.choose_device("auto")  # one process, so both sides have the tuned allocator
    model, tokenizer = model_files.load_model(args.model, device)
    reference = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    rows = [multiple_choice(path, args.limit, model, tokenizer, reference, args.model) for path in args.tasks]
    rows += [generation(count, args.chats, model, tokenizer, reference) for count in args.rows if args.chats]
    print(table(["", "onebee", "peer", "ratio", "largest difference"], rows))


if __name__ == "__main__":
    main()
