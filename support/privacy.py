"""Finds personal data and secrets, and replaces them by well-formed stand-ins."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache

from support.cleaning import Edit, Note, applied
from support.kinds import program_spans
from support.phones import PLAIN, id_check_digit, numbers

Span = tuple[int, int, str]  # start, end, kind
KINDS = ("email", "key", "id_number", "phone")  # as they are counted

RESERVED_DOMAINS = ("example.com", "example.org", "example.net", "example", "invalid", "localhost")
ALWAYS_ALLOWED = ("git@*", *(f"*[@.]{domain}" for domain in RESERVED_DOMAINS))
DOMAIN = re.compile(r"@(?:[A-Za-z0-9-]{1,63}\.){1,8}([A-Za-z]{2,24})(?![A-Za-z0-9_])")
MAILBOX = re.compile(r"[A-Za-z0-9][A-Za-z0-9._%+-]*\Z")
COMMON_ENDINGS = {"com", "org", "net", "edu", "gov", "info", "cn", "uk", "de", "io", "jp", "fr", "ru"}
RARER_ENDINGS = set("mil int biz name pro xyz top dev app tech site online club shop vip cloud email asia test".split())
FILE_ENDINGS = {"png", "jpg", "jpeg", "gif", "svg", "webp", "js", "css", "service", "py"}
EMAIL_LABEL = re.compile(r"mail|contact|author|write to|邮[箱件]|郵[箱件]|联系|<\Z", re.I)
LOGIN = re.compile(r"(?<![\w-])(?:ssh|scp|sftp|rsync)(?: +[-\d./~][!-~]*| +[\w-]+[./][!-~]*)* +\Z|://(?:[^\s/]*:)?\Z")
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
KEYS = {start: re.compile(rf"{start}(?<![A-Za-z0-9]{start})({body})", re.A) for start, body in KEY_BODIES.items()}
SECRET_VALUE = re.compile(
    r"""[=:：]>? {0,8}(["'])?([\w+/!@#$%^&*-][\w+/=!@#$%^&*-]{11,200})(?(1)["']|(?![\w.(\[]))""", re.A
)
SECRET_NAME = re.compile(r"""(?:(key(?:_id)?|token)|secret|passw(?:or)?d|密码|密钥)["'\]]{0,2}[ :]{0,24}\Z""", re.I)
URL_PASSWORD = re.compile(r"://[\w.-]{1,64}:([^\s@/:{}$%<>\"'\\]{6,100})@")
PRIVATE_KEY = re.compile(r"PRIVATE KEY(?: BLOCK)?-----((?:[^-]|-(?!----)){40,8000})")
SUSPECT = re.compile(
    r"(?<![\w.+%-])[\w.+%-]{1,64}(?:@|%40|&#0*64;|&#x40;|&commat;)[A-Za-z0-9-]+\.[A-Za-z0-9.-]*[A-Za-z]"
    r"|(?<!\d)\d(?:[ ()\u200b-\u2014\ufeff\xad-]{0,2}\d){9,17}[Xx]?(?!-of-)"
)
BASE64_LINE = re.compile(r"(?<!\\)[A-Za-z0-9+/]{16,}")


def emails(text: str, in_program: Callable[[int], bool]) -> Iterator[Span]:
    for domain in DOMAIN.finditer(text):
        mailbox, ending = MAILBOX.search(text, max(0, domain.start() - 64), domain.start()), domain[1].lower()
        if not mailbox or ending in FILE_ENDINGS:
            continue
        start = mailbox.start()
        if text[start - 1 : start] == "\\" and start + 1 < domain.start():  # keep an escape such as \n whole
            start += 1
        line, after = text[max(0, start - 80) : start].rpartition("\n")[2], text[domain.end() : domain.end() + 2]
        if LOGIN.search(line) or after in (":/", ":~") or (line.endswith("/") and re.search(r"\d{8}", mailbox[0])):
            continue  # a user of a host, or a message's id in an archive's address
        # x@self.weight and q@k.transpose() are matrix products.
        called = after[:1] in ("(", "[") and after.isascii()
        product = domain[0].startswith(("@self.", "@this.")) or (called and (ending != "com" or in_program(start)))
        plausible = (len(ending) == 2 or ending in RARER_ENDINGS) and not in_program(start)
        if not product and (
            ending in COMMON_ENDINGS or plausible or EMAIL_LABEL.search(line) or line[-1:] in ("'", '"')
        ):
            yield start, domain.end(), "email"


def looks_random(value: str, changes: int = 1) -> bool:
    """By how often a letter follows a digit, or two capitals a small letter: rare in names, common in keys."""
    return len(re.findall(r"[0-9](?=[A-Za-z])|[a-z](?=[A-Z]{2})", value)) >= changes and len(set(value)) >= 8


def secrets(text: str, in_program: Callable[[int], bool]) -> Iterator[Span]:
    for start, pattern in KEYS.items():
        for match in pattern.finditer(text) if start in text else ():  # `in` scans several times as fast
            issued = match[1].isalnum() and len(set(match[1])) >= 8 and not match[0].startswith(("Bearer", "sk"))
            if (issued or looks_random(match[1])) and "EXAMPLE" not in match[1]:
                yield *match.span(1), "key"
    for value in SECRET_VALUE.finditer(text):
        if name := SECRET_NAME.search(text, max(0, value.start() - 36), value.start()):
            # `key` names much else, and bare words in code are variables.
            doubtful = name[1] or (not value[1] and in_program(value.start()))
            if looks_random(value[2], 2 if doubtful else 1):
                in_query = "=" in value[2].rstrip("=") and re.search(r"&\w+=", value[2])  # the next parameter stays
                yield value.start(2), value.start(2) + in_query.start() if in_query else value.end(2), "key"
    yield from ((*match.span(1), "key") for match in URL_PASSWORD.finditer(text) if not match[1].isalpha())
    for block in PRIVATE_KEY.finditer(text):
        lines = BASE64_LINE.finditer(text, *block.span(1))
        yield from ((*line.span(), "key") for line in lines if looks_random(line[0]))


def find(text: str, code: bool = False, allowed: Sequence[str] = ()) -> list[Span]:
    """Spans in order and not overlapping. Of code, fenced code too, only strings, comments and labelled values."""
    program = cache(lambda: program_spans(text, code))  # most texts never need it

    def in_program(position: int) -> bool:
        return program()(position)

    spans: list[Span] = []
    reached = 0
    found = [*emails(text, in_program), *secrets(text, in_program), *numbers(text, in_program)]
    for start, end, kind in sorted(found, key=lambda span: (span[0], -span[1])):
        value = text[start:end].lower()
        wanted = not any(fnmatchcase(value, pattern.lower()) for pattern in (*ALWAYS_ALLOWED, *allowed))
        if start >= reached and wanted and not is_stand_in(text[start:end], kind):
            spans.append((start, end, kind))
        reached = max(reached, end)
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
    replacement = iter([*re.findall(r"\d", value.translate(PLAIN))[:kept], *digits])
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
    note: Note | None = None,
) -> str:
    """One value gets one stand-in throughout a text, or throughout the texts that share `seen`."""
    seen, edits = {} if seen is None else seen, []
    for start, end, kind in find(text, code, allowed):
        value = text[start:end]
        identity = value.lower() if kind in ("email", "key") else re.sub(r"\D", "", value.translate(PLAIN))[-10:]
        edits.append(Edit(start, end, stand_in(value, kind, seen.setdefault(identity, len(seen) + 1))))
        name = kind if kind in KINDS else "phone"
        if counts is not None:
            counts[name] += 1
        if note:
            note(name, text, edits[-1])
    return applied(text, edits)


def blot(text: str) -> str:
    """For excerpts and file names, which have lost their context: whatever could be personal becomes as many •s."""
    spans = [span[:2] for span in find(text)] + [match.span() for match in SUSPECT.finditer(text)]
    characters = list(text)
    for start, end in spans:
        if not text[start:end].endswith("@example.com"):
            characters[start:end] = "•" * (end - start)
    return "".join(characters)
