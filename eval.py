"""Evaluates one model, or several side by side.

python eval.py ppl MODEL ... [--data PATH ...]       perplexity and bits per byte
python eval.py choice MODEL ... --data TASK ...      multiple choice by likelihood
python eval.py rules MODEL ... [--data CASES ...]    generated answers against rules
python eval.py sample MODEL ... [--prompts TEXT ...] fixed prompts, and how much training text is recited
python eval.py chat MODEL ...                        a conversation in the terminal
python eval.py curves RUN ... [--picture FILE]       training curves

MODEL is a model, run, checkpoint or adapter folder, or a Hub name. --json FILE keeps the results.
"""

import config
from config.settings import Evaluate

if __name__ == "__main__":
    config.precheck(Evaluate, __doc__)

import contextlib
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import chat
import choice
import contamination
import curves
import folders
import model as models
import parallel
import rules
import runs
import scoring
import shards
import sources
from corpus import documents_in, even_sample
from documents import read_lines
from errors import UserError, plain_errors
from files import write_json
from markup import printable, table, with_error
from support.generation import complete, generate
from support.ownership import MARK, check_file
from tokenizer import Tokenizer

Result = dict[str, Any]
RECITAL_TOKENS, RECITALS = 32, 200


def load(name: str, settings: Evaluate) -> tuple[models.Decoder, Tokenizer]:
    device = parallel.choose_device(settings.device)
    dtype = parallel.choose_dtype(settings.dtype or "auto", device)
    if not settings.dtype and (device.type != "cuda" or dtype != torch.bfloat16):  # some models overflow in float16
        dtype = torch.float32
    return models.load(name, device, dtype, settings.adapter_base)


def each_model(settings: Evaluate, evaluate: Callable[[models.Decoder, Tokenizer], Result]) -> dict[str, Result]:
    for name in settings.models[1:]:  # a mistyped last name should not cost the first one's results
        sources.model_folder(name)
    return {name: evaluate(*load(name, settings)) for name in settings.models}


def own_data(settings: Evaluate) -> list[str]:
    """The prepared folder that the models were pretrained on, if they agree on one."""
    records = [folders.find(name, settings.adapter_base).record for name in settings.models]
    paths = {str(record.get("settings", {}).get("data")) for record in records}
    if len(paths) > 1 or not shards.is_prepared(path := paths.pop()):
        return []
    for name, record in zip(settings.models, records, strict=True):
        if not shards.is_data_of(record, path):
            raise UserError(f"{path} no longer holds the data that {name} was trained on. Name a text with --data.")
    return [path]


def ppl(settings: Evaluate) -> dict[str, Result]:
    if not (paths := settings.data or own_data(settings)):
        raise UserError("ppl needs --data: text files, or a prepared folder.")
    documents, taken = [], Counter[str]()
    for document in documents_in(paths, settings, "val"):
        if document.text and (not settings.limit or taken[document.source] < settings.limit):
            taken[document.source] += 1
            documents.append(document)
    if not documents:
        raise UserError(f"{', '.join(paths)} holds no text, or no validation text, to score. Check --data.")
    labels = {
        "by_language": np.array([d.lang for d in documents]),
        "by_source": np.array([d.source for d in documents]),
    }

    def evaluate(model: models.Decoder, tokenizer: Tokenizer) -> Result:
        length = settings.seq_len or min(model.shape.max_len, 2048)
        if length > model.shape.max_len:
            raise UserError(f"--seq_len {length} is past the model's context of {model.shape.max_len}. Lower it.")
        rows = scoring.document_losses(model, tokenizer, [document.text for document in documents], length)
        parts = {
            key: {str(name): scoring.summary(rows[names == name]) for name in np.unique(names)}
            for key, names in labels.items()
        }
        return scoring.summary(rows) | {"seq_len": length} | parts

    results = each_model(settings, evaluate)
    columns = results.values()
    rows = [
        ["loss", *(with_error(result, "loss") for result in columns)],
        ["perplexity", *(f"{result['ppl']:.2f}" for result in columns)],
        ["tokens", *(result["tokens"] for result in columns)],
        ["bits per byte", *(with_error(result, "bpb") for result in columns)],
    ]
    for key, names in labels.items():
        rows += [
            [f"  {key[3:]} {name}", *(with_error(r[key][name], "bpb") for r in columns)] for name in np.unique(names)
        ]
    print(table(["", *results], rows))
    return results


