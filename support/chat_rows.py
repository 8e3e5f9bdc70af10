"""Which chats are trained on: personal data, duplicates, and the validation split."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import dedup
import privacy
from chat import map_strings
from conversations import Example, Notes, some
from errors import UserError

MOST_VALIDATION_ROWS = 1000
PERSONAL = "it holds personal data (see --mask_personal)"


def with_stand_ins(example: Example, allowed: Sequence[str], counts: Counter[str]) -> Example:
    seen: dict[str, int] = {}

    def masked(value: Any, counts: Counter[str] | None = None) -> Any:
        return map_strings(value, partial(privacy.mask, allowed=allowed, counts=counts, seen=seen))

    messages, tools = masked(example.messages, counts), masked(example.tools, counts)
    return replace(example, messages=messages, rejected=masked(example.rejected), tools=tools)


def has_personal_data(example: Example, allowed: Sequence[str]) -> bool:
    """Calls are read as JSON, where a key such as "phone" or "order" says what a number is."""
    texts = [*example.texts, json.dumps(example.tools, ensure_ascii=False)]
    return any(privacy.find(text, allowed=allowed) for text in texts)


def screen(examples: list[Example], mask: bool | None, allowed: Sequence[str], notes: Notes) -> list[Example]:
    """A stand-in can make an answer false, so unless `mask` says otherwise, a row with personal data is left out."""
    if mask is False:
        return examples
    kept, counts = [], Counter[str]()
    flagged: dict[str, list[str]] = {}  # origins by file
    for example in examples:
        if not has_personal_data(example, allowed):
            kept.append(example)
        elif mask and not has_personal_data(edited := with_stand_ins(example, allowed, counts), allowed):
            kept.append(edited)
        else:
            notes.leave_out(example.origin, PERSONAL)
            flagged.setdefault(file_of(example), []).append(example.origin)
    if counts:
        notes.said.append(f"replaced by stand-ins: {', '.join(f'{count} {kind}' for kind, count in counts.items())}")
    sizes = Counter(map(file_of, examples))
    for file, origins in flagged.items():
        if 2 * len(origins) > sizes[file]:
            raise UserError(
                f"{len(origins):,} of the {sizes[file]:,} rows of {file} hold personal data, and would be left out: "
                f"{some(origins)}. Keep values that are public with --allow_personal, replace them by stand-ins with "
                "--mask_personal true, or use the rows as they are with --mask_personal false."
            )
    return kept


def file_of(example: Example) -> str:
    return example.origin.rpartition(":")[0]


def identity(example: Example) -> str:
    return json.dumps([example.messages, example.rejected, example.tools])


def distinct(examples: list[Example]) -> list[Example]:
    firsts: dict[str, Example] = {}
    for example in examples:
        firsts.setdefault(identity(example), example)
    return list(firsts.values())


def near_copies(examples: list[Example]) -> np.ndarray:
    """For each example, the earlier one that it nearly repeats, or itself. Text that many rows share is ignored."""
    texts = []
    for example in examples:
        spoken = [message for message in example.messages if message["role"] != "system"]
        texts.append("\n".join(replace(example, messages=spoken).texts))
    table = dedup.signatures(texts, dedup.common_shingles(texts, max(10, len(texts) // 50)))
    return dedup.near_duplicates(table, np.arange(len(texts)), 0.8)[0]


def first_prompt(example: Example) -> str:
    text = next(message["content"] for message in example.messages if message["role"] == "user")
    return " ".join(text.lower().split())


def apart_from(examples: list[Example], val: list[Example], notes: Notes) -> list[Example]:
    """Without the rows that the user's own validation file has too."""
    held, kept = set(map(identity, val)), []
    for example in examples:
        if identity(example) in held:
            notes.leave_out(example.origin, "it is in --val_data too")
        else:
            kept.append(example)
    prompts = set(map(first_prompt, kept))
    if shared := [example.origin for example in val if first_prompt(example) in prompts]:
        notes.said.append(f"{len(shared):,} validation rows open with a prompt that is trained on: {some(shared)}")
    return kept


def split(examples: list[Example], copies: np.ndarray, share: float) -> tuple[list[Example], list[Example]]:
    """Training and validation. Rows that open with the same prompt stay together, and near copies in training."""
    prompts = list(map(first_prompt, examples))
    tied = set()
    for row, original in enumerate(copies):
        if prompts[row] != prompts[original]:
            tied |= {prompts[row], prompts[original]}
    least = 1 if share and len(examples) >= 10 else 0
    wanted = min(MOST_VALIDATION_ROWS, max(share * len(examples), least))
    sizes, held, count = Counter(prompts), set(), 0
    for prompt in sorted(sizes.keys() - tied, key=dedup.text_hash):
        if count + 0.5 < wanted and count + sizes[prompt] <= min(2 * wanted, len(examples) / 2):
            held.add(prompt)
            count += sizes[prompt]
    train = [example for example, prompt in zip(examples, prompts, strict=True) if prompt not in held]
    val = [example for example, prompt in zip(examples, prompts, strict=True) if prompt in held]
    return train, val
