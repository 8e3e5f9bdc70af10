"""The one reader: users' files become records, and records become documents."""

import codecs
import csv
import gzip
import hashlib
import io
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import PurePath
from typing import IO, Any, NoReturn, TypeVar

from config.settings import Reading
from errors import UserError, optional

TABLES = {".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv"}
PROSE = {".txt", ".text", ".md", ".markdown", ".rst", ".tex"}
HTML = {".html", ".htm", ".xhtml"}
CODE = {
    f".{suffix}"
    for suffix in "py pyi c h cc cpp cxx hpp cu cs go rs java kt scala swift m js jsx mjs ts tsx vue css scss "
    "php rb pl lua r jl hs ml sh bash ps1 bat sql asm s f90 dart zig cmake toml yaml yml".split()
}
MAX_RECORD_CHARS = 200_000_000
MAX_ARRAY_CHARS = 2_000_000_000
TEXT_BLOCK_CHARS = 16_000_000  # longer than any book: a text file past this is a whole corpus

Record = dict[str, Any]
Row = TypeVar("Row")
OnBad = Callable[[int, str], None]


@dataclass
class Document:
    text: str
    source: str
    lang: str = ""
    url_hash: str = ""


def suffix_of(path: str) -> str:
    return PurePath(path.lower().removesuffix(".gz").removesuffix(".zst")).suffix


def open_bytes(path: str) -> Any:
    if path.startswith("hf://"):
        from huggingface_hub import HfFileSystem

        return HfFileSystem().open(path, "rb")
    return open(path, "rb")


def open_text(raw: IO[bytes], path: str, encoding: str) -> IO[str]:
    try:
        encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    except LookupError:
        raise UserError(f"unknown --encoding {encoding}. Try utf-8, gb18030, big5 or utf-16.") from None
    stream: Any = raw
    if path.lower().endswith(".gz"):
        stream = gzip.GzipFile(fileobj=raw)
    elif path.lower().endswith(".zst"):
        stream = io.BufferedReader(ZstdFile(raw, path))
    return io.TextIOWrapper(stream, encoding=encoding)


class ZstdFile(io.RawIOBase):
    """zstandard's own reader takes a file that was cut short for a whole one."""

    def __init__(self, raw: IO[bytes], path: str) -> None:
        self.chunks, self.pending = self.decompress(raw, optional("zstandard", path)), memoryview(b"")

    @staticmethod
    def decompress(raw: IO[bytes], zstandard: Any) -> Iterator[bytes]:
        frame, data = None, b""
        while data := data or raw.read(1 << 16):
            frame = frame or zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()
            try:
                yield frame.decompress(data)
            except zstandard.ZstdError as error:
                raise EOFError(error) from None
            frame, data = (None, frame.unused_data) if frame.eof else (frame, b"")
        if frame:
            raise EOFError("it ends inside a frame")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.pending = self.pending or memoryview(next(filter(None, self.chunks), b""))
        count = min(len(buffer), len(self.pending))
        buffer[:count], self.pending = self.pending[:count], self.pending[count:]
        return count


def refuse(path: str, line: int, reason: str) -> NoReturn:
    raise UserError(f"{path}, line {line}: {reason}. Fix or remove that record.")


def read_records(
    path: str,
    columns: Sequence[str],
    encoding: str = "utf-8",
    on_bad: OnBad | None = None,
    on_progress: Callable[[int], Any] = lambda size: None,
) -> Iterator[tuple[int, Record]]:
    """Yields (line or row number, record with lower-case keys). A file that is no table is one record.

    A CSV file's header is the first row with one of `columns`. Without `on_bad` a bad record is an error.
    """

    on_bad, suffix, position = on_bad or partial(refuse, path), suffix_of(path), 0
    with open_bytes(path) as raw:
        rows: Iterator[tuple[int, Any]]
        if suffix == ".parquet":
            rows = parquet_rows(raw, path)
        else:
            text = open_text(raw, path, encoding)
            if suffix in (".csv", ".tsv"):
                rows = csv_rows(text, path, columns, on_bad)
            elif suffix in TABLES:
                rows = json_rows(text, path, on_bad)
            else:
                rows = text_rows(text, path, columns[0])
        try:
            for line, row in rows:
                if isinstance(row, dict):
                    yield line, {key.strip().lower(): value for key, value in row.items()}
                else:
                    on_bad(line, f"a record must be an object with named fields, not {type(row).__name__}")
                on_progress(raw.tell() - position)
                position = raw.tell()
        except UnicodeError:
            raise UserError(
                f"{path} is not {encoding} text. Give its encoding, such as --encoding gb18030 for GBK."
            ) from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(f"{path} is damaged or cut short ({error}). Fetch it again.") from None


def bounded_lines(text: IO[str], path: str) -> Iterator[str]:
    while line := text.readline(MAX_RECORD_CHARS):
        if len(line) == MAX_RECORD_CHARS and not line.lstrip().startswith("["):
            raise UserError(f"{path} has a line of over {MAX_RECORD_CHARS:,} characters. Split that record.")
        yield line


