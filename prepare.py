"""Raw files to clean documents to token shards, with a report to read before training.

python prepare.py [CONFIG] [--input PATH ...] [--data DIR] [--tokenizer FILE] [--workers N] [--preview]
"""

import json
import os
import pickle
import random
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import cleaning
import config
import contamination
import dedup
import filters
import privacy
import report
import shards
import sources
import tokenizer as tokenizing
from config.settings import Corpus, Prepare
from documents import Document, read_documents
from errors import UserError, plain_errors, suggestion
from files import digest, new_folder, sha256, write_json, write_text
from mixing import shares
from report import Tally
from workers import Workers

STAGES = "html too_short language personal_data exact_duplicate near_duplicate repeated_paragraph".split()
BATCH_CHARS = 500_000
PREVIEW_CHARS = 200_000
OUTPUTS = {"manifest.json", "report.md", "tokenizer.json", "tokenizer_config.json", "clean", "train", "val"}
DROPPED_EXACT, DROPPED_NEAR, TRAIN, VAL = range(4)

Raw = tuple[str, str, Document]  # file:line, the suffix that hints at its kind, the document
Work = tuple[str, list[Document]]  # file:line, and the parts of that document; they are kept or held out together
# What stays in memory of each work while its text waits on disk.
SUMMARY = np.dtype([("hash", "u8"), ("bytes", "i8"), ("paragraphs", "i8")])


@dataclass
class Batch:
    source: str
    file: Path
    works: slice  # its rows in the summary and signature tables


def refine(raw: Raw, settings: Corpus, tally: Tally) -> list[Document]:
    """The stages that need no other document: cleaning, language, quality rules and personal data."""
    origin, suffix, document = raw
    text = document.text.removeprefix("\ufeff")
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    kind = cleaning.kind_of(text, suffix)
    if kind == "html" and "html" not in settings.skip:
        text = cleaning.html_to_text(text)
    code = kind == "code" or (kind == "html" and "html" in settings.skip)
    parts = [text] if code else list(cleaning.split_long(cleaning.clean_prose(text, settings.skip), settings.max_chars))
    tally.read(document, parts)
    kept = []
    stand_ins: dict[str, int] = {}
    for text in parts:
        lang, rule = filters.judge(text, code, settings)
        if rule:
            tally.drop(rule, replace(document, text=text, lang=lang), origin)
            continue
        if "personal_data" not in settings.skip:
            text = privacy.mask(text, code, settings.allow_personal, tally.masked, stand_ins)
        kept.append(Document(text, document.source, lang, document.url_hash))
    return kept


def decontaminate(works: list[Work], settings: Corpus, tally: Tally) -> list[Work]:
    index = contamination.load_index(tuple(settings.decontaminate))
    parts = [(origin, part) for origin, parts in works for part in parts]
    dropped = set()
    for row, items in contamination.overlaps(index, [part.text for _, part in parts]).items():
        origin, part = parts[row]
        tally.drop("contaminated", part, origin)
        tally.found.update(index.names[item] for item in items)
        dropped.add(id(part))
    return [(origin, [part for part in parts if id(part) not in dropped]) for origin, parts in works]


def removable_paragraphs(part: Document) -> list[tuple[int, int]]:
    return [] if part.lang == "code" else dedup.paragraphs(part.text)


def refine_batch(raws: list[Raw], file: Path, settings: Corpus) -> tuple[Any, ...]:
    """Leaves the surviving text in `file`, and returns only what deduplication needs."""
    tally = Tally()
    works = [(raw[0], refine(raw, settings, tally)) for raw in raws]
    works = decontaminate(works, settings, tally) if settings.decontaminate else works
    works = [work for work in works if work[1]]
    file.write_bytes(pickle.dumps(works))
    texts = ["\n\n".join(part.text for part in parts) for _, parts in works]
    summary, paragraphs = np.zeros(len(works), SUMMARY), []
    for row, (text, (_, parts)) in enumerate(zip(texts, works, strict=True)):
        hashes = [dedup.text_hash(part.text[a:b]) for part in parts for a, b in removable_paragraphs(part)]
        summary[row] = dedup.text_hash(text), len(text.encode()), len(hashes)
        paragraphs += hashes
    return raws[0][2].source, file, summary, dedup.signatures(texts), np.array(paragraphs, np.uint64), tally


