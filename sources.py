"""Which files `--input` means, which source each belongs to, and fetching those on the Hub."""

import glob
import json
import os
import re
import shutil
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from documents import CODE, HTML, PROSE, TABLES, suffix_of
from errors import UserError

READABLE = TABLES | PROSE | HTML | CODE
NO_TEXT = re.compile(r"(?:package(?:-lock)?|[tj]sconfig.*|composer|dataset_(?:infos?|dict)|state)\.json")
MOST_SOURCES = 100
SAMPLES = Path(__file__).parent / "samples"
SHARD_NUMBER = re.compile(r"(?:(?:^|[-_.])\d+(?:-of-\d+)?)+$")
# Text is about three times its compressed size, and its tokens half of that. One source is held twice for a while.
DISK_PER_DOWNLOADED_BYTE = 7


@dataclass(frozen=True)
class Input:
    source: str
    name: str  # as the user would write it
    path: str  # where to read it
    size: int


def find(specs: Sequence[str], exclude: Sequence[str] = (), quiet: bool = False) -> list[Input]:
    """Each file once, grouped by source, the sources in the order given."""
    found: dict[str, Input] = {}
    for spec in specs:
        named = re.fullmatch(r"([\w-]+)=(.+)", spec) if not glob.glob(spec) else None
        source, pattern = named.groups() if named else ("", spec)
        listed = list(hub_files(pattern) if pattern.startswith("hf://") else local_files(pattern))
        listed = [file for file in listed if not any(fnmatch(file.name, rule) for rule in exclude)]
        usable = [file for file in listed if is_readable(file.name)]
        if len({file.source for file in usable}) > MOST_SOURCES:  # a file for each document, not for each source
            source = source or Path(os.path.commonpath([file.path for file in usable])).name
        if not usable:
            raise UserError(
                f"{pattern} holds no file to read. Files end in {', '.join(sorted(TABLES | PROSE | HTML))} or "
                "a source-code suffix, and may add .gz or .zst."
            )
        if not quiet and (others := [file.name for file in listed if not is_readable(file.name)]):
            print(f"{pattern}: leaving out {len(others)} files of other kinds, such as {others[0]}")
        for file in usable:
            found.setdefault(
                os.path.realpath(file.path), replace(file, source=re.sub(r"[^\w-]", "_", source or file.source))
            )
    order = {source: rank for rank, source in enumerate(dict.fromkeys(f.source for f in found.values()))}
    return sorted(found.values(), key=lambda file: order[file.source])


def is_readable(name: str) -> bool:
    return suffix_of(name) in READABLE and not NO_TEXT.fullmatch(Path(name).name)


def local_files(pattern: str) -> Iterator[Input]:
    given = Path(pattern).expanduser()
    matches = [given] if given.exists() else sorted(map(Path, glob.glob(str(given), recursive=True)))
    if not matches:
        raise UserError(f"{pattern} does not exist. Check the path.")
    for match in matches:
        if match.is_dir():
            top = match
            below = glob.glob("**", root_dir=match, recursive=True)  # follows links, skips hidden files
            paths = [path for name in sorted(below) if (path := match / name).is_file()]
        else:
            top, paths = Path(re.split(r"[*?\[]", str(given))[0] + "_").parent, [match]
        for path in paths:
            yield Input(
                source_name(path, top),
                str(path).encode(errors="replace").decode(),
                str(path.absolute()),
                path.stat().st_size,
            )


def source_name(path: Path, top: Path) -> str:
    """A table is named after its subfolder, or its file less any shard number; other files after `top`."""
    name = ""
    if suffix_of(path.name) in TABLES:
        first, *below = path.relative_to(top).parts
        name = first if below else SHARD_NUMBER.sub("", first[: first.lower().rindex(suffix_of(first))])
    return name or top.resolve().name or "text"


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub client passes on whatever its HTTP library raises
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise UserError(
            f"cannot get {name} from the Hugging Face Hub ({reason}). Check the name, your connection and "
            "`hf auth login`; HF_ENDPOINT names a mirror."
        ) from None


def hub_data_set(name: str) -> str:
    """OWNER/NAME of an hf://datasets/ path, and nothing for any other."""
    return "/".join(name.split("/")[3:5]) if name.startswith("hf://") else ""


