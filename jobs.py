"""Cuts prepare.py's input into batches and shares them among ranks. Each finished one is a scratch file."""

import pickle
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from config.settings import Prepare
from documents import Input, Raw, Undecodable, read_documents
from files import write_bytes
from report import Tally
from support.pickles import DataUnpickler

BATCH_CHARS, CHUNK_BYTES, PREVIEW_CHARS = 500_000, 32_000_000, 200_000

STORED = {
    *"builtins.slice builtins.set collections.Counter documents.Document report.Tally selection.Batch".split(),
    *"numpy.dtype numpy.ndarray numpy._core.multiarray._reconstruct numpy._core.numeric._frombuffer".split(),
}


def store(file: Path, *values: Any) -> None:
    write_bytes(file, b"".join(map(pickle.dumps, values)))


def fetch(file: Path, place: int = 0) -> Any:
    with open(file, "rb") as stored:
        return [DataUnpickler(stored, STORED).load() for _ in range(place + 1)][place]


def chunks_of(inputs: list[Input], preview: bool) -> list[list[Input]]:
    """Runs of one source's files, each read by one rank. For a preview, whole sources in a random order."""
    chunks: list[list[Input]] = []
    size = 0
    for file in inputs:
        if not chunks or chunks[-1][0].source != file.source or (size >= CHUNK_BYTES and not preview):
            chunks.append([])
            size = 0
        chunks[-1].append(file)
        size += file.size
    return [random.Random(0).sample(chunk, len(chunk)) for chunk in chunks] if preview else chunks


def raws_in(file: Input, settings: Prepare, tally: Tally, bar: tqdm) -> Iterator[Raw]:
    """What is passed over goes into the tally."""
    bad: list[tuple[int, str]] = []
    unused, count = tally.unused.setdefault(file.source, set()), 0
    try:
        for raw in read_documents(file, settings, bad, unused, bar.update):
            count += 1
            yield raw
    except Undecodable as error:
        bar.write(f"skipped: {error}")
        tally.unread.append((file.name, str(error).removeprefix(f"{file.path} is ")))
        return
    if not count:
        tally.unread.append((file.name, "it holds no records"))
    if bad:
        tally.bad[file.name] = len(bad), bad[:100]
        bar.write(f"{file.name}, line {bad[0][0]}: {bad[0][1]}; skipped {len(bad)} bad in all")


def read_batches(chunk: list[Input], settings: Prepare, tally: Tally, bar: tqdm) -> Iterator[list[Raw]]:
    batch, size = [], 0
    for raw in (raw for file in chunk for raw in raws_in(file, settings, tally, bar)):
        batch.append(raw)
        size += len(raw.document.text) + 100
        if size >= (PREVIEW_CHARS if settings.preview else BATCH_CHARS):
            yield batch
            if settings.preview:
                return
            batch, size = [], 0
    if batch:
        yield batch


def refine_jobs(chunks: list[list[Input]], scratch: Path, settings: Prepare, world: Any) -> Iterator[tuple]:
    """This rank's batches that are not done yet. Every rank reads a huge chunk, and takes a share of its batches."""
    sizes = [sum(file.size for file in chunk) for chunk in chunks]
    huge = {number for number, size in enumerate(sizes) if size > sum(sizes) / world.size / 2}
    own = [number for number in range(len(chunks)) if number in huge or number % world.size == world.rank]
    total = None if settings.preview else sum(sizes[number] for number in own)
    with tqdm(desc="cleaning", total=total, unit="B", unit_scale=True, disable=bool(world.rank) or None) as bar:
        for number in own:
            listing, tally, files = scratch / f"{number}.chunk", Tally(), []
            if listing.exists() and all((scratch / name).exists() for name in fetch(listing)):
                bar.update(sizes[number])
                continue
            for place, raws in enumerate(read_batches(chunks[number], settings, tally, bar)):
                files.append(file := scratch / f"{number}-{place}.text")
                if not file.exists() and (number not in huge or place % world.size == world.rank):
                    yield raws, file, settings
            if number % world.size == world.rank:
                store(listing, [file.name for file in files], tally)
