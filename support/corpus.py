"""Documents from a prepared folder or from plain files, for the commands that take either."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from config.settings import InputConfig
from support import conversations, shards, sources
from support.conversations import Example
from support.documents import (
    TABLES,
    Document,
    Input,
    Raw,
    Record,
    extract_text,
    read_converted,
    read_documents,
    read_lines,
    read_records,
    say_unused,
)
from support.kinds import file_kind
from support.language import identify_language
from support.markup import printable

Item = TypeVar("Item")


def holds_chats(file: Input, fields: Sequence[str], encoding: str) -> bool:
    """By its first record, which has a chat's fields and none of `fields`."""
    if file_kind(file.path) not in TABLES:
        return False
    headers = [*(part.split(".")[0] for field in fields for part in field.lower().split("+")), *conversations.HEADERS]
    with closing(read_records(file.path, headers, encoding, on_bad=lambda line, reason: None)) as records:
        _, first = next(records, (0, {}))
    return not any(extract_text(first, field.lower()) for field in fields) and bool(
        first.keys() & conversations.HEADERS
    )


def texts_and_chats(
    paths: Sequence[str], reading: InputConfig, split: str
) -> Iterator[tuple[Document, Example | None]]:
    """Of a prepared folder, its "train" or "val" text. Plain files are given whole, uncleaned, with their language."""
    for path in paths:
        if shards.is_prepared(path):
            for file in shards.clean_files(Path(path), split):
                yield from ((Document(**record), None) for _, record in read_records(str(file), ["text"]))
            continue
        unused: set[str] = set()
        notes = conversations.Notes()
        for found in sources.find([path]):
            if not holds_chats(found, reading.text_field, reading.encoding):
                for raw in read_documents(found, reading, unused=unused):
                    yield replace(raw.document, lang=identify_language(raw)), None
                continue
            for example in conversations.read_file(found, reading.encoding, {}, notes):
                document = Document("\n\n".join(example.texts), found.source)
                yield replace(document, lang=identify_language(Raw(example.location, "prose", document))), example
        say_unused(path, unused)
        if str(notes):
            print(printable(str(notes)))


def documents_in(paths: Sequence[str], reading: InputConfig, split: str) -> Iterator[Document]:
    """A chat is the text of its turns."""
    return (document for document, _ in texts_and_chats(paths, reading, split))


def read_prompts(paths: Sequence[str], encoding: str) -> Iterator[str | Example]:
    """A line or a record each. Of a chat, all but its last answer."""
    for path in paths:
        if file_kind(path) not in TABLES:
            lines = read_lines(path, encoding)
            yield from (line.replace("\\n", "\n") for line in lines if not line.startswith("# "))
            continue

        def convert(row: Record) -> str | Example:
            record = conversations.Fields(conversations.well_encoded(row))
            if text := record.pop("text", "content"):
                return conversations.as_text(text)
            tools, messages = conversations.parse_tools(record.take("tools")), conversations.take_opening(record)
            if not messages:
                raise ValueError("it has no text, prompt or messages")
            is_chat = (
                tools or len(messages) > 1 or record.take("answer") or row.keys() & conversations.COLUMNS["messages"]
            )
            if not is_chat:
                return messages[0]["content"]
            return Example("", messages[:-1] if messages[-1]["role"] == "assistant" else messages, tools=tools)

        yield from (prompt for _, prompt in read_converted(path, ["text", *conversations.HEADERS], convert, encoding))


def even_sample(items: Iterable[Item], size: int, rng: random.Random) -> list[Item]:
    """In one pass, holding no more than the sample."""
    chosen: list[Item] = []
    for seen, item in enumerate(items):
        if seen < size:
            chosen.append(item)
        elif (place := rng.randint(0, seen)) < size:
            chosen[place] = item
    return chosen
