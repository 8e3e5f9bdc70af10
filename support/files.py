"""Outputs that appear whole or not at all."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from support.errors import UserError
from support.ownership import list_contents


def sha256(path: Path | str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore it or make it again.") from None


def beside(path: Path, role: str) -> Path:
    """A hidden place for work on `path`, on the same disk. For a mount point, that is inside it."""
    return path / f".onebee.{role}" if os.path.ismount(path) else path.with_name(f".{path.name}.{role}")


def write_bytes(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = beside(path, "partial")
    partial.write_bytes(data)
    flush(partial)
    partial.replace(path)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="replace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def flush(path: Path) -> None:
    """Without this a power cut can keep a rename and lose the bytes it points to."""
    with open(path, "rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def locked(path: Path, what: Path) -> Iterator[None]:
    """The system drops the lock when its process dies, so a crash leaves none to clear by hand."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UserError(f"another job is using {what}. Wait for it, or choose another folder.") from None
    try:
        yield
    finally:
        lock.release()


def publish(finished: Path, target: Path) -> None:
    for path in filter(Path.is_file, finished.rglob("*")):
        flush(path)
    old = beside(target, "old")
    shutil.rmtree(old, ignore_errors=True)
    try:
        if target.exists():
            target.rename(old)
    except OSError:  # a mount point, as in Docker, cannot be renamed, so its contents change places
        old.mkdir()
        for path in list_contents(target):
            shutil.move(path, old)
        for path in sorted(finished.iterdir(), key=lambda path: path.name in ("manifest.json", "config.json")):
            shutil.move(path, target)  # those two last, as they make the folder count as whole
    else:
        finished.rename(target)
    shutil.rmtree(old, ignore_errors=True)


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yields an empty folder that takes the place of `target` only if the block succeeds."""
    target = target.resolve()
    with locked(beside(target, "lock"), target):
        shutil.rmtree(partial := beside(target, "partial"), ignore_errors=True)
        partial.mkdir()
        try:
            yield partial
            publish(partial, target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
