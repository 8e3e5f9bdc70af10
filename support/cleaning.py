"""Repairs prose. A cleaner proposes edits, and only on good evidence: a wrong one teaches the model a falsehood."""

import html.entities
import math
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from support.documents import read_lines
from support.kinds import code_spans

# Patterns begin with a literal or a character class, and look behind afterwards: re then skips ahead in C.
ANSI = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))")
INVISIBLE = re.compile(
    "[\0-\x08\x0b-\x1f\x7f-\xa0\xad\u200b-\u200f\u2028-\u202e\u2060-\u2069\ufdd0-\ufdef\ufeff\ufffe\uffff]"
)
FULL_WIDTH = re.compile("[０-９Ａ-Ｚａ-ｚ]+")
ABOUT_WIDTH = re.compile(r"[全半][角形]|(?i:(?:full|half)[- ]?width|unicode|u\+ff)")
ENTITY = re.compile(r"&(?:#\d{1,7}|#[xX][0-9a-fA-F]{1,6}|[a-zA-Z]\w{1,10});")
ABOUT_MARKUP = re.compile(r"(?<![./\w])(?:x?html|xml|sgml|entit(?:y|ies)|escap)|实体|转义|實體|</[a-z]", re.I | re.A)
TARGET = r"\(https?://(?:[^\s()]|\([^\s()]*\))*+(?: \"[^\"\n]*\")?\)"
IMAGE = rf"!\[[^\[\]\n]*\]{TARGET}"
LINK = re.compile(rf"\[(?<![!\\\]]\[)([^\[\]\n]+)\]{TARGET}")
# A line of nothing but addresses, pictures and linked pictures. Only ASCII belongs to an address.
BARE_LINE = rf"[ \t]*+(?:[-*+] +)?(?:(?:<?(?:https?://|www\.)[!-~]++|{IMAGE}|\[{IMAGE}\]{TARGET})[ \t]*+)++(?:\n|\Z)"
BARE_LINES = re.compile(rf"\n(?:{BARE_LINE}(?:\n(?={BARE_LINE}))?)++")
COMPLETE_LINE = re.compile(r"#+ .*|[-=~^*]{3,}|.*[.!?。！？][*\"'”’)）]*|")
SHOUTING = re.compile(r"([!！？。，、])\1{6,}")  # six stops are a Chinese ellipsis, and ASCII ?s stand for lost letters
BLANK_LINES = re.compile(r"\n\n\n\n+")
ADVERTS = (
    "click here to subscribe|click here to sign up|click here to win|subscribe to our|sign up for our|follow us on|"
    "this site uses cookies|this website uses cookies|share this article|sponsored link|continue reading below|"
    "扫码关注我|扫码关注公众号|欢迎关注公众号|长按识别二维码|点击上方蓝字|请加微信|点击立即购买"
).split("|")
ADVERT = rf"[ #↑↓▲▼【\[(（]{{0,6}}+(?i:{'|'.join(ADVERTS)})"
ANY_ADVERT, ADVERT_LINE = re.compile(rf"\n{ADVERT}"), re.compile(rf"^{ADVERT}.*\n?", re.M)
ADVERT_LINE_BYTES = 150  # a longer line is a paragraph that happens to begin with the phrase


class Edit(NamedTuple):
    start: int
    end: int
    new: str


Note = Callable[[str, str, Edit], None]  # is told the cleaner's name, the text before, and one edit


