"""Chat and preference files in their usual shapes, as examples: cleaned, deduplicated and split."""

import contextlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import dedup
import privacy
import sources
from chat import Message
from documents import Record, read_converted
from errors import UserError
from files import digest, sha256

ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
ROLES |= dict.fromkeys(("assistant", "gpt", "bot", "model", "function_call"), "assistant")
ROLES |= dict.fromkeys(("tool", "observation", "function"), "tool")
TURNS = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "question", "prompt", "query", "input", "问题")
ANSWERS = ("output", "answer", "completion", "response", "答案", "回答")
MOST_VALIDATION_ROWS = 1000


@dataclass
class Example:
    origin: str
    messages: list[Message]
    rejected: list[Message] = field(default_factory=list)  # of a preference pair: the whole worse conversation


def is_part(value: Any) -> bool:
    return isinstance(value, dict) and "type" in value and "role" not in value


def text_of(content: Any) -> str:
    if isinstance(content, list) and all(map(is_part, content)):
        return "".join(map(text_of, content))
    if isinstance(content, list):
        raise ValueError("a list stands where text should; write it as one string, or as chosen and rejected")
    if is_part(content):
        if content.get("type") != "text":
            raise ValueError(f"a part of type {content.get('type')!r} is not text")
        return text_of(content.get("text", content.get("value")))
    text = "" if content is None else content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    return text.encode(errors="ignore").decode().replace("\r\n", "\n")


def listed(value: Any, name: str) -> list[Any]:
    """A CSV cell, or some exporters' JSON, holds a list as text."""
    with contextlib.suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) and value.strip() else value
    if value and not isinstance(value, list):
        raise ValueError(f"{name} is not a list")
    return value or []


