"""Finds personal data and secrets, and replaces them by well-formed stand-ins."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from cleaning import code_spans

Span = tuple[int, int, str]  # start, end, kind

ALWAYS_ALLOWED = ("*@example.com", "*@example.org", "*@example.net", "git@*")
DOMAIN = re.compile(r"@(?:[A-Za-z0-9-]{1,63}\.){1,8}([A-Za-z]{2,24})(?![A-Za-z0-9_])")
MAILBOX = re.compile(r"[A-Za-z0-9][A-Za-z0-9._%+-]*\Z")
COMMON_ENDINGS = {"com", "org", "net", "edu", "gov", "info", "cn", "uk", "de", "io", "jp", "fr", "ru"}
FILE_ENDINGS = {"png", "jpg", "jpeg", "gif", "svg", "webp", "js", "css", "service", "py"}
# One cheap scan finds every long number; the exact shapes are tried on those alone.
LONG_NUMBER = re.compile(r"[0-9][0-9 ().-]{6}[0-9 ().Xx-]*")
NUMBER_SHAPES = re.compile(
    r"(?:(?<![0-9A-Za-z_])|(?<=[vwVW][xX])|(?<=[tT][eE][lL]))(?<![0-9][.-])(?:"
    r"(?P<id_number>[1-8]\d{5}(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])\d{3}[\dXx])"
    r"|(?P<mobile>(?:(?:\+|00)?86[ -]?)?1[3-9]\d[ -]?\d{4}[ -]?\d{4})"
    r"|(?P<landline>(?:0(?:10|2\d|[3-9]\d\d)[ -]?|[(（]0\d{2,3}[)）] ?)[2-9]\d{2,3}[ -]?\d{4})"
    r"|(?P<american>(?:\+?1[ .-])?(?:\([2-9]\d\d\) ?[2-9]\d\d[ .-]|[2-9]\d\d(?P<mark>[ .-])[2-9]\d\d(?P=mark))\d{4})"
    r"|(?P<international>\+[1-9]\d{0,2}(?:[ -](?:\(?\d\)?[ -]?){7,11}|\d{9,10})\d)"
    r")(?![0-9A-Za-z_元]|[.-][0-9])",
    re.A,
)
KEY_BODIES = {
    "sk-": r"[\w-]{20,}",
    "sk_live_": r"\w{16,}",
    "AKIA": r"[0-9A-Z]{16}",
    "LTAI": r"[0-9A-Za-z]{12,20}",
    "AIza": r"[\w-]{35}",
    "gh": r"[pousr]_[0-9A-Za-z]{36,}",
    "github_pat_": r"\w{40,}",
    "glpat-": r"[\w-]{20,}",
    "hf_": r"[0-9A-Za-z]{34,}",
    "xox": r"[abprs]-[\w-]{10,}",
    "eyJ": r"[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10,}",
    "Bearer ": r"[\w.~+/-]{24,}",
}
KEYS = [re.compile(rf"{start}(?<![A-Za-z0-9]{start})({body})", re.A) for start, body in KEY_BODIES.items()]
SECRET_VALUE = re.compile(
    r"""[=:：]>? {0,8}(["'])?([\w+/!@#$%^&*-][\w+/=!@#$%^&*-]{11,200})(?(1)["']|(?![\w.(\[]))""", re.A
)
SECRET_NAME = re.compile(r"""(?:(key(?:_id)?|token)|secret|passw(?:or)?d|密码|密钥)["'\]]{0,2}[ :]{0,24}\Z""", re.I)
URL_PASSWORD = re.compile(r"://[\w.-]{1,64}:([^\s@/:{}$%<>\"'\\]{6,100})@")
PRIVATE_KEY = re.compile(r"PRIVATE KEY(?: BLOCK)?-----((?:[^-]|-(?!----)){40,8000})")
BASE64_LINE = re.compile(r"(?<!\\)[A-Za-z0-9+/]{16,}")


def emails(text: str, code: bool) -> Iterator[Span]:
    for domain in DOMAIN.finditer(text):
        mailbox = MAILBOX.search(text, max(0, domain.start() - 64), domain.start())
        if not mailbox or domain[1].lower() in FILE_ENDINGS:
            continue
        start = mailbox.start()
        before = text[start - 1 : start]
        start += before == "\\" and start + 1 < domain.start()  # keep an escape such as \n whole
        # In code, x@self.weight is a matrix product: go by the ending, or by the quotes or comment around it.
        line = text[max(0, start - 80) : start].rpartition("\n")[2]
        if not code or domain[1].lower() in COMMON_ENDINGS or re.search(r"""["'<]$|#|//|^ *\*|[Aa]uthor""", line):
            yield start, domain.end(), "email"


def id_check_digit(digits: str) -> str:
    """ISO 7064 MOD 11-2, as in GB 11643."""
    return "10X98765432"[sum(int(digit) * 2 ** (17 - i) for i, digit in enumerate(digits[:17])) % 11]


def numbers(text: str) -> Iterator[Span]:
    in_code = None
    for run in LONG_NUMBER.finditer(text):
        for match in NUMBER_SHAPES.finditer(text, max(0, run.start() - 6), run.end() + 2):
            if match["id_number"] and match[0][17].upper() != id_check_digit(match[0]):
                continue
            if not match["id_number"] and match[0].replace(" ", "").endswith("00000"):  # an amount
                continue
            in_code = in_code or code_spans(text)
            constant = (
                match["mobile"]
                and match[0].isdigit()
                and text[max(0, match.start() - 3) : match.start()].rstrip()[-1:] in "=(,[{*+-/%"
            )
            if not (constant and in_code(match.start())):
                yield match.start(), match.end(), str(match.lastgroup)


def looks_random(value: str, changes: int = 1) -> bool:
    """By how often a letter follows a digit, or two capitals a small letter: rare in names, common in keys."""
    return len(re.findall(r"[0-9](?=[A-Za-z])|[a-z](?=[A-Z]{2})", value)) >= changes and len(set(value)) >= 8


def secrets(text: str, code: bool) -> Iterator[Span]:
    for pattern in KEYS:
        yield from ((*match.span(1), "key") for match in pattern.finditer(text) if looks_random(match[1]))
    for value in SECRET_VALUE.finditer(text):
        if name := SECRET_NAME.search(text, max(0, value.start() - 36), value.start()):
            doubtful = name[1] or (code and not value[1])  # `key` names much else, and bare words in code are variables
            if looks_random(value[2], 2 if doubtful else 1):
                yield *value.span(2), "key"
    yield from ((*match.span(1), "key") for match in URL_PASSWORD.finditer(text) if not match[1].isalpha())
    for block in PRIVATE_KEY.finditer(text):
        lines = BASE64_LINE.finditer(text, *block.span(1))
        yield from ((*line.span(), "key") for line in lines if looks_random(line[0]))


def find(text: str, code: bool = False, allowed: Sequence[str] = ()) -> list[Span]:
    """Spans in order and not overlapping. In code, numbers are left alone."""
    spans: list[Span] = []
    for start, end, kind in sorted([*emails(text, code), *secrets(text, code), *([] if code else numbers(text))]):
        value = text[start:end].lower()
        wanted = not any(fnmatchcase(value, pattern.lower()) for pattern in (*ALWAYS_ALLOWED, *allowed))
        if wanted and not is_stand_in(text[start:end], kind) and (not spans or start >= spans[-1][1]):
            spans.append((start, end, kind))
    return spans


def stand_in(value: str, kind: str, number: int) -> str:
    if kind == "email":
        return f"user{number}@example.com"
    if kind == "id_number":
        digits = f"11010119000101{number % 1000:03}"  # born in 1900
        return digits + id_check_digit(digits)
    if kind == "key":
        keep = 2 if value[1] in "_-" else 0  # the letter that gives a token's type
        masked = re.sub(r"[A-Za-z0-9]", "X", value[keep:])
        return value[:keep] + masked[: -len(str(number))] + str(number)
    tail = {"mobile": f"1380000{number % 10_000:04}", "american": f"20255501{number % 100:02}"}
    digits = tail.get(kind, f"5550{number % 1000:03}")
    kept = sum(map(str.isdigit, value)) - len(digits)  # the country or area code stays
    replacement = iter([*re.findall(r"\d", value)[:kept], *digits])
    return re.sub(r"\d", lambda match: next(replacement), value)


def is_stand_in(value: str, kind: str) -> bool:
    digits = re.sub(r"\D", "", value[:17] if kind == "id_number" else value)
    return any(value == stand_in(value, kind, int(digits[-size:] or 0)) for size in (2, 3, 4))


def mask(
    text: str,
    code: bool = False,
    allowed: Sequence[str] = (),
    counts: Counter[str] | None = None,
    seen: dict[str, int] | None = None,
) -> str:
    """One value gets one stand-in throughout a text, or throughout the texts that share `seen`."""
    seen, pieces, position = {} if seen is None else seen, [], 0
    for start, end, kind in find(text, code, allowed):
        value = text[start:end]
        identity = value.lower() if kind in ("email", "key") else re.sub(r"\D", "", value)[-10:]
        pieces += [text[position:start], stand_in(value, kind, seen.setdefault(identity, len(seen) + 1))]
        position = end
        if counts is not None:
            counts[kind if kind in ("email", "key", "id_number") else "phone"] += 1
    return "".join(pieces) + text[position:]
