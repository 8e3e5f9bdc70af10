"""The one rule for outputs: onebee writes where there is nothing, or where it wrote before, and never over an input."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from support.errors import UserError

MARK = "written by onebee"  # near the start of each single file that a later command may replace
# What may lie in a folder that still counts as empty: the system's litter, and onebee's work in progress.
LITTER = re.compile(r"\.DS_Store|Thumbs\.db|lost\+found|\.lock|\.onebee\.(?:lock|partial|old|work)")


def list_contents(folder: Path) -> list[Path]:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, and a folder is needed. Name another.")
    return sorted(path for path in folder.glob("*") if not LITTER.fullmatch(path.name))


def is_marked(path: Path) -> bool:
    with open(path, "rb") as file:
        return MARK.encode() in file.read(10_000_000 if path.suffix == ".pdf" else 2048)  # a PDF's title comes last


def check_file(path: Path, inputs: Iterable[str] = ()) -> None:
    """Before the work that would end in writing it."""
    if not os.path.lexists(path):
        return
    if path.exists() and any(os.path.exists(name) and path.samefile(name) for name in inputs):
        raise UserError(f"{path} is an input of this command, and would be replaced. Name a new file.")
    if not path.is_file() or not is_marked(path):
        raise UserError(f"{path} exists, and onebee did not write it. Name a new file, or remove it.")