def message_of(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise ValueError("a turn must be an object with role and content, or from and value")
    turn = {key.lower(): value for key, value in turn.items()}
    speaker = str(turn.get("role") or turn.get("from")).strip().lower()
    if speaker not in ROLES:
        raise ValueError(f"unknown role {speaker!r}")
    text = text_of(turn.get("content", turn.get("value")))
    made = (
        call.get("function", call) if isinstance(call, dict) else call
        for call in listed(turn.get("tool_calls"), "tool_calls")
    )
    calls = [json.dumps(call, ensure_ascii=False) for call in made]
    text, calls = ("", [text]) if speaker == "function_call" else (text, calls)
    text = "\n".join(filter(None, [text, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]))
    untrained = ROLES[speaker] == "assistant" and turn.get("weight", turn.get("loss_weight")) == 0
    return {"role": ROLES[speaker], "content": text} | ({"weight": 0} if untrained else {})


def turns_of(value: Any, role: str) -> list[Message]:
    """A text, one turn or a list of turns."""
    items = value if isinstance(value, list) else [value]
    if items and all(isinstance(item, dict) and {"role", "from"} & set(map(str.lower, item)) for item in items):
        return list(map(message_of, items))
    return [{"role": role, "content": text_of(value)}]


def first_of(record: Record, keys: Sequence[str]) -> str | None:
    return next((key for key in keys if record.get(key) not in (None, "")), None)


def opening_of(record: Record) -> list[Message]:
    """The conversation, short of an answer that has a field of its own."""
    messages = []
    if key := first_of(record, TURNS):
        messages = list(map(message_of, listed(record[key], key)))
    elif key := first_of(record, PROMPTS):
        for pair in listed(record.get("history"), "history"):
            if not isinstance(pair, dict | list) or (isinstance(pair, list) and len(pair) != 2):
                raise ValueError("history must be a list of [question, answer] pairs")
            messages += (
                turns_of(pair[0], "user") + turns_of(pair[1], "assistant")
                if isinstance(pair, list)
                else [message_of(pair)]
            )
        messages += turns_of(record[key], "user")
        for extra in ("context", "input", "question", "query"):
            if extra != key and (more := text_of(record.get(extra))).strip():
                messages[-1]["content"] += f"\n{more}"
    system = (
        [messages.pop(0)["content"]]
        if messages and messages[0]["role"] == "system"
        else [text_of(record.get("system") or record.get("system_prompt"))]
    )
    if (tools := record.get("tools")) and tools != "[]":
        described = tools if isinstance(tools, str) else json.dumps(tools, ensure_ascii=False)
        system.append(f"<tools>\n{described}\n</tools>")
    text = "\n\n".join(part for part in system if part.strip())
    return [{"role": "system", "content": text}] * bool(text) + messages


def complete(messages: list[Message]) -> list[Message]:
    answers = [
        turn for turn, message in enumerate(messages) if message["role"] == "assistant" and "weight" not in message
    ]
    if not answers:
        raise ValueError("it has no answer to train on")
    messages = messages[: answers[-1] + 1]
    if not any(message["role"] == "user" for message in messages[: answers[0]]):
        raise ValueError("an answer comes before any question")
    if empty := [
        message["role"] for message in messages if not message["content"].strip() and message["role"] != "tool"
    ]:
        raise ValueError(f"a turn of the {empty[0]} is empty")
    return messages


def example_of(record: Record) -> Example:
    opening, key = opening_of(record), first_of(record, ANSWERS)
    # Alpaca with history lists ranked answers under output. Any other list might be one answer.
    ranked = record["output"] if "history" in record and isinstance(record.get("output"), list) else []
    ranked = ranked if all(isinstance(answer, str) for answer in ranked) else []
    if first_of(record, ("chosen", "rejected")) or len(ranked) > 1:
        sides = (ranked[0], ranked[-1]) if len(ranked) > 1 else (record.get("chosen"), record.get("rejected"))
        better, worse = (turns_of(side, "assistant") for side in sides)
        if better[0]["role"] != "assistant":  # each side repeats the whole conversation
            opening = [] if better[0]["role"] == "system" else [m for m in opening[:1] if m["role"] == "system"]
        better, worse = complete(opening + better), complete(opening + worse)
        if better[:-1] != worse[:-1] or better == worse:
            raise ValueError("chosen and rejected must differ, and only in their last answer")
        context = [message | {"weight": 0} if message["role"] == "assistant" else message for message in better[:-1]]
        return Example("", [*context, better[-1]], [*context, worse[-1]])
    if not opening:
        raise ValueError(f"it has none of {', '.join(TURNS[:2] + PROMPTS[:3])}, only {', '.join(record)[:100]}")
    answered = opening[-1]["role"] == "assistant" or not key
    return Example("", complete(opening + ([] if answered else turns_of(record[str(key)], "assistant"))))


def read_examples(paths: Sequence[str], encoding: str, notes: list[str]) -> list[Example]:
    examples = []
    for file in sources.download(sources.find(paths, tables=True)):
        bad: list[tuple[int, str]] = []
        rows = read_converted(file.path, [*TURNS, *PROMPTS, "chosen"], example_of, encoding, bad)
        examples += [replace(example, origin=f"{file.name}:{line}") for line, example in rows]
        notes += [f"{file.name}, row {line}: skipped, as {reason}" for line, reason in bad[:10]]
        notes += [f"{file.name}: {len(bad)} rows skipped in all"] * (len(bad) > 10)
    if not examples:
        raise UserError(f"{', '.join(paths)} holds no rows. Give JSONL, JSON, CSV or Parquet files of chats.")
    if len(kinds := {bool(example.rejected): example.origin for example in examples}) > 1:
        raise UserError(
            f"{kinds[True]} is a preference pair and {kinds[False]} a plain chat. Train on one kind at a time."
        )
    return examples


def fingerprint(paths: Sequence[str]) -> str:
    """Of the files' bytes, wherever they lie."""
    files = sources.download(sources.find(paths, unread=[], tables=True))
    return digest([sha256(file.path) for file in files])[:16]


def masked(example: Example, allowed: Sequence[str], counts: Counter[str]) -> Example:
    seen: dict[str, int] = {}
    messages, rejected = (
        [message | {"content": privacy.mask(message["content"], False, allowed, tally, seen)} for message in side]
        for side, tally in ((example.messages, counts), (example.rejected, None))
    )
    return Example(example.origin, messages, rejected)


def distinct(examples: list[Example]) -> list[Example]:
    firsts: dict[str, Example] = {}
    for example in examples:
        firsts.setdefault(json.dumps([example.messages, example.rejected]), example)
    return list(firsts.values())


def near_copies(examples: list[Example]) -> np.ndarray:
    """For each example, the earlier one that it nearly repeats, or itself. Text that many rows share is ignored."""
    texts = [
        "\n".join(
            message["content"] for message in [*example.messages, *example.rejected[-1:]] if message["role"] != "system"
        )
        for example in examples
    ]
    table = dedup.signatures(texts, dedup.common_shingles(texts, max(10, len(texts) // 50)))
    return dedup.near_duplicates(table, np.arange(len(texts)), 0.8)[0]


def first_prompt(example: Example) -> str:
    return " ".join(next(m["content"] for m in example.messages if m["role"] == "user").lower().split())


def split(examples: list[Example], copies: np.ndarray, share: float) -> tuple[list[Example], list[Example]]:
    """Training and validation. Rows that open with the same prompt stay together, and near copies in training."""
    prompts = list(map(first_prompt, examples))
    tied = {prompts[end] for row, other in enumerate(copies) if prompts[row] != prompts[other] for end in (row, other)}
    sizes, held, count = Counter(prompts), set(), 0
    least = 1 if share and len(examples) >= 10 else 0
    wanted = min(MOST_VALIDATION_ROWS, max(share * len(examples), least))
    for prompt in sorted(sizes.keys() - tied, key=dedup.text_hash):
        if count + 0.5 < wanted and count + sizes[prompt] <= min(2 * wanted, len(examples) / 2):
            held.add(prompt)
            count += sizes[prompt]
    sides = [
        [example for example, prompt in zip(examples, prompts, strict=True) if (prompt in held) == side]
        for side in (False, True)
    ]
    return sides[0], sides[1]