def multiple_choice(settings: Evaluate) -> dict[str, Result]:
    cases, contaminated = choice.read_cases(settings), None
    if settings.train_data:
        items = [[case.item.question, *case.item.choices] for case in cases]
        training = (document.text for document in documents_in(settings.train_data, settings, "train"))
        contaminated = contamination.found_in(
            contamination.index_of(items, [case.item.origin for case in cases]), training
        )
        print(f"{len(contaminated)} of {len(cases)} items are in the training data")
    results = each_model(settings, lambda model, tokenizer: choice.evaluate(model, tokenizer, cases, contaminated))
    columns = [
        {**result["by_task"], "all": result, "all, uncontaminated": result["clean"]} for result in results.values()
    ]
    rows = [
        [task, part["n"], f"{part['chance']:.3f}", key, *(with_error(column[task], key) for column in columns)]
        for task, part in columns[0].items()
        for key in ("acc", "acc_norm")
        if part and (task != "all" or len(part["by_task"]) > 1)
    ]
    print(table(["task", "n", "chance", "", *results], rows))
    for name, result in results.items():
        if result["cut_to_context"]:
            print(f"{name}: {result['cut_to_context']} items did not fit its context, and lost their beginning")
    return results


def rule_checks(settings: Evaluate) -> dict[str, Result]:
    cases = rules.read_cases(settings)

    def evaluate(model: models.Decoder, tokenizer: Tokenizer) -> Result:
        prompts = [chat.prompt_ids(tokenizer, case.messages) for case in cases]
        fitting = [row for row, ids in enumerate(prompts) if len(ids) < model.shape.max_len]
        answers = dict(
            zip(fitting, complete(model, tokenizer, [prompts[row] for row in fitting], settings), strict=True)
        )
        rows = []
        for row, case in enumerate(cases):
            text, stopped = answers.get(row, ("", False))
            failed = rules.failures(case, text.strip(), stopped) if row in answers else ["prompt_too_long"]
            about = {"case": case.origin, "category": case.category, "prompt": case.messages[-1]["content"]}
            rows.append(about | {"text": text, "failed": failed})
        return {"answers": rows}

    results = each_model(settings, evaluate)
    remote = settings.judge.startswith(("http://", "https://"))
    judge = load(settings.judge, settings) if settings.judge and not remote else None
    for result in results.values():
        answers = result.pop("answers")
        standing = [
            (row, rules.judge_prompt(case, row["text"]))
            for case, row in zip(cases, answers, strict=True)
            if not row["failed"]
        ]
        if settings.judge and standing:
            prompts = [prompt for _, prompt in standing]
            verdicts = (
                rules.local_verdicts(*judge, prompts)
                if judge
                else [rules.remote_verdict(settings.judge, settings.judge_name, p) for p in prompts]
            )
            for (row, _), passed in zip(standing, verdicts, strict=True):
                row["failed"] += ["judge"] * (not passed)
        categories = dict.fromkeys(case.category for case in cases)
        result |= rules.summary(answers) | {
            "by_category": {
                name: rules.summary([row for row in answers if row["category"] == name]) for name in categories
            },
            "failures": dict(Counter(name for row in answers for name in row["failed"])),
            "answers": answers,
        }
    columns = [{**result["by_category"], "all": result} for result in results.values()]
    rows = [
        [name, part["n"], *(with_error(c[name], "pass_rate") for c in columns)] for name, part in columns[0].items()
    ]
    for name in sorted({name for result in results.values() for name in result["failures"]}):
        rows.append([f"  failed: {name}", "", *(result["failures"].get(name, 0) for result in results.values())])
    print(table(["pass rate", "n", *results], rows))
    if settings.review and settings.review_size:
        print(f"wrote {rules.write_review(results, settings)} for a person to read")
    return results


