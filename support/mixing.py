"""Turns a mix into token shares. A stream is one source's text in one language, named source/language."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from config.settings import DataConfig
from support.errors import UserError, suggestion


def match_streams(key: str, streams: list[str]) -> list[str]:
    """A key names a source, else a language, else source/language; * and ? match as in a shell."""
    for part in (0, 1):
        if found := [stream for stream in streams if fnmatchcase(stream.split("/")[part], key)]:
            return found
    return [stream for stream in streams if fnmatchcase(stream, key)]


def shares(mix: Mapping[str, float], sizes: Mapping[str, int]) -> dict[str, float]:
    """Each key's share is spread over its streams by size. Streams that no key names are left out."""
    streams = [stream for stream, size in sizes.items() if size]
    result: dict[str, float] = {}
    for key, weight in (mix or {"*": 1.0}).items():
        if not weight:
            continue
        if not (named := match_streams(key, streams)):
            known = sorted({part for stream in streams for part in stream.split("/")})
            raise UserError(
                f"the mix names {key}, but there is no such text to train on.{suggestion(key, known)} There is: "
                f"{', '.join(known)}. Set --mix and --anneal_mix, or give both with no value to mix by size."
            )
        size = sum(sizes[stream] for stream in named)
        for stream in named:
            result[stream] = result.get(stream, 0.0) + weight * sizes[stream] / size
    if not result:
        raise UserError("every share in the mix is zero. Give at least one source a share.")
    total = sum(result.values())
    return {stream: result[stream] / total for stream in streams if stream in result}


def planned_tokens(settings: DataConfig, sizes: Mapping[str, int]) -> dict[str, float]:
    """About how many tokens a new run takes from each stream."""
    taken = dict.fromkeys(sizes, 0.0)
    for mix, part in ((settings.mix, 1 - settings.anneal), (settings.anneal_mix or settings.mix, settings.anneal)):
        for stream, share in shares(mix, sizes).items() if part else ():
            taken[stream] += settings.total_tokens * part * share
    return taken
