"""The decisions that need the whole corpus: which works are duplicates, and which are held out."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

import numpy as np

import dedup
from config.settings import Corpus

DROPPED_EXACT, DROPPED_NEAR, TRAIN, VAL = range(4)
# What stays in memory of each work while its text, signature and paragraph hashes wait on disk.
SUMMARY = np.dtype([("hash", "u8"), ("bytes", "i8"), ("paragraphs", "i4")])


@dataclass
class Batch:
    source: str
    name: str  # of its file
    works: slice  # its rows in the summary and the signatures
    first_paragraph: int
    fate: np.ndarray = field(init=False)  # of each work
    paragraphs: np.ndarray = field(init=False)  # how many each work has


def decide(summary: np.ndarray, batches: list[Batch], scratch: Path, settings: Corpus) -> np.ndarray:
    """Gives each batch its fates, and returns the work that each copies. The file `repeats` flags paragraphs."""
    everyone = np.arange(len(summary))
    original = everyone if "exact_duplicate" in settings.skip else dedup.first_copies(summary["hash"])
    fate = np.where(original == everyone, TRAIN, DROPPED_EXACT).astype(np.int8)
    table = np.memmap(scratch / "signatures", np.uint16, "r").reshape(-1, dedup.SIGNATURE)
    copied, related = dedup.near_duplicates(table, np.flatnonzero(fate == TRAIN), settings.dedup_threshold)
    if "near_duplicate" in settings.skip:  # they all stay, but on the training side
        related[copied != everyone] = related[copied[copied != everyone]] = True
    else:
        fate[copied != everyone], original = DROPPED_NEAR, copied[original]
    for _, group in groupby(batches, lambda batch: batch.source):
        own = list(group)
        works = slice(own[0].works.start, own[-1].works.stop)
        fate[hold_out(everyone[works][fate[works] == TRAIN], summary, related, settings)] = VAL
    live = (fate >= TRAIN) & ("repeated_paragraph" not in settings.skip)
    dedup.mark_repeats(live_paragraphs(summary, live, scratch), int(summary["paragraphs"].sum()), scratch / "repeats")
    for batch in batches:
        batch.fate, batch.paragraphs = fate[batch.works], summary["paragraphs"][batch.works]
    return original


def live_paragraphs(summary: np.ndarray, live: np.ndarray, scratch: Path) -> Iterator[np.ndarray]:
    """Rows of hash and number, for the paragraphs of works that stay, about a million at a time."""
    ends = np.cumsum(summary["paragraphs"])
    for works in np.split(np.arange(len(summary)), np.flatnonzero(np.diff(ends >> 20)) + 1):
        kept = np.repeat(live[works], summary["paragraphs"][works])
        numbers = np.arange(ends[works[-1]] - len(kept), ends[works[-1]], dtype=np.uint64)
        hashes = np.fromfile(scratch / "paragraphs", np.uint64, len(kept), offset=8 * int(ends[works[-1]] - len(kept)))
        yield np.stack([hashes, numbers], axis=1)[kept]


def hold_out(rows: np.ndarray, summary: np.ndarray, related: np.ndarray, settings: Corpus) -> np.ndarray:
    """One source's validation works, chosen by the hash of their text, so the order of files is no matter."""
    total = int(summary["bytes"][rows].sum())
    wanted = max(total * settings.val_share, min(settings.val_min_bytes, total / 20)) if settings.val_share else 0
    rows = rows[~related[rows]]
    rows = rows[np.argsort(summary["hash"][rows])]
    sizes = summary["bytes"][rows]
    if len(rows) and sizes.min() > wanted:  # a few large works: spare the smallest, if enough is left
        return rows[sizes.argmin() :][: int(wanted > 0 and sizes.min() <= total / 2)]
    rows, sizes = rows[sizes <= wanted], sizes[sizes <= wanted]
    return rows[np.cumsum(sizes) - sizes < wanted]
