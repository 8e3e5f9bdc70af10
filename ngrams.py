"""Hashes of word n-grams, for many texts at once. Each Chinese character counts as a word."""

from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from filters import HAN, KANA_HANGUL, LETTER, character_classes, code_points

BASE = 0x9E3779B97F4A7C15  # odd, so that it has an inverse modulo 2**64
STANDS_ALONE = 1 << 21  # a flag above the last code point


@cache
def folded_characters() -> np.ndarray:
    """For each code point: its lower case, with the flag on Chinese, and 0 for what is no part of a word."""
    classes = character_classes()
    table = np.arange(len(classes), dtype=np.uint32)
    table[:0x600] = [ord(chr(code).lower()[0]) for code in range(0x600)]
    table[(classes == HAN) | (classes == KANA_HANGUL)] |= STANDS_ALONE
    table[(classes < LETTER) | (classes > KANA_HANGUL)] = 0
    return table


@lru_cache(2)
def powers(base: int, log2_count: int) -> np.ndarray:
    return np.cumprod(np.full(1 << log2_count, base, np.uint64))


def scramble(values: np.ndarray) -> np.ndarray:
    """The finaliser of MurmurHash3: every bit of the input moves every bit of the output."""
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        values = (values ^ (values >> 33)) * np.uint64(factor)
    return values ^ (values >> 33)


def word_hashes(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """A hash for every word, ignoring case and punctuation, and the index of the text it is in."""
    codes = folded_characters().take(code_points(" " + " ".join(texts)))
    here, before = codes[1:], codes[:-1]
    starts = np.flatnonzero((here != 0) & ((before == 0) | ((here | before) >= STANDS_ALONE))) + 1
    if not len(starts):
        return np.zeros(0, np.uint64), starts
    # A word's sum of code * BASE**position, divided by BASE**start, is the same wherever it stands.
    size = max(20, len(codes).bit_length())
    sums = np.add.reduceat(codes * powers(BASE, size)[: len(codes)], starts)
    hashes = sums * powers(pow(BASE, -1, 2**64), size).take(starts)
    words_before = np.searchsorted(starts, np.cumsum([0] + [len(text) + 1 for text in texts]))
    return hashes, np.repeat(np.arange(len(texts)), np.diff(words_before))


def ngram_hashes(texts: Sequence[str], n: int) -> tuple[np.ndarray, np.ndarray]:
    """A hash for every run of n words within one text, and the index of that text."""
    words, owners = word_hashes(texts)
    count = max(0, len(words) - n + 1)
    hashes = words[:count].copy()
    for shift in range(1, n):
        hashes *= np.uint64(0xD6E8FEB86659FD93)
        hashes += words[shift : shift + count]
    within = owners[:count] == owners[n - 1 : n - 1 + count]
    return scramble(hashes[within]), owners[:count][within]
