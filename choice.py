"""Multiple choice by likelihood: the published task shapes, their prompts, and the scores."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import scoring
import sources
from config.settings import Evaluate
from documents import Input, Record, read_converted, read_lines
from errors import UserError
from model import Decoder
from tokenizer import Tokenizer

LETTERS = "ABCDEFGHIJ"
SPLITS = ("", "val", "valid", "validation", "test", "dev", "train")  # test sets are often published without answers


@dataclass
class Item:
    question: str
    choices: list[str]  # a single one is a cloze item: right if greedy decoding writes it
    gold: int
    asks: bool = True  # a question, as opposed to a text to continue
    origin: str = ""


@dataclass
class Case:
    task: str
    item: Item
    context: str
    endings: list[str]


def gold_of(answer: Any, labels: Sequence[str], choices: list[str]) -> int:
    """A label, a number counted from 0, or the answer's text."""
    text = str(answer).strip().removesuffix(".0" if isinstance(answer, float) else "")
    if text.upper() in labels[: len(choices)]:
        return labels.index(text.upper())
    if text.isdigit() and int(text) < len(choices):
        if isinstance(answer, str) and text in choices and choices.index(text) != int(text):
            raise ValueError(f"the answer {answer!r} may be a choice's text or its number; give a letter")
        return int(text)
    if text in choices:
        return choices.index(text)
    raise ValueError("it has no answer" if answer in (None, "") else f"the answer {answer!r} names none of the choices")


def wikihow_cleaned(text: str) -> str:
    """As lm-evaluation-harness does for HellaSwag, so that scores compare."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def item_of(record: Record) -> Item:
    answer = next((record[key] for key in ("answer", "answerkey", "gold", "label") if key in record), None)
    question, labels, asks = record.get("question") or record.get("query") or record.get("goal"), list(LETTERS), True
    choices: Any = record.get("choices") or record.get("options")
    if "continuation" in record or (list(record) == ["text"] and isinstance(record["text"], str)):  # LAMBADA
        question, _, word = (
            record["text"].rpartition(" ") if "text" in record else (record.get("context"), "", record["continuation"])
        )
        choices, answer, asks = [word], 0, False
    elif "endings" in record and "ctx_a" in record:  # HellaSwag
        start = f"{record.get('activity_label')}: {record['ctx_a']} {str(record.get('ctx_b', '')).capitalize()}"
        question, choices, asks = (
            wikihow_cleaned(start),
            [wikihow_cleaned(str(end)) for end in record["endings"]],
            False,
        )
    elif "sol1" in record:  # PIQA
        choices = [record["sol1"], record.get("sol2")]
    elif isinstance(question, dict):  # ARC, as AI2 publishes it
        pairs = question.get("choices") or []
        question, choices, labels = (
            question.get("stem"),
            [pair.get("text") for pair in pairs],
            [pair.get("label") for pair in pairs],
        )
    elif isinstance(choices, dict):  # ARC on the Hub
        choices, labels = choices.get("text"), choices.get("label") or labels
    elif not choices:  # C-Eval and CMMLU
        labels = [letter for letter in LETTERS if record.get(letter.lower()) not in (None, "")]
        choices = [record[letter.lower()] for letter in labels]
    if (
        not isinstance(question, str)
        or not question.strip()
        or not isinstance(choices, list)
        or len(choices) < 1 + asks
    ):
        raise ValueError(f"it needs a question and choices, and has {', '.join(filter(None, record))[:100]}")
    if len(choices) > len(LETTERS) or any(choice is None or not str(choice).strip() for choice in choices):
        raise ValueError(f"a choice is empty, or there are more than {len(LETTERS)}")
    if "query" in record and "question" not in record:  # already a prompt
        asks = question.startswith("Question:")
        question = question.removeprefix("Question:").removesuffix("Answer:") if asks else question
    texts = list(map(str, choices))
    return Item(question.strip() if asks else question, texts, gold_of(answer, labels, texts), asks)


def read_items(file: Input, encoding: str) -> list[Item]:
    beside = Path(file.name).with_name(f"{Path(file.name).name.split('.')[0]}-labels.lst")  # PIQA's answers
    labels = iter(read_lines(str(beside)) if beside.exists() else [])

    def convert(record: Record) -> Item:
        return item_of(record | {"label": next(labels, None)} if beside.exists() else record)

    items = []
    for line, item in read_converted(file.path, ("question", "query", "goal", "context"), convert, encoding):
        item.origin = f"{file.name}:{line}"
        items.append(item)
    if not items:
        raise UserError(f"{file.name} holds no items. Check --data.")
    if next(labels, None) is not None:
        raise UserError(f"{beside} has more lines than {file.name} has items. Fetch both again.")
    return items


def task_and_split(file: Path) -> tuple[str, str]:
    """From exam/SPLIT/subject.csv, subject_SPLIT.csv or subject/SPLIT-00000-of-00001.parquet."""
    stem, folder = sources.SHARD_NUMBER.sub("", file.name.split(".")[0]), file.absolute().parent
    name, _, end = stem.rpartition("_")
    if folder.name in SPLITS:
        return f"{folder.parent.name}/{name if end == folder.name else stem}", folder.name
    return (name or folder.name, end) if end in SPLITS else (stem, "")


def task_files(path: str) -> Iterator[tuple[str, Input, Input | None]]:
    """Each task's name, a file to score, and its few-shot file. Of several splits, the first in SPLITS is scored."""
    tasks: dict[str, dict[str, list[Input]]] = {}
    unread: sources.Unread = []
    for file in sources.download(sources.find([path], unread=unread, tables=True)):
        task, split = task_and_split(Path(file.name))
        tasks.setdefault(task, {}).setdefault(split, []).append(file)
    sources.say_unread([(name, reason) for name, reason in unread if not name.endswith("-labels.lst")])
    for task, splits in tasks.items():
        scored = next(split for split in SPLITS if split in splits)
        shots = next((splits[split][0] for split in ("dev", "train") if split in splits and split != scored), None)
        yield from ((task, file, shots) for file in splits[scored])