def recited(model: models.Decoder, tokenizer: Tokenizer, texts: list[str]) -> Result:
    """The share of texts whose next 32 tokens the model writes word for word, given the 32 before."""
    rng, length = random.Random(0), min(RECITAL_TOKENS, model.shape.max_len // 2)
    long = [ids for ids in tokenizer.encode_batch(texts) if len(ids) >= 2 * length]
    requests = [(ids[rng.randint(0, len(ids) - 2 * length) :][: 2 * length], length) for ids in long]
    exact = scoring.score(model, requests)[1]
    share, error = scoring.proportion(exact.tolist()) if requests else (0.0, None)
    examples = [tokenizer.decode(ids) for (ids, _), found in zip(requests, exact, strict=True) if found][:10]
    return {"recited": share, "recited_stderr": error, "n": len(requests), "examples": examples}


def sample(settings: Evaluate) -> dict[str, Result]:
    files = settings.data or ([] if settings.prompts else [str(sources.SAMPLES / "prompts.txt")])
    lines = [line for file in files for line in read_lines(file, settings.encoding) if not line.startswith("# ")]
    if not (prompts := settings.prompts + [line.replace("\\n", "\n") for line in lines]):
        raise UserError(f"{', '.join(files)} holds no prompts. Write one a line.")
    prepared = [path for path in settings.train_data if shards.is_prepared(path)]
    passages = {
        split: even_sample((d.text[:20_000] for d in documents_in(paths, settings, split)), RECITALS, random.Random(0))
        for split, paths in (("train", settings.train_data), ("val", prepared))
        if paths
    }

    def evaluate(model: models.Decoder, tokenizer: Tokenizer) -> Result:
        asked = [
            chat.prompt_ids(tokenizer, [{"role": "user", "content": text}])
            if settings.as_chat
            else tokenizer.encode_document(text)
            for text in prompts
        ]
        rows = zip(prompts, complete(model, tokenizer, asked, settings), strict=True)
        return {
            "samples": [{"prompt": prompt, "text": text, "stopped": stop} for prompt, (text, stop) in rows],
            "memorisation": {split: recited(model, tokenizer, texts) for split, texts in passages.items()},
        }

    results = each_model(settings, evaluate)
    for number, prompt in enumerate(prompts):
        print(f"\n=== {printable(prompt)}")
        for name, result in results.items():
            print(f"--- {name}\n" * (len(results) > 1) + printable(result["samples"][number]["text"]))
    if passages:
        rows = [
            [split, *(with_error(r["memorisation"][split], "recited") for r in results.values())] for split in passages
        ]
        print("\n" + table(["passages recited", *results], rows))
    return results


def reply(model: models.Decoder, tokenizer: Tokenizer, history: list[chat.Message], settings: Evaluate) -> str:
    """The oldest turns give way when the context is full."""
    room, first = max(model.shape.max_len // 2, model.shape.max_len - settings.max_new_tokens), bool(settings.system)
    shown = list(history)
    while len(ids := chat.prompt_ids(tokenizer, shown)) > room and len(shown) > first + 1:
        del shown[first : first + 2]
    tokens = (token for _, token in generate(model, tokenizer, [ids], settings))
    return chat.stream_text(tokenizer, tokens, lambda text: print(printable(text), end="", flush=True))


def converse(settings: Evaluate) -> dict[str, Result]:
    loaded = {name: load(name, settings) for name in settings.models}
    opening = [{"role": "system", "content": settings.system}] * bool(settings.system)
    histories = {name: list(opening) for name in loaded}
    print("/clear starts again; /exit or Ctrl-D leaves")
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while (text := input("\n> ").strip().encode(errors="ignore").decode()) != "/exit":
            if text == "/clear":
                histories = {name: list(opening) for name in loaded}
                continue
            for name, history in histories.items() if text else ():
                print(f"--- {name}\n" * (len(loaded) > 1), end="")
                asked = {"role": "user", "content": text}
                try:
                    history += [
                        asked,
                        {"role": "assistant", "content": reply(*loaded[name], [*history, asked], settings)},
                    ]
                    print()
                except UserError as error:
                    print(f"error: {error}")
    return {name: {"messages": history} for name, history in histories.items()}


def draw_curves(settings: Evaluate) -> dict[str, Result]:
    folders_by_name = {name: Path(name) for name in settings.models}
    for run in folders_by_name.values():
        print(curves.as_text(run))
    target = Path(settings.picture or Path(settings.models[0] if len(settings.models) == 1 else "", "curves.png"))
    if not runs.is_run(target.parent) or target.name != "curves.png":
        check_file(target)
    curves.draw(folders_by_name, target)
    print(f"wrote {target}")
    return {name: {"metrics": curves.read_log(run / "metrics.jsonl")} for name, run in folders_by_name.items()}


MODES = {
    "ppl": ppl,
    "choice": multiple_choice,
    "rules": rule_checks,
    "sample": sample,
    "chat": converse,
    "curves": draw_curves,
}


def main() -> None:
    settings = config.parse(Evaluate, __doc__)
    if settings.temperature < 0:
        settings = replace(settings, temperature=0.0 if settings.mode == "rules" else 0.8)
    if settings.json:
        check_file(Path(settings.json), [*settings.data, *settings.train_data])
    results = MODES[settings.mode](settings)
    if settings.json:
        content = next(iter(results.values())) if len(results) == 1 else {"models": results}
        write_json(Path(settings.json), {"note": MARK} | content)


if __name__ == "__main__":
    with plain_errors():
        main()
