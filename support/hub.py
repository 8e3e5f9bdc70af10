"""Listing and fetching the files of data sets on the Hugging Face Hub."""

import glob
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from support.errors import UserError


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


def listing(pattern: str) -> Iterator[tuple[str, str, int]]:
    """The name of each file, where to read it, and its size. Offline, they are those in the cache."""
    from huggingface_hub import HfFileSystem, constants

    parts = pattern.split("/")
    if len(parts) < 5 or parts[2] != "datasets":
        raise UserError(f"{pattern} should read hf://datasets/OWNER/NAME[@REVISION][/PATH].")
    if constants.HF_HUB_OFFLINE:
        yield from cached_listing(pattern)
        return
    with hub_errors(pattern):
        hub: Any = HfFileSystem()
        entries = hub.glob(pattern, detail=True) if glob.has_magic(pattern) else hub.find(pattern, detail=True)
    for name, entry in sorted(entries.items()):
        if entry["type"] == "file":
            yield f"hf://{name}", f"hf://{name}", entry["size"]


def cached_listing(pattern: str) -> list[tuple[str, str, int]]:
    from huggingface_hub import CacheNotFound, scan_cache_dir

    data_set, below = hub_data_set(pattern), "/".join(pattern.split("/")[5:])
    name, _, revision = data_set.partition("@")
    try:
        repos = [repo for repo in scan_cache_dir().repos if (repo.repo_type, repo.repo_id) == ("dataset", name)]
    except CacheNotFound:
        repos = []
    wanted, files = unquote(revision) or "main", []
    for copy in (copy for repo in repos for copy in repo.revisions if wanted in (copy.commit_hash, *copy.refs)):
        top = copy.snapshot_path
        for match in glob.glob(below or ".", root_dir=top, recursive=True):
            files += [path for path in (top / match, *(top / match).rglob("*")) if path.is_file()]
    if not files:
        raise UserError(
            f"HF_HUB_OFFLINE is set, and the cache has no file of {pattern}. Fetch it once with that unset."
        )
    print(f"{pattern}: offline, so reading the {len(set(files))} files of it that are in the cache")
    names = {f"hf://datasets/{data_set}/{path.relative_to(top).as_posix()}": path for path in files}
    return [(name, str(path), path.stat().st_size) for name, path in sorted(names.items())]


def place_of(name: str) -> dict[str, Any]:
    """A file, as the Hub client's functions take it."""
    from huggingface_hub import HfFileSystem

    with hub_errors(name):
        place: Any = HfFileSystem().resolve_path(name)
    return {
        "repo_id": place.repo_id,
        "filename": place.path_in_repo,
        "revision": place.revision,
        "repo_type": "dataset",
    }


def is_cached(name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(**place_of(name)), str)


def cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def fetch(name: str) -> str:
    """The file's path in the cache."""
    from huggingface_hub import hf_hub_download

    place = place_of(name)
    with hub_errors(name):
        return hf_hub_download(**place)


def check_room(needs: list[tuple[Path, int]]) -> None:
    """Folders on one disk share its free bytes."""
    needed: dict[int, int] = {}
    for folder, size in needs:
        existing = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
        disk, free = existing.stat().st_dev, shutil.disk_usage(existing).free
        needed[disk] = needed.get(disk, 0) + size
        if needed[disk] > free:
            raise UserError(
                f"the disk of {folder} has {free / 1e9:.0f} GB free and needs {needed[disk] / 1e9:.0f} GB. "
                "Set HF_HOME or --data to a larger disk, or name fewer files."
            )