def hub_files(pattern: str) -> Iterator[Input]:
    from huggingface_hub import HfFileSystem

    parts = pattern.split("/")
    if len(parts) < 5 or parts[2] != "datasets":
        raise UserError(f"{pattern} should read hf://datasets/OWNER/NAME[@REVISION][/PATH].")
    with hub_errors(pattern):
        hub: Any = HfFileSystem()
        listing = hub.glob(pattern, detail=True) if glob.has_magic(pattern) else hub.find(pattern, detail=True)
    for name, entry in sorted(listing.items()):
        if entry["type"] == "file" and suffix_of(name) not in (".md", ""):  # not the data set's card
            yield Input(parts[4].split("@")[0], f"hf://{name}", f"hf://{name}", entry["size"])


def download(inputs: list[Input], output: Path | None) -> list[Input]:
    """States the sizes, then fetches Hub files into the Hub cache. A second call resumes."""
    remote = [file for file in inputs if file.path.startswith("hf://")]
    if not remote:
        return inputs
    from huggingface_hub import HfFileSystem, constants, hf_hub_download, try_to_load_from_cache

    with hub_errors(remote[0].name):
        places: dict[Input, Any] = {file: HfFileSystem().resolve_path(file.path) for file in remote}
    wanted = {
        file: {
            "repo_id": at.repo_id,
            "filename": at.path_in_repo,
            "revision": at.revision,
            "repo_type": "dataset",
        }
        for file, at in places.items()
    }
    missing = sum(file.size for file in remote if not isinstance(try_to_load_from_cache(**wanted[file]), str))
    prepared = DISK_PER_DOWNLOADED_BYTE * sum(file.size for file in remote) if output else 0
    cache = Path(constants.HF_HUB_CACHE)
    for source in dict.fromkeys(file.source for file in remote) if missing or output else ():
        sizes = [file.size for file in remote if file.source == source]
        print(f"{source}: {len(sizes)} files, {sum(sizes) / 1e9:.2f} GB")
    preparing = f"; to prepare: about {prepared / 1e9:.2f} GB in {output}" if output else ""
    if missing or output:
        print(f"to download: {missing / 1e9:.2f} GB into {cache}{preparing}")
    needed: dict[int, int] = {}
    for folder, size in ((cache, missing), (output or cache, prepared)):
        existing = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
        disk, free = existing.stat().st_dev, shutil.disk_usage(existing).free
        needed[disk] = needed.get(disk, 0) + size
        if needed[disk] > free:
            raise UserError(
                f"the disk of {folder} has {free / 1e9:.0f} GB free and needs {needed[disk] / 1e9:.0f} GB. "
                "Set HF_HOME or --data to a larger disk, or name fewer files."
            )
    local = {}
    for file in remote:
        with hub_errors(file.name):
            local[file] = replace(file, path=hf_hub_download(**wanted[file]))
    return [local.get(file, file) for file in inputs]


def built_in(scratch: Path) -> list[Input]:
    """Text that needs no download: Python's own reference and source, and our model-written Chinese sample."""
    from pydoc_data.topics import topics

    reference = scratch / "python_reference.jsonl"
    lines = [json.dumps({"text": text, "path": f"{name}.txt"}) + "\n" for name, text in topics.items()]
    reference.write_text("".join(lines), encoding="utf-8")
    library = Path(glob.escape(sysconfig.get_path("stdlib"))) / "[a-z]*.py"
    inputs = find([str(SAMPLES / "zh_model_written.jsonl"), str(reference), f"python_source={library}"])
    return [replace(file, name=Path(file.name).name) for file in inputs]


def model_folder(name: str, weights: bool = True) -> Path:
    """A local folder, or the cached copy of a Hub model. Only data files are fetched, never code."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or path.parent.is_dir() or path.suffix == ".json":
        raise UserError(f"{name} is neither a folder nor a Hub name such as HuggingFaceTB/SmolLM2-135M.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    patterns = ["*config.json", "tokenizer.json", "chat_template.jinja", "README.md"]
    patterns += ["model*.safetensors*", "adapter_model.safetensors"] if weights else []
    with hub_errors(name), disable_progress_bars():
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
