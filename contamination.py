"""Finds evaluation items in training text, by 13 words in a row."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

import sources
from documents import TABLES, read_lines, read_records, suffix_of
from errors import UserError
from ngrams import ngram_hashes

OVERLAP = 13
COLUMNS = ("question", "text", "query", "prompt", "context", "goal", "ctx", "instruction")


@dataclass
class Index:
    names: list[str]  # file:line of each item
    hashes: np.ndarray  # sorted
    items: np.ndarray  # the item that each hash is from
    possible: np.ndarray  # by a hash's low bits: nearly all n-grams miss, and this is faster than a search


def index_of(texts: Sequence[str], names: list[str]) -> Index:
    hashes, items = ngram_hashes(texts, OVERLAP)
    order = np.argsort(hashes, kind="stable")
    possible = np.zeros(1 << 22, bool)
    possible[hashes % len(possible)] = True
    return Index(names, hashes[order], items[order], possible)


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.encode(errors="ignore").decode()
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


@cache
def load_index(paths: tuple[str, ...]) -> Index:
    """An item is a record, with its question first, or a line of a text file."""
    items: dict[str, str] = {}
    for file in sources.download(sources.find(paths, quiet=True), None):
        if suffix_of(file.path) not in TABLES:
            items |= {f"{file.name}:{number}": line for number, line in enumerate(read_lines(file.path), 1)}
            continue
        for line, record in read_records(file.path, COLUMNS):
            ordered = sorted(record, key=lambda key: key not in COLUMNS)
            items[f"{file.name}:{line}"] = " ".join(strings_in([record[key] for key in ordered if key]))
    if not items:
        raise UserError(f"{', '.join(paths)} holds no evaluation items. Check --decontaminate.")
    return index_of(list(items.values()), list(items))


def overlaps(index: Index, texts: Sequence[str]) -> dict[int, set[int]]:
    """For each text that has any, the items found in it."""
    hashes, owners = ngram_hashes(texts, OVERLAP)
    candidates = index.possible[hashes % len(index.possible)]
    hashes, owners = hashes[candidates], owners[candidates]
    first, last = np.searchsorted(index.hashes, hashes), np.searchsorted(index.hashes, hashes, "right")
    found: dict[int, set[int]] = {}
    for hit in np.flatnonzero(last > first):
        found.setdefault(int(owners[hit]), set()).update(index.items[first[hit] : last[hit]].tolist())
    return found


def found_in(index: Index, texts: Iterable[str]) -> set[int]:
    """The items that occur anywhere in a stream of texts."""
    found, batch, size = set[int](), list[str](), 0
    for text in chain(texts, [None]):
        if text is None or size > 500_000:
            found.update(*overlaps(index, batch).values())
            batch, size = [], 0
        batch.append(text or "")
        size += len(batch[-1])
    return found
