"""Exact duplicates, near duplicates (MinHash with LSH) and repeated paragraphs."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from cleaning import FENCED
from ngrams import BASE, ngram_hashes

SIGNATURE = 128
SHINGLE = 5
EMPTY = np.iinfo(np.uint64).max
PROBES = np.random.RandomState(0).rand(SIGNATURE, SIGNATURE).argsort(axis=1)  # RandomState never changes
RELATED = 0.5  # documents this alike are both kept, but neither goes into validation
MIN_PARAGRAPH_BYTES = 150
ROWS_AT_ONCE, PARTITION_ROWS = 1 << 13, 2_000_000


def text_hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def shingles(texts: Sequence[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A thousand texts at a time, which bounds the memory."""
    for start in range(0, len(texts), 1000):
        hashes, owners = ngram_hashes(texts[start : start + 1000], SHINGLE)
        yield hashes, owners + start


def common_shingles(texts: Sequence[str], most: int) -> np.ndarray:
    """Those in more than `most` texts, judged from at most 20,000 of them."""
    stride, once_each = 1 + len(texts) // 20_000, []
    for hashes, owners in shingles(texts[::stride]):
        once_each.append(hashes[np.unique(hashes + owners.astype(np.uint64), return_index=True)[1]])
    values, counts = np.unique(np.concatenate(once_each), return_counts=True)
    return values[counts * stride > most]


def signatures(texts: Sequence[str], ignored: np.ndarray | None = None) -> np.ndarray:
    """One-permutation MinHash, [texts, 128]: a shingle's hash picks a bin, and each bin keeps its least."""
    bins = np.full((len(texts), SIGNATURE), EMPTY, np.uint64)
    for hashes, owners in shingles(texts):
        kept = slice(None) if ignored is None else ~np.isin(hashes, ignored)
        hashes, owners = hashes[kept], owners[kept]
        np.minimum.at(bins.reshape(-1), owners * SIGNATURE + (hashes % SIGNATURE).astype(np.int64), hashes)
    for row in np.flatnonzero((bins == EMPTY).all(axis=1)).tolist():  # too short for a shingle: equal only to itself
        bins[row] = np.frombuffer(hashlib.shake_128(texts[row].encode()).digest(8 * SIGNATURE), np.uint64)
    # An empty bin borrows from the first filled one in its own random order, the same for every text.
    filled, (rows, columns) = bins.copy(), np.nonzero(bins == EMPTY)
    for attempt in PROBES.T:
        if not len(rows):
            break
        filled[rows, columns] = found = bins[rows, attempt[columns]]
        rows, columns = rows[found == EMPTY], columns[found == EMPTY]
    return (filled >> 8).astype(np.uint16)  # 16 bits agree by chance once in 65,536


def first_copies(hashes: np.ndarray) -> np.ndarray:
    """For each hash, the index of its first occurrence."""
    _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return first[inverse]


def chunks(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(ROWS_AT_ONCE, len(rows), ROWS_AT_ONCE))


@cache
def banding(threshold: float) -> Any:
    from datasketch import MinHashLSH

    return MinHashLSH(threshold, SIGNATURE, weights=(0.05, 0.95))  # a false candidate costs only its check


def similar_pairs(table: np.ndarray, rows: np.ndarray, threshold: float) -> Iterator[tuple[np.ndarray, ...]]:
    """Yields (later, earlier, agreement) for rows that share an LSH band. `table` may be on disk."""
    lsh = banding(threshold)
    multipliers = np.cumprod(np.full(lsh.r, BASE, np.uint64))
    for start, end in lsh.hashranges:
        keys = np.concatenate([table[part, start:end] @ multipliers for part in chunks(rows)])
        order = np.argsort(keys, kind="stable")
        keys, ranked = keys[order], rows[order]
        shared = np.flatnonzero(keys[1:] == keys[:-1]) + 1
        # Each is paired with its bucket's first and its neighbour, not with all: buckets can be huge.
        for part in chunks(shared):
            for partner in (np.searchsorted(keys, keys[part]), part - 1):
                later, earlier = ranked[part], ranked[partner]
                yield later, earlier, (table[later] == table[earlier]).mean(axis=1)


def near_duplicates(table: np.ndarray, rows: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """For each row of the table: the kept row that it copies (itself if kept), and whether it has relatives.

    A row goes only if it resembles one that stays, so a chain of small edits cannot remove unlike texts.
    """
    original, related = np.arange(len(table)), np.zeros(len(table), bool)
    earliest, latest = original.copy(), np.full(len(table), -1)  # of each row's close partners; all would be too many
    for later, earlier, agreement in similar_pairs(table, rows, threshold):
        close, alike = agreement >= threshold, agreement >= min(RELATED, threshold)
        np.minimum.at(earliest, later[close], earlier[close])
        np.maximum.at(latest, later[close], earlier[close])
        related[later[alike]] = related[earlier[alike]] = True
    for row in np.flatnonzero(latest >= 0):
        for other in (earliest[row], latest[row]):
            if (keeper := original[other]) == other or (table[row] == table[keeper]).mean() >= threshold:
                original[row] = keeper
                break
    suspects = np.flatnonzero(related & (original == np.arange(len(table))))
    related[:] = False  # only relatives that are kept count
    for later, earlier, agreement in similar_pairs(table, suspects, threshold):
        alike = agreement >= min(RELATED, threshold)
        related[later[alike]] = related[earlier[alike]] = True
    return original, related


def paragraphs(text: str) -> list[tuple[int, int]]:
    """Spans of the paragraphs that may be removed as repeats: long, and neither fenced nor indented."""
    separator = "\n\n" if "\n\n" in text else "\n"
    fences = [match.span() for match in FENCED.finditer(text)] if "```" in text or "~~~" in text else []
    spans, start, fence = [], 0, 0
    for paragraph in text.split(separator):
        end = start + len(paragraph)
        while fence < len(fences) and fences[fence][1] <= start:
            fence += 1
        free = fence == len(fences) or end <= fences[fence][0]
        long = len(paragraph[:MIN_PARAGRAPH_BYTES].encode()) >= MIN_PARAGRAPH_BYTES
        if free and long and not paragraph.startswith(("  ", "\t", ">>>", "|", "$$")):
            spans.append((start, end))
        start = end + len(separator)
    return spans


def without(text: str, spans: list[tuple[int, int]]) -> str:
    starts, ends = [0, *(end for _, end in spans)], [*(start for start, _ in spans), len(text)]
    pieces = [text[start:end].lstrip("\n") for start, end in zip(starts, ends, strict=True)]
    return "".join(pieces).rstrip() if spans else text


def mark_repeats(numbered: Iterable[np.ndarray], total: int, flags: Path) -> None:
    """From rows of hash and number, in order, flags each number whose hash came before.

    The rows go to partitions on disk, so that memory holds one at a time however much text there is.
    """
    partitions = [flags.with_suffix(f".{part}") for part in range(1 + total // PARTITION_ROWS)]
    for partition in partitions:
        partition.write_bytes(b"")
    for rows in numbered:
        places = rows[:, 0] % len(partitions)
        for place, partition in enumerate(partitions):
            with open(partition, "ab") as file:
                file.write(rows[places == place].tobytes())
    repeated = np.memmap(flags, bool, "w+", shape=total + 1)  # an empty file cannot be mapped
    for partition in partitions:
        hashes, numbers = np.fromfile(partition, np.uint64).reshape(-1, 2).T
        repeated[numbers[first_copies(hashes) != np.arange(len(hashes))]] = True
        partition.unlink()
    repeated.flush()