def prompt_of(item: Item, letters: bool) -> tuple[str, list[str]]:
    """lm-evaluation-harness's prompts for ARC, PIQA and CMMLU."""
    if not item.asks:
        return item.question, item.choices
    chinese = re.search("[\u4e00-\u9fff]", item.question)
    ask, answer = ("问题：", "答案：") if chinese else ("Question: ", "Answer:")
    if not letters:
        return f"{ask}{item.question}\n{answer}", item.choices
    listed = "".join(f"\n{letter}. {choice}" for letter, choice in zip(LETTERS, item.choices, strict=False))
    return f"{item.question}{listed}\n{answer}", list(LETTERS[: len(item.choices)])


def read_cases(settings: Evaluate) -> list[Case]:
    cases, letters = [], settings.score == "letter"
    for task, file, shots_file in (task for path in settings.data for task in task_files(path)):
        items = read_items(file, settings.encoding)
        examples = read_items(shots_file, settings.encoding) if shots_file and settings.shots else items
        if examples is items:  # the first few serve as examples, and are not scored
            examples, items = items[: settings.shots], items[settings.shots :]
        if len(examples) < settings.shots or not items:
            raise UserError(f"{(shots_file or file).name} has too few items for --shots {settings.shots}. Lower it.")
        shots = ""
        for example in examples[: settings.shots]:
            context, endings = prompt_of(example, letters)
            shots += f"{context.rstrip()} {endings[example.gold].strip()}\n\n"
        for item in islice(items, settings.limit or None):
            context, endings = prompt_of(item, letters)
            cases.append(Case(task, item, shots + context, endings))
    if not cases:
        raise UserError(f"{', '.join(settings.data) or '--data'} names no task file. Give JSONL, JSON, CSV or Parquet.")
    return cases


def requests_of(case: Case, tokenizer: Tokenizer, max_len: int) -> list[scoring.Request]:
    context = case.context.rstrip()
    endings = [f"{case.context[len(context) :]} {ending}" for ending in case.endings]
    start, *wholes = tokenizer.encode_batch([context, *(context + ending for ending in endings)])
    requests = []
    for whole, ending in zip(wholes, endings, strict=True):
        tail = whole[len(start) :] if whole[: len(start)] == start else tokenizer.encode(ending)
        requests.append(((tokenizer.prefix + start + tail)[-max_len - 1 :], min(len(tail), max_len)))
    return requests


def summary(rows: list[dict[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {"n": len(rows), "chance": float(np.mean([row["chance"] for row in rows]))}
    for key in ("acc", "acc_norm"):
        result[key], result[f"{key}_stderr"] = scoring.proportion([row[key] for row in rows])
    return result


def evaluate(model: Decoder, tokenizer: Tokenizer, cases: list[Case], contaminated: set[int] | None) -> dict[str, Any]:
    """acc picks the likeliest choice, and acc_norm the likeliest per character."""
    grouped = [requests_of(case, tokenizer, model.shape.max_len) for case in cases]
    totals, greedy = scoring.score(model, [request for requests in grouped for request in requests])
    rows, start = [], 0
    for number, case in enumerate(cases):
        scores, cloze = totals[start : start + len(case.endings)], len(case.endings) == 1
        picks = scores.argmax(), (scores / list(map(len, case.endings))).argmax()
        acc, acc_norm = (bool(greedy[start] if cloze else pick == case.item.gold) for pick in picks)
        row = {"item": case.item.origin, "task": case.task, "gold": case.item.gold, "loglikelihoods": scores.tolist()}
        row |= {"acc": acc, "acc_norm": acc_norm, "chance": 0 if cloze else 1 / len(scores)}
        rows.append(row | ({} if contaminated is None else {"contaminated": number in contaminated}))
        start += len(scores)
    tasks = {
        task: summary([row for row in rows if row["task"] == task]) for task in dict.fromkeys(c.task for c in cases)
    }
    cut = sum(any(len(ids) > model.shape.max_len for ids, _ in requests) for requests in grouped)
    clean = [row for row in rows if row.get("contaminated") is False]
    return summary(rows) | {
        "by_task": tasks,
        "cut_to_context": cut,
        "clean": summary(clean) if clean else None,
        "items": rows,
    }
