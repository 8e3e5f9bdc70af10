"""Exact duplicates, near duplicates (MinHash with LSH) and repeated paragraphs."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ngrams import BASE, ngram_hashes

SIGNATURE = 128
SHINGLE = 5
EMPTY = np.iinfo(np.uint64).max
PROBES = np.random.RandomState(0).rand(SIGNATURE, SIGNATURE).argsort(axis=1)  # RandomState never changes
RELATED = 0.5  # documents this alike are both kept, but neither goes into validation
MIN_PARAGRAPH_BYTES = 150  # 25 English words, or 50 Chinese characters
EDGE_PARAGRAPHS, BOILERPLATE_COPIES = 3, 3
# Numbered items, clauses, quotations, tables, formulas and headings belong to their document, wherever else they are.
PART_OF_A_WHOLE = re.compile(
    r"\s*(?:[(（]?[\d一二三四五六七八九十a-z]{1,3}[)）.、]|第.{1,8}[条條章节款]"
    r"|(?:Article|Section) \d|[-*+•] |[>|#①-⑳]|\$\$)"
)
LEADS_ON = (":", "：", ";", "；", ",", "，")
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
    """Spans of the long paragraphs that open and close a text. Taking any other away would leave a hole."""
    separator = "\n\n" if "\n\n" in text else "\n"

    def may_go(paragraph: str) -> bool:
        long = len(paragraph[:MIN_PARAGRAPH_BYTES].encode()) >= MIN_PARAGRAPH_BYTES
        plain = not paragraph.startswith(("  ", "\t")) and "```" not in paragraph and "~~~" not in paragraph
        return long and plain and not PART_OF_A_WHOLE.match(paragraph) and not paragraph.endswith(LEADS_ON)

    spans, start = [], 0
    for paragraph in text.split(separator, EDGE_PARAGRAPHS)[:-1]:
        if not may_go(paragraph):
            break
        spans.append((start, start + len(paragraph)))
        start += len(paragraph) + len(separator)
    closing, end, pieces = [], len(text), text[start:].rsplit(separator, EDGE_PARAGRAPHS)
    for before, paragraph in zip(reversed(pieces[:-1]), reversed(pieces), strict=False):
        if not may_go(paragraph) or before.rstrip().endswith(LEADS_ON):
            break
        closing.append((end - len(paragraph), end))
        end -= len(paragraph) + len(separator)
    if spans and not closing and len(pieces) == 1 and may_go(pieces[0]):  # the opening ones ran up to the last
        closing.append((start, len(text)))
    if closing and text.count("```") % 2:  # a fence that is never closed
        closing = []
    return spans + closing[::-1]


def trimmed(text: str, repeats: list[tuple[int, int]]) -> str:
    """Without those of the repeats that reach its beginning or its end."""
    start, end = 0, len(text)
    for first, last in repeats:
        if not text[start:first].strip():
            start = last
    for first, last in reversed(repeats):
        if not text[last:end].strip():
            end = first
    return text[start:end].lstrip("\n").rstrip()


def mark_repeats(numbered: Iterable[np.ndarray], total: int, flags: Path) -> None:
    """From rows of hash and number, in order, flags the later copies of each hash that has BOILERPLATE_COPIES.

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
        firsts = first_copies(hashes)
        common = np.bincount(firsts)[firsts] >= BOILERPLATE_COPIES
        repeated[numbers[common & (firsts != np.arange(len(hashes)))]] = True
        partition.unlink()
    repeated.flush()