def json_rows(text: IO[str], path: str, on_bad: OnBad) -> Iterator[tuple[int, Any]]:
    first = True
    for number, line in enumerate(bounded_lines(text, path), 1):
        if line.isspace():
            continue
        if first and (line.strip() == "{" or line.lstrip().startswith("[")):
            whole = "\n" * (number - 1) + line + text.read(MAX_ARRAY_CHARS)
            if len(whole) > MAX_ARRAY_CHARS:
                raise UserError(f"{path} is one JSON array of over 2 GB. Save it as JSON lines.")
            try:
                value = json.loads(whole, strict=False)
            except (ValueError, RecursionError) as error:
                raise UserError(f"{path} is not valid JSON: {error}.") from None
            yield from enumerate(value if isinstance(value, list) else [value], 1)
            return
        first = False
        try:
            row = json.loads(line.lstrip("\ufeff"), strict=False)  # files joined by `cat` keep their BOMs
        except (ValueError, RecursionError) as error:
            on_bad(number, f"not valid JSON ({getattr(error, 'msg', 'too large or too deep')})")
        else:
            yield number, row


def csv_rows(text: IO[str], path: str, columns: Sequence[str], on_bad: OnBad) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    lines = bounded_lines(text, path)
    top = list(islice(lines, 20))
    headers = (
        (number, separator, cells)
        for number, line in enumerate(top, 1)
        for separator in ",;\t|"
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
        if any(cell.strip().lower() in columns for cell in cells)
    )
    skipped, separator, header = next(headers, (0, "", []))
    if not header:
        raise UserError(f"{path} has no header row with a column named {' or '.join(columns)}. Add or rename it.")
    names = [name for cell in header if (name := cell.strip().lower())]
    if twice := [name for name in columns if names.count(name) > 1]:
        raise UserError(f"{path} has two columns named {twice[0]}. Rename one.")
    spaced = f"{separator} " in top[skipped - 1]
    reader = csv.reader(chain(top[skipped:], lines), delimiter=separator, skipinitialspace=spaced, strict=True)
    start = skipped + 1
    try:
        for cells in reader:
            if "".join(cells[len(header) :]).strip():
                on_bad(start, f"{len(cells)} cells under {len(header)} column names (is a quote missing?)")
            elif "".join(cells).strip() and cells != header:
                yield start, dict(zip(header, cells, strict=False))
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {start}: broken quoting ({error}). Fix that row.") from None


def parquet_rows(raw: IO[bytes], path: str) -> Iterator[tuple[int, Any]]:
    arrow, parquet = optional("pyarrow", path), optional("pyarrow.parquet", path)
    try:
        batches = parquet.ParquetFile(raw).iter_batches(batch_size=256, use_threads=False)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except arrow.ArrowException as error:
        raise UserError(f"{path} is not a readable Parquet file ({error}). Fetch it again.") from None


def text_rows(text: IO[str], path: str, field: str) -> Iterator[tuple[int, Any]]:
    line = 1
    while block := text.read(TEXT_BLOCK_CHARS):
        block += text.readline(TEXT_BLOCK_CHARS)
        yield line, {field: block, "path": path}
        line += block.count("\n")


def read_lines(path: str, encoding: str = "utf-8") -> list[str]:
    """The lines of a text file that are not blank, trimmed."""
    text = "".join(record["text"] for _, record in read_records(path, ["text"], encoding))
    return [line.strip() for line in text.split("\n") if line.strip()]


def read_converted(
    path: str,
    columns: Sequence[str],
    convert: Callable[[Record], Row],
    encoding: str = "utf-8",
    bad: list[tuple[int, str]] | None = None,
    on_progress: Callable[[int], Any] = lambda size: None,
) -> Iterator[tuple[int, Row]]:
    """`convert` raises ValueError on a bad record. Given a list, those are noted there, unless most are bad."""
    good = 0

    def on_bad(line: int, reason: str) -> None:
        if bad is None:
            refuse(path, line, reason)
        bad.append((line, reason))
        refuse_if_over(max(good, 1000))

    def refuse_if_over(limit: int) -> None:
        if bad and len(bad) > limit:
            raise UserError(
                f"{path}: {len(bad)} of {len(bad) + good} records are bad; line {bad[0][0]}: {bad[0][1]}. "
                "Fix the file, or leave it out (prepare.py has --exclude)."
            )

    for line, record in read_records(path, columns, encoding, on_bad, on_progress):
        try:
            row = convert(record)
        except ValueError as error:
            on_bad(line, str(error))
        else:
            good += 1
            yield line, row
    refuse_if_over(good)


def read_documents(
    path: str,
    source: str,
    reading: Reading,
    bad: list[tuple[int, str]] | None = None,
    on_progress: Callable[[int], Any] = lambda size: None,
) -> Iterator[tuple[int, str, Document]]:
    """Yields (line, the suffix of the file that the text came from, document)."""
    fields = [field.lower() for field in reading.text_field]

    def convert(record: Record) -> tuple[str, Document]:
        text = next((record[field] for field in fields if isinstance(record.get(field), str)), None)
        if text is None:
            raise ValueError(f"no text in {' or '.join(fields)} (--text_field may be: {', '.join(record)[:100]})")
        if not text.isascii():  # lone surrogates are legal in JSON, and crash the tokenizer
            text = text.encode(errors="ignore").decode()
        url = str(record.get("url") or "").encode(errors="ignore")
        url_hash = hashlib.sha256(url).hexdigest()[:16] if url else ""
        name = record.get("path") or record.get("file_name")
        return suffix_of(name) if isinstance(name, str) else "", Document(text, source, "", url_hash)

    return ((line, *row) for line, row in read_converted(path, fields, convert, reading.encoding, bad, on_progress))
