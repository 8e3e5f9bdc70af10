"""Language identification and quality rules. A rule returns True to drop a document."""

import re
import zlib
from dataclasses import dataclass
from functools import cache

import numpy as np

from config.settings import Corpus
from documents import Raw, read_lines
from support.kinds import kind_of, sample_of, without_code

OTHER, SPACE, LETTER, HAN, KANA_HANGUL, STOP, BROKEN = range(7)
UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ufdd0-\ufdef\ufffe-\U0010ffff]")  # pycld2 raises on them
GENERATED = re.compile(r"code generated .*do not edit|auto(?:matically )?-?generated|@generated", re.I)
RULER = re.compile(r"[-=_*#+|~^:─━═│┃ \t]{4,}")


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
    sample: str  # of prose, without its fenced code
    lines: list[str]
    counts: list[int]  # characters of the sample in each class


def measure(text: str, code: bool = False) -> Measured:
    body = text if code else without_code(text)
    sample = sample_of(body)
    counts = np.bincount(character_classes().take(code_points(sample)), minlength=7).tolist()
    return Measured(text, sample, list(filter(None, map(str.strip, body.split("\n")))), counts)


def language(text: Measured, wanted: list[str]) -> tuple[str, float]:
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


def label_of(raw: Raw) -> str:
    """For text as it is in its file: the language of prose, else 'code'."""
    text, declared = raw.document.text, raw.document.lang
    if kind_of(text, raw.kind, declared) != "prose":
        return "code"
    return declared or language(measure(text), ["zh"])[0]


def too_short(text: Measured, settings: Corpus) -> bool:
    return len(text.whole[: settings.min_bytes].encode()) < settings.min_bytes


def garbled(text: Measured, settings: Corpus) -> bool:
    return text.counts[BROKEN] > 0.01 * len(text.sample)


def mostly_symbols(text: Measured, settings: Corpus) -> bool:
    letters = sum(text.counts[LETTER:STOP])
    symbols = text.counts[OTHER] + text.counts[STOP]
    if symbols <= letters:
        return False
    drawn = sum(len(run) - run.count(" ") for run in RULER.findall(text.sample))  # table borders are layout
    return not letters or symbols - drawn > letters


def no_punctuation(text: Measured, settings: Corpus) -> bool:
    """Keyword lists. Verse and recipes may lack stops too, but they break their lines."""
    breaks = text.counts[STOP] + text.sample.count("\n")
    return len(text.sample) > 300 and breaks < len(text.sample) / 400


def is_verse(text: Measured) -> bool:
    return text.counts[STOP] >= text.sample.count("\n") / 2 or (
        text.counts[HAN] > 0 and len(set(map(len, text.lines[1:]))) <= 2
    )


def short_lines(text: Measured, settings: Corpus) -> bool:
    """Menus and tag clouds."""
    return len(text.lines) >= 10 and len(text.whole.encode()) < 14 * len(text.lines) and not is_verse(text)


def repeated_lines(text: Measured, settings: Corpus) -> bool:
    return sum(map(len, set(text.lines))) < 0.6 * sum(map(len, text.lines))


def repeated_runs(text: Measured, settings: Corpus) -> bool:
    """Spam that repeats within a line compresses far better than any language."""

    def compresses(sample: str) -> bool:
        data = sample.encode()
        return len(data) > 150 and len(zlib.compress(data, 1, -12)) < 25 + 0.1 * len(data)

    return compresses(text.sample) and compresses(RULER.sub(" ", text.sample))


def blocklisted(text: Measured, settings: Corpus) -> bool:
    return bool(settings.blocklist and blocklist(settings.blocklist).search(text.whole.lower()))


@cache
def blocklist(path: str) -> re.Pattern[str]:
    """Alphabetic entries match whole words; Chinese has no spaces to go by. Grouping keeps long lists fast."""
    groups: dict[str, list[str]] = {}
    for entry in read_lines(path):
        entry = entry.lower()
        edge = "(?![a-z0-9])" if entry[-1].isascii() and entry[-1].isalnum() else ""
        groups.setdefault(entry[0], []).append(re.escape(entry[1:]) + edge)
    starts = {first: "(?<![a-z0-9].)" if first.isascii() and first.isalnum() else "" for first in groups}
    options = [f"{re.escape(first)}{starts[first]}(?:{'|'.join(rest)})" for first, rest in groups.items()]
    return re.compile("|".join(options) or "(?!)")


def high_perplexity(text: Measured, settings: Corpus) -> bool:
    if not settings.perplexity_model or not text.sample:
        return False
    from scoring import perplexity_under

    return perplexity_under(settings.perplexity_model, text.sample) > settings.max_perplexity


def code_too_large(text: Measured, settings: Corpus) -> bool:
    """Code is never split, as a part would not parse; past this size it is data."""
    return len(text.whole) > 1_000_000


def code_long_lines(text: Measured, settings: Corpus) -> bool:
    """Minified files and embedded data."""
    lengths = list(map(len, text.lines))
    return sum(length for length in lengths if length > 500) > 0.2 * sum(lengths)


def code_few_letters(text: Measured, settings: Corpus) -> bool:
    return sum(text.counts[LETTER:STOP]) < 0.3 * (len(text.sample) - text.counts[SPACE])


def code_generated(text: Measured, settings: Corpus) -> bool:
    return bool(GENERATED.search(text.whole, 0, 400))


PROSE_RULES = [
    garbled,
    mostly_symbols,
    no_punctuation,
    short_lines,
    repeated_lines,
    repeated_runs,
    blocklisted,
    high_perplexity,
]
CODE_RULES = [code_too_large, code_generated, code_long_lines, code_few_letters, garbled, blocklisted]


def judge(text: str, code: bool, settings: Corpus, declared: str = "") -> tuple[str, str]:
    """The language ('code' for code), and the name of the rule that drops the text, if one does."""
    measured = measure(text, code)
    only_code = not code and not measured.lines and bool(text.strip())  # nothing but fenced code
    if only_code:
        measured, code = measure(text, True), True
    if code:
        lang, score = "code", 1.0
    elif declared:
        lang, score = declared, float(declared in settings.languages)
    else:
        lang, score = language(measured, settings.languages)
    if "too_short" not in settings.skip and too_short(measured, settings) or not text:
        return lang, "too_short"
    if "language" not in settings.skip and score < settings.min_language_score:
        return lang, "language"
    rules = CODE_RULES if code else PROSE_RULES
    failed = (rule.__name__ for rule in rules if rule.__name__ not in settings.skip and rule(measured, settings))
    return lang, next(failed, "")