def read_batches(inputs: list[sources.Input], settings: Prepare, tally: Tally) -> Iterator[list[Raw]]:
    """Batches of one source each. For a preview, only the start of a few files of each source."""
    total = None if settings.preview else sum(file.size for file in inputs)
    with tqdm(desc="cleaning", total=total, unit="B", unit_scale=True, disable=None) as bar:
        for source, group in groupby(inputs, lambda file: file.source):
            files, batch, size, taken = list(group), [], 0, 0
            if settings.preview:
                random.Random(0).shuffle(files)
            for file in files:
                bad: list[tuple[int, str]] = []
                for line, suffix, document in read_documents(file.path, source, settings, bad, bar.update):
                    batch.append((f"{file.name}:{line}", suffix, document))
                    size, taken = size + len(document.text) + 100, taken + len(document.text)
                    if size >= BATCH_CHARS:
                        yield batch
                        batch, size = [], 0
                    if settings.preview and taken >= PREVIEW_CHARS:
                        break
                if bad:
                    tally.bad[file.name] = len(bad), bad[:100]
                    bar.write(f"{file.name}, line {bad[0][0]}: {bad[0][1]}; skipped {len(bad)} bad in all")
                if settings.preview and taken >= PREVIEW_CHARS:
                    break
            if batch:
                yield batch


def refine_all(
    inputs: list[sources.Input], scratch: Path, settings: Prepare, workers: Workers, tally: Tally
) -> tuple[list[Batch], np.ndarray]:
    jobs = ((raws, scratch / f"{n}.pickle", settings) for n, raws in enumerate(read_batches(inputs, settings, tally)))
    batches, summaries, count = [], [], 0
    with (
        open(scratch / "signatures", "wb") as signature_file,
        open(scratch / "paragraphs", "wb") as paragraph_file,
    ):
        for source, file, summary, signatures, paragraphs, counted in workers.map(refine_batch, jobs):
            batches.append(Batch(source, file, slice(count, count + len(summary))))
            count += len(summary)
            summaries.append(summary)
            signature_file.write(signatures.tobytes())
            paragraph_file.write(paragraphs.tobytes())
            tally.add(counted)
        paragraph_file.write(bytes(8))  # an empty file cannot be mapped
    if not count:
        raise UserError(f"no document is left: {tally.reasons()}. Check --input, or switch a rule off with --skip.")
    return batches, np.concatenate(summaries)


