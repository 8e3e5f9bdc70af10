"""Markdown tables that read well in a terminal too, in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

ACTIVE = re.compile(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
CONTROL = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def literal(text: str) -> str:
    return ACTIVE.sub(r"\\\g<0>", CONTROL.sub(lambda match: "⏎" if match[0] == "\n" else " ", text))


def printable(text: str) -> str:
    """A model's output must not drive the terminal."""
    return CONTROL.sub(lambda match: match[0] if match[0] in "\n\t" else "\ufffd", text)


def fenced(text: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}text\n{printable(text)}\n{fence}"


def with_error(result: dict[str, Any], key: str, sign: str = "") -> str:
    error = result.get(f"{key}_stderr")
    return f"{result[key]:{sign}.4f}" + (f" ± {error:.4f}" if error is not None else "")


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    cells = [[f"{cell:,}" if isinstance(cell, int) else literal(str(cell)) for cell in row] for row in rows]
    if not cells:
        return "None."
    header = list(map(literal, header))
    widths = [min(40, max(3, *map(len, column))) for column in zip(header, *cells, strict=True)]
    lines = [header, ["-" * width for width in widths], *cells]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