def outside_code(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    if not (matches := list(pattern.finditer(text))):
        return []
    in_code = code_spans(text)
    return [match for match in matches if not in_code(match.start())]


def line_before(text: str, position: int) -> str:
    """The last line with anything on it that ends before the position."""
    return text[max(0, position - 300) : position].rstrip().rpartition("\n")[2].strip()


def colours(text: str) -> Iterator[Edit]:
    """A terminal's control sequences."""
    return (Edit(*match.span(), "") for match in ANSI.finditer(text))


def entities(text: str) -> Iterator[Edit]:
    """Left over from a web page, unless the text is about markup and means them."""
    matches = outside_code(ENTITY, text)
    if matches and not ABOUT_MARKUP.search(text):
        for match in matches:
            known = match[0][1] == "#" or match[0][1:] in html.entities.html5  # unescape takes &notes; for ¬es;
            new = html.unescape(match[0])
            if known and new not in "|*_`$[]\\\ufffd":  # in Markdown, those are escaped on purpose
                yield Edit(*match.span(), new)


def invisible(text: str) -> Iterator[Edit]:
    for match in outside_code(INVISIBLE, text):
        character, (start, end) = match[0], match.span()
        before = text[start - 1 : start]
        if character in "\u200c\u200d\u200e\u200f" and before >= "\u0590" and not "\u3000" <= before <= "\u9fff":
            continue  # joiners and direction marks spell emoji, Persian, Hebrew and Indic words
        if character in "\v\f\x85\u2028\u2029":
            yield Edit(start, end, "\n")
        elif character in "\xa0\x1c\x1d\x1e\x1f":  # they part words or fields
            yield Edit(start, end, " ")
        elif "\x91" <= character <= "\x97":  # Windows' quotes and dashes, read as Latin-1
            yield Edit(start, end, character.encode("latin-1").decode("cp1252"))
        else:
            yield Edit(start, end, "")


def bare_links(text: str) -> Iterator[Edit]:
    """Lines of nothing but links and pictures, unless a sentence leads up to them or runs on from them."""
    if "://" not in text and "www." not in text:
        return
    if not (matches := list(BARE_LINES.finditer("\n" + text))):
        return
    in_code = code_spans(text)
    for match in matches:
        start, end = match.start(), match.end() - 1
        before, after = line_before(text, start), text[end : end + 1]
        pictures = match[0].lstrip().startswith(("![", "[!["))
        several = match[0].strip().count("\n") > 0 and not before.endswith((":", "：", "\\", ","))
        if (pictures or several or COMPLETE_LINE.fullmatch(before)) and not after.islower() and not in_code(start):
            blank_twice = after == "\n" and text[max(0, start - 2) : start] == "\n\n"
            yield Edit(start, end + 1 if blank_twice else end, "")


def link_targets(text: str) -> Iterator[Edit]:
    """A Markdown link's words stay. So does any address that a sentence, command or attribute spells out."""
    if "](http" in text:
        yield from (Edit(*match.span(), match[1]) for match in outside_code(LINK, text))


def punctuation(text: str) -> Iterator[Edit]:
    return (Edit(*match.span(), match[1] * 3) for match in outside_code(SHOUTING, text))


def full_width(text: str) -> Iterator[Edit]:
    """Letters and digits only: Chinese punctuation is meant to be wide."""
    matches = [] if text.isascii() else outside_code(FULL_WIDTH, text)
    if matches and not ABOUT_WIDTH.search(text):
        for match in matches:
            yield Edit(*match.span(), "".join(chr(ord(character) - 0xFEE0) for character in match[0]))


def adverts(text: str) -> Iterator[Edit]:
    """Short lines that open with a stock phrase, and are no part of a sentence."""
    if ANY_ADVERT.search("\n" + text):
        for match in outside_code(ADVERT_LINE, text):
            before, runs_on = line_before(text, match.start()), text[match.end() : match.end() + 1].islower()
            stands_alone = COMPLETE_LINE.fullmatch(before) or (len(before) < 30 and before[-1] not in ":：,，")
            if len(match[0].encode()) <= ADVERT_LINE_BYTES and stands_alone and not runs_on:
                yield Edit(*match.span(), "")


def blank_lines(text: str) -> Iterator[Edit]:
    return (Edit(*match.span(), "\n\n") for match in outside_code(BLANK_LINES, text))


# By the name that --skip takes and the report shows.
CLEANERS = {
    "entities": [entities],
    "invisible": [colours, invisible],
    "urls": [bare_links, link_targets],
    "punctuation": [punctuation],
    "full_width": [full_width],
    "adverts": [adverts],
    "blank_lines": [blank_lines],
}


def applied(text: str, edits: list[Edit]) -> str:
    pieces, position = [], 0
    for edit in edits:
        pieces += [text[position : edit.start], edit.new]
        position = edit.end
    return "".join(pieces) + text[position:]


def clean_prose(text: str, skip: list[str], note: Note | None = None) -> str:
    for name, cleaners in CLEANERS.items():
        for cleaner in cleaners if name not in skip else ():
            edits = list(cleaner(text))
            for edit in edits if note else ():
                note(name, text, edit)  # type: ignore[misc]
            text = applied(text, edits)
    return text.lstrip("\n").rstrip()


def split_long(text: str, limit: int) -> Iterator[str]:
    """Parts of even size, cut at the best break near the end of each, and outside code where possible."""
    in_code = code_spans(text) if len(text) > limit else lambda position: False
    start = 0
    while (left := len(text) - start) > limit:
        size = math.ceil(left / math.ceil(left / limit))
        cuts = [
            found + len(mark)
            for mark in ("\n\n", "\n", "。", ". ", " ")
            if (found := text.rfind(mark, start + size // 2, start + size)) >= 0
        ]
        cut = next((cut for cut in cuts if not in_code(cut - 1)), cuts[0] if cuts else start + size)
        yield text[start:cut].rstrip()
        start = cut
    yield text[start:]


@cache
def blocklist_pattern(path: str) -> re.Pattern[str]:
    """Alphabetic entries match whole words; Chinese has no spaces to go by. Grouping keeps long lists fast."""
    groups: dict[str, list[str]] = {}
    for entry in read_lines(path):
        entry = entry.lower()
        edge = "(?![a-z0-9])" if entry[-1].isascii() and entry[-1].isalnum() else ""
        groups.setdefault(entry[0], []).append(re.escape(entry[1:]) + edge)
    starts = {first: "(?<![a-z0-9].)" if first.isascii() and first.isalnum() else "" for first in groups}
    options = [f"{re.escape(first)}{starts[first]}(?:{'|'.join(rest)})" for first, rest in groups.items()]
    return re.compile("|".join(options) or "(?!)")
