"""Documents from a prepared folder or from plain files, for the commands that take either."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import shards
import sources
from config.settings import Reading
from documents import Document, read_documents, read_records, say_unused
from filters import label_of

Item = TypeVar("Item")


def documents_in(paths: Sequence[str], reading: Reading, split: str) -> Iterator[Document]:
    """Of a prepared folder, its "train" or "val" text. Plain files are given whole, uncleaned, with their language."""
    for path in paths:
        if shards.is_prepared(path):
            for file in shards.clean_files(Path(path), split):
                yield from (Document(**record) for _, record in read_records(str(file), ["text"]))
            continue
        unused: set[str] = set()
        for found in sources.find([path]):
            for raw in read_documents(found, reading, unused=unused):
                yield replace(raw.document, lang=label_of(raw))
        say_unused(path, unused)


def even_sample(items: Iterable[Item], size: int, rng: random.Random) -> list[Item]:
    """In one pass, holding no more than the sample."""
    chosen: list[Item] = []
    for seen, item in enumerate(items):
        if seen < size:
            chosen.append(item)
        elif (place := rng.randint(0, seen)) < size:
            chosen[place] = item
    return chosen
