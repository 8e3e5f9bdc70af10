"""Character classes and language identification."""

import re
from dataclasses import dataclass
from functools import cache

import numpy as np

from support.documents import Raw
from support.kinds import classify_text, excerpt, without_code

OTHER, SPACE, LETTER, HAN, KANA_HANGUL, STOP, BROKEN = range(7)
UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ufdd0-\ufdef\ufffe-\U0010ffff]")  # pycld2 raises on them


@cache
def character_classes() -> np.ndarray:
    """The class of every code point."""
    characters = np.arange(0x110000, dtype=np.uint32).view("U1")
    table = np.where(np.strings.isalnum(characters), LETTER, OTHER).astype(np.uint8)
    table[np.strings.isspace(characters)] = SPACE
    for first, last in ((0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x323AF)):
        table[first : last + 1] = HAN
    for first, last in ((0x3041, 0x3096), (0x30A1, 0x30FA), (0xAC00, 0xD7A3)):
        table[first : last + 1] = KANA_HANGUL
    table[code_points(".,;:!?。，、；：！？．｡،؟।")] = STOP
    table[0xFFFD] = BROKEN
    return table


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


@dataclass
class Measured:
    """What several rules need, worked out once."""

    whole: str
    sample: str  # three stretches of it; of prose, without its fenced code
    lines: list[str]  # those that are not blank
    counts: list[int]  # characters of the sample in each class


def measure(text: str, code: bool = False) -> Measured:
    body = text if code else without_code(text)
    sample = excerpt(body)
    counts = np.bincount(character_classes().take(code_points(sample)), minlength=7).tolist()
    return Measured(text, sample, list(filter(None, map(str.strip, body.split("\n")))), counts)


def main_language(text: Measured, wanted: list[str]) -> tuple[str, float]:
    """The main language, and the share of the text that is in any wanted one.

    Chinese technical writing is often half English, so neither language alone would reach the threshold.
    """
    han, others = text.counts[HAN], text.counts[LETTER]
    chinese = han > 20 * text.counts[KANA_HANGUL]
    if chinese and 6 * han >= others:  # by script: CLD2 takes classical Chinese for Japanese or for nothing
        shares = {"zh": 1.0} if "zh" in wanted or not others else {"zh": 3 * han / (3 * han + others)}
    else:
        import pycld2

        shares = {}
        found = pycld2.detect(UNPRINTABLE.sub(" ", text.sample), isPlainText=True, bestEffort=True)[2]
        for _, code, percent, _ in found:
            code = "zh" if chinese and code == "ja" else code.split("-")[0]
            shares[code] = shares.get(code, 0) + percent / 100
    main = max(shares, key=lambda code: shares[code] * (4 if code == "zh" else 1))
    return main, sum(shares.get(code, 0) for code in wanted)


def identify_language(raw: Raw) -> str:
    """For text as it is in its file: the language of prose, else 'code'."""
    text, declared = raw.document.text, raw.document.lang
    if classify_text(text, raw.kind, declared) != "prose":
        return "code"
    return declared or main_language(measure(text), ["zh"])[0]