def decide(
    batches: list[Batch], summary: np.ndarray, scratch: Path, settings: Corpus
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Across all sources: each work's fate, the work that it copies, and which paragraphs are repeats."""
    everyone = np.arange(len(summary))
    original = everyone if "exact_duplicate" in settings.skip else dedup.first_copies(summary["hash"])
    fate = np.where(original == everyone, TRAIN, DROPPED_EXACT)
    table = np.memmap(scratch / "signatures", np.uint16, "r").reshape(-1, dedup.SIGNATURE)
    copied, related = dedup.near_duplicates(table, np.flatnonzero(fate == TRAIN), settings.dedup_threshold)
    if "near_duplicate" in settings.skip:  # they all stay, but on the training side
        related[copied != everyone] = related[copied[copied != everyone]] = True
    else:
        fate[copied != everyone], original = DROPPED_NEAR, copied[original]
    for _, group in groupby(batches, lambda batch: batch.source):
        own = np.concatenate([everyone[batch.works] for batch in group])
        fate[hold_out(own[fate[own] == TRAIN], summary, related, settings)] = VAL
    live = np.repeat((fate >= TRAIN) & ("repeated_paragraph" not in settings.skip), summary["paragraphs"])
    return fate, original, dedup.repeats(np.memmap(scratch / "paragraphs", np.uint64, "r")[:-1], live)


def hold_out(rows: np.ndarray, summary: np.ndarray, related: np.ndarray, settings: Corpus) -> np.ndarray:
    """One source's validation works, chosen by the hash of their text, so the order of files is no matter."""
    total = int(summary["bytes"][rows].sum())
    wanted = max(total * settings.val_share, min(settings.val_min_bytes, total / 20)) if settings.val_share else 0
    rows = rows[~related[rows]]
    rows = rows[np.argsort(summary["hash"][rows])]
    sizes = summary["bytes"][rows]
    if len(rows) and sizes.min() > wanted:  # a few large works: spare the smallest, if enough is left
        return rows[sizes.argmin() :][: int(wanted > 0 and sizes.min() <= total / 2)]
    rows, sizes = rows[sizes <= wanted], sizes[sizes <= wanted]
    return rows[np.cumsum(sizes) - sizes < wanted]


def training_parts(file: Path, fate: np.ndarray) -> Iterator[tuple[str, str]]:
    for (_, parts), verdict in zip(pickle.loads(file.read_bytes()), fate, strict=True):
        yield from ((f"{part.source}/{part.lang}", part.text) for part in parts if verdict == TRAIN)


def stream_sizes(file: Path, fate: np.ndarray) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for stream, text in training_parts(file, fate):
        sizes[stream] += len(text.encode())
    return sizes


def draw_sample(file: Path, fate: np.ndarray, rates: dict[str, float]) -> list[str]:
    rng = random.Random(file.name)
    drawn = (tokenizing.draw(text, rates.get(stream, 0), rng) for stream, text in training_parts(file, fate))
    return list(chain.from_iterable(drawn))


def train_tokenizer(
    batches: list[Batch], fate: np.ndarray, settings: Prepare, workers: Workers
) -> tokenizing.Tokenizer:
    sizes = sum(workers.map(stream_sizes, ((batch.file, fate[batch.works]) for batch in batches)), Counter[str]())
    rates = tokenizing.sampling_rates(sizes, settings.mix, settings.tokenizer_bytes)
    samples = workers.map(draw_sample, ((batch.file, fate[batch.works], rates) for batch in batches))
    sample = list(chain.from_iterable(samples))
    print(f"training the tokenizer on {sum(len(piece.encode()) for piece in sample) / 1e6:.1f} MB")
    return tokenizing.train(sample, settings.vocab_size)


load_tokenizer = cache(tokenizing.load)


def finish_batch(
    file: Path, fate: np.ndarray, repeats: np.ndarray, counts: np.ndarray, folder: Path, settings: Corpus
) -> tuple[dict[tuple[str, str], np.ndarray], dict[str, bytes], Tally]:
    """Carries out the decisions. Returns tokens by split and stream, and JSON lines by split."""
    tally, kept = Tally(), []
    flags = np.split(repeats, np.cumsum(counts))
    for (origin, parts), verdict, repeated in zip(pickle.loads(file.read_bytes()), fate, flags, strict=False):
        is_repeat = iter(repeated)
        for part in parts:
            if verdict < TRAIN:
                tally.drop("exact_duplicate" if verdict == DROPPED_EXACT else "near_duplicate", part, origin)
                continue
            spans = [span for span in removable_paragraphs(part) if next(is_repeat)] if repeated.any() else []
            if spans:
                text = dedup.without(part.text, spans)
                text = text if len(text.encode()) >= settings.min_bytes else ""
                tally.shorten("repeated_paragraph", part, text, origin, part.text[slice(*spans[0])])
                part.text = text
            if part.text:
                kept.append(("val" if verdict == VAL else "train", part))
    tokenizer = load_tokenizer(folder)
    tokens: dict[tuple[str, str], list[int]] = {}
    lines: dict[str, list[str]] = {}
    for (split, part), ids in zip(kept, tokenizer.encode_batch([part.text for _, part in kept]), strict=True):
        ids.append(tokenizer.end_of_text)
        tokens.setdefault((split, f"{part.source}/{part.lang}"), []).extend(ids)
        lines.setdefault(split, []).append(json.dumps(vars(part), ensure_ascii=False) + "\n")
        tally.keep(part, split, len(ids))
    file.unlink()
    arrays = {key: np.array(ids, shards.dtype_for(tokenizer)) for key, ids in tokens.items()}
    return arrays, {split: "".join(rows).encode() for split, rows in lines.items()}, tally


def build(
    inputs: list[sources.Input],
    given: tokenizing.Tokenizer | None,
    folder: Path,
    settings: Prepare,
    manifest: dict,
) -> str:
    """Runs every stage into `folder`, and returns a summary."""
    tally, scratch = Tally(), folder / "scratch"
    for name in ("scratch", "clean", "train", "val"):
        (folder / name).mkdir()
    with Workers(settings.workers, small=sum(file.size for file in inputs) < BATCH_CHARS) as workers:
        batches, summary = refine_all(inputs, scratch, settings, workers, tally)
        fate, original, repeats = decide(batches, summary, scratch, settings)
        tally.clusters = largest_clusters(batches, original)
        tokenizer = given or train_tokenizer(batches, fate, settings, workers)
        tokenizer.save(folder)
        edges = np.cumsum([0] + [summary["paragraphs"][batch.works].sum() for batch in batches])
        jobs = (
            (
                batch.file,
                fate[batch.works],
                repeats[a:b],
                summary["paragraphs"][batch.works],
                folder,
                settings,
            )
            for batch, (a, b) in zip(batches, pairwise(edges), strict=True)
        )
        writers: dict[tuple[str, str], shards.ShardWriter] = {}
        progress = tqdm(batches, desc="tokenizing", unit="batch", disable=None)
        for batch, (tokens, lines, counted) in zip(progress, workers.map(finish_batch, jobs), strict=True):
            for (split, stream), ids in tokens.items():
                fresh = shards.ShardWriter(folder / split, stream, settings.shard_tokens)
                writers.setdefault((split, stream), fresh).write(ids)
            for split, text in lines.items():
                with open(folder / "clean" / f"{batch.source}{'.val' * (split == 'val')}.jsonl", "ab") as file:
                    file.write(text)
            tally.add(counted)
    shutil.rmtree(scratch)
    manifest |= {
        "tokenizer": tokenizer.fingerprint,
        "dtype": shards.dtype_for(tokenizer),
        "train": {},
        "val": {},
    }
    for (split, stream), writer in sorted(writers.items()):
        manifest[split][stream] = writer.close()
    manifest["contaminated_items"] = sorted(tally.found)
    write_json(folder / "manifest.json", manifest)
    summary_text, full_text = report.write(tally, settings, shards.streams_in(folder, manifest, "train"))
    write_text(folder / "report.md", full_text)
    return summary_text


def largest_clusters(batches: list[Batch], original: np.ndarray) -> list[tuple[int, list[str]]]:
    """The size of each, and where its first few members came from, the kept one first."""

    def origin_of(row: int) -> str:
        batch = next(batch for batch in batches if row < batch.works.stop)
        return pickle.loads(batch.file.read_bytes())[row - batch.works.start][0]

    sizes = np.bincount(original)
    largest = [row for row in np.argsort(-sizes, kind="stable")[:10] if sizes[row] > 1]
    return [(int(sizes[row]), [origin_of(member) for member in np.flatnonzero(original == row)[:3]]) for row in largest]


def check_settings(settings: Prepare, inputs: list[sources.Input]) -> None:
    """Finds mistakes before the hours of work, not after."""
    rules = [rule.__name__ for rule in (*cleaning.CLEANERS, *filters.PROSE_RULES, *filters.CODE_RULES)]  # type: ignore[attr-defined]
    for key, known in (("skip", STAGES + rules), ("languages", sorted(filters.known_languages()))):
        for name in set(getattr(settings, key)) - set(known):
            raise UserError(f"{key} names {name}.{suggestion(name, known)} Known: {', '.join(dict.fromkeys(known))}.")
    languages = filters.known_languages() if "language" in settings.skip else settings.languages
    possible = {f"{source}/{lang}": 1 for source in {file.source for file in inputs} for lang in [*languages, "code"]}
    for mix in (settings.mix, settings.anneal_mix):
        shares(mix, possible)
    folder = Path(settings.data)
    present = {path.name for path in folder.iterdir() if path.name != ".DS_Store"} if folder.exists() else set()
    if present and not settings.preview:
        if "manifest.json" not in present or present - OUTPUTS:
            other = min(present - OUTPUTS or present)
            raise UserError(f"{folder} holds {other}, which prepare.py did not write. Give --data a new folder.")
        shards.read_manifest(folder)
        if inside := [file for file in inputs if Path(file.path).is_relative_to(folder.resolve())]:
            raise UserError(f"{inside[0].name} is inside {folder}, which would be replaced. Give --data a new folder.")


def recipe_of(inputs: list[sources.Input], given: tokenizing.Tokenizer | None, settings: Prepare) -> dict[str, Any]:
    """All that decides the output, the code of the stages included, since users edit it."""
    stages = "prepare documents cleaning filters privacy ngrams dedup contamination tokenizer mixing shards".split()
    lists = [file.path for file in sources.find(settings.decontaminate)] + [settings.blocklist] * bool(
        settings.blocklist
    )
    scorer = sources.model_folder(settings.perplexity_model).rglob("*.*") if settings.perplexity_model else []
    return {
        "inputs": [{"source": f.source, "file": f.name, "bytes": f.size, "sha256": sha256(f.path)} for f in inputs],
        "settings": config.values_of(settings, Corpus) | ({} if given else {"mix": settings.mix}),
        "other_files": [sha256(path) for path in [*lists, *sorted(map(str, filter(Path.is_file, scorer)))]],
        "given_tokenizer": given and given.fingerprint,
        "code": digest([sha256(Path(__file__).with_name(f"{name}.py")) for name in stages]),
        "libraries": {name: version(name) for name in ("tokenizers", "pycld2", "resiliparse", "datasketch")},
    }


def is_current(folder: Path, recipe: dict[str, Any]) -> bool:
    try:
        shards.open_prepared(folder)
        return shards.read_manifest(folder)["recipe"] == recipe and set(os.listdir(folder)) >= OUTPUTS
    except (UserError, OSError):
        return False


def main() -> None:
    settings = config.parse(Prepare, __doc__)
    folder = Path(settings.data).resolve() if Path(settings.data).name in ("", "..") else Path(settings.data)
    with tempfile.TemporaryDirectory() as scratch:
        inputs = sources.find(settings.input, settings.exclude) if settings.input else sources.built_in(Path(scratch))
        check_settings(settings, inputs)
        given = tokenizing.load(settings.tokenizer) if settings.tokenizer else None
        if settings.preview:
            (trial := Path(scratch, "preview")).mkdir()
            print(build(inputs, given, trial, settings, {}))
            target = folder.with_name(f"{folder.name}-preview.md")
            write_text(target, (trial / "report.md").read_text(encoding="utf-8"))
            print(f"wrote {target}")
            return
        inputs = sources.download(inputs, folder)
        recipe = recipe_of(inputs, given, settings)
        if is_current(folder, recipe):
            print(f"{folder} is up to date")
            return
        with new_folder(folder) as partial:
            print(
                build(
                    inputs,
                    given,
                    partial,
                    settings,
                    {"format_version": shards.FORMAT_VERSION, "recipe": recipe},
                )
            )
    print(f"wrote {folder}; read {folder / 'report.md'} before training")


if __name__ == "__main__":
    with plain_errors():
        main()
