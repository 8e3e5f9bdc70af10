"""Hashes of runs of words, for many texts at once. Two Chinese characters say about as much as one English word."""

import hashlib
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from support.language import HAN, KANA_HANGUL, LETTER, character_classes, code_points

BASE = 0x9E3779B97F4A7C15  # odd, so that it has an inverse modulo 2**64
STANDS_ALONE = 1 << 21  # a flag above the last code point
OPERATORS = "+-*/%^=<>!&|~×÷−±≤≥≠"


@cache
def folded_characters(operators: bool) -> np.ndarray:
    """For each code point: its lower case, with the flag if it stands alone, and 0 for what is no part of a word."""
    classes = character_classes()
    table = np.arange(len(classes), dtype=np.uint32)
    table[:0x600] = [ord(chr(code).lower()[0]) for code in range(0x600)]
    table[0xFF01:0xFF5F] = table[0x21:0x7F]  # full-width forms
    table[(classes == HAN) | (classes == KANA_HANGUL)] |= STANDS_ALONE
    table[(classes < LETTER) | (classes > KANA_HANGUL)] = 0
    if operators:
        table[code_points(OPERATORS)] = code_points(OPERATORS) | STANDS_ALONE
    return table


@lru_cache(2)
def powers(base: int, log2_count: int) -> np.ndarray:
    return np.cumprod(np.full(1 << log2_count, base, np.uint64))


def scramble(values: np.ndarray) -> np.ndarray:
    """The finaliser of MurmurHash3: every bit of the input moves every bit of the output."""
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        values = (values ^ (values >> 33)) * np.uint64(factor)
    return values ^ (values >> 33)


class Words(NamedTuple):
    hashes: np.ndarray
    halves: np.ndarray  # 2 for a word, and 1 for a Chinese character or an operator
    owners: np.ndarray  # the index of the text that each is in


def hash_words(texts: Sequence[str], operators: bool = False) -> Words:
    """Case and punctuation are ignored. With `operators`, a + b and a - b differ."""
    codes = folded_characters(operators).take(code_points(" " + " ".join(texts)))
    here, before = codes[1:], codes[:-1]
    starts = np.flatnonzero((here != 0) & ((before == 0) | ((here | before) >= STANDS_ALONE))) + 1
    if not len(starts):
        return Words(np.zeros(0, np.uint64), starts, starts)
    # A word's sum of code * BASE**position, divided by BASE**start, is the same wherever it stands.
    size = max(20, len(codes).bit_length())
    sums = np.add.reduceat(codes * powers(BASE, size)[: len(codes)], starts)
    hashes = sums * powers(pow(BASE, -1, 2**64), size).take(starts)
    words_before = np.searchsorted(starts, np.cumsum([0] + [len(text) + 1 for text in texts]))
    owners = np.repeat(np.arange(len(texts)), np.diff(words_before))
    return Words(hashes, 2 - (codes.take(starts) >= STANDS_ALONE), owners)


def hash_runs(words: Words, n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A hash for every shortest run of n words' worth within one text, its first word, and its last."""
    count = len(words.hashes)
    word_at = np.repeat(np.arange(count), words.halves)  # by half-word
    last_halves = np.cumsum(words.halves) - words.halves + 2 * n - 1
    lasts = word_at.take(last_halves[: np.searchsorted(last_halves, len(word_at))])
    firsts = np.flatnonzero(words.owners[: len(lasts)] == words.owners.take(lasts))
    lasts, size = lasts.take(firsts), max(20, count.bit_length())
    terms = scramble(words.hashes) * powers(BASE, size)[:count]
    totals = np.concatenate([np.zeros(1, np.uint64), np.cumsum(terms)])
    hashes = (totals.take(lasts + 1) - totals.take(firsts)) * powers(pow(BASE, -1, 2**64), size).take(firsts)
    return scramble(hashes), firsts, lasts


def ngram_hashes(texts: Sequence[str], n: int) -> tuple[np.ndarray, np.ndarray]:
    """A hash for every run of n words' worth, operators included, and the index of its text."""
    words = hash_words(texts, operators=True)
    hashes, firsts, _ = hash_runs(words, n)
    return hashes, words.owners.take(firsts)


def text_hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def first_copies(hashes: np.ndarray) -> np.ndarray:
    """For each hash, the index of its first occurrence."""
    _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return first[inverse]
