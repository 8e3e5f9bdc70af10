"""Raw files to clean documents to token shards, with a report to read before training.

python prepare.py [CONFIG] [--input PATH ...] [--data DIR] [--tokenizer FILE] [--workers N]
                  [--dry_run] [--preview] [--overwrite]

Each finished piece of work is a file in a scratch folder. So the same command resumes after a kill, and under
torchrun, machines with a shared disk split the work.
"""

import json
import os
import random
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain, groupby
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
import recipe as recipes
import report
import selection
import shards
import sources
import tokenizer as tokenizing
from config.settings import Corpus, Prepare
from documents import Document, Input, Raw
from errors import UserError, plain_errors, suggestion
from files import beside, digest, flush, locked, publish, read_json, sha256, write_json, write_text
from jobs import BATCH_CHARS, chunks_of, fetch, refine_jobs, store
from markup import table
from mixing import shares
from report import Tally
from selection import DROPPED_EXACT, TRAIN, VAL, Batch
from support import pages
from support.kinds import kind_of, natural_languages
from support.ownership import check_file
from workers import Workers, ranks

ASSEMBLED_AT_ONCE = 1000  # batches, or about a gigabyte, whose scratch files are then given up
STAGES = "html too_short language personal_data exact_duplicate near_duplicate repeated_paragraph".split()

Work = tuple[str, list[Document]]  # file:line, and the parts of that document; they are kept or held out together


def works_in(file: Path) -> list[Work]:
    return fetch(file, 1)


# 1. Each document by itself


def refine(raw: Raw, settings: Corpus, tally: Tally) -> list[Document]:
    """The stages that need no other document: cleaning, language, quality rules and personal data."""
    origin, declared_kind, document = raw
    note = partial(tally.edit, document.source, origin)
    text = document.text.removeprefix("\ufeff")
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    kind, skip = kind_of(text, declared_kind, document.lang), settings.skip
    if kind == "html" and "html" not in skip:
        if pages.is_too_complex(text):
            tally.read(document, [document.text])
            tally.drop("html_too_complex", replace(document, lang=""), origin)
            return []
        text, kind = pages.main_text(text), "prose"
        skip = [*skip, "entities"]  # any that are left were meant to be seen
    code = kind != "prose"
    parts = [text] if code else list(cleaning.split_long(cleaning.clean_prose(text, skip, note), settings.max_chars))
    tally.read(document, parts)
    kept = []
    stand_ins: dict[str, int] = {}
    for text in parts:
        lang, rule = filters.judge(text, code, settings, document.lang)
        if rule:
            tally.drop(rule, replace(document, text=text, lang=lang), origin)
            continue
        if "personal_data" not in skip:
            text = privacy.mask(text, lang == "code", settings.allow_personal, seen=stand_ins, note=note)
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


def refine_batch(raws: list[Raw], file: Path, settings: Corpus) -> None:
    """Stores what deduplication needs, and after that the surviving text."""
    tally = Tally()
    works = [(raw.origin, refine(raw, settings, tally)) for raw in raws]
    works = decontaminate(works, settings, tally) if settings.decontaminate else works
    works = [work for work in works if work[1]]
    texts = ["\n\n".join(part.text for part in parts) for _, parts in works]
    summary, paragraphs = np.zeros(len(works), selection.SUMMARY), []
    for row, (text, (_, parts)) in enumerate(zip(texts, works, strict=True)):
        hashes = [dedup.text_hash(part.text[a:b]) for part in parts for a, b in removable_paragraphs(part)]
        summary[row] = dedup.text_hash(text), len(text.encode()), len(hashes)
        paragraphs += hashes
    store(file, (summary, dedup.signatures(texts), np.array(paragraphs, np.uint64), tally), works)


# 2. The whole corpus


def decide(chunks: list[list[Input]], scratch: Path, settings: Corpus) -> tuple[list[Batch], Tally]:
    batches, summaries, tally, works, paragraphs = [], [], Tally(), 0, 0
    with open(scratch / "signatures", "wb") as signature_file, open(scratch / "paragraphs", "wb") as paragraph_file:
        for number, chunk in enumerate(chunks):
            tally.add(fetch(scratch / f"{number}.chunk", 1))
            for name in fetch(scratch / f"{number}.chunk"):
                summary, signatures, hashes, counted = fetch(scratch / name)
                signature_file.write(signatures.tobytes())
                paragraph_file.write(hashes.tobytes())
                batches.append(Batch(chunk[0].source, name, slice(works, works + len(summary)), paragraphs))
                summaries.append(summary)
                works, paragraphs = works + len(summary), paragraphs + len(hashes)
                tally.add(counted)
    if not works:
        raise UserError(f"no document is left: {tally.reasons()}. Check --input, or switch a rule off with --skip.")
    summary = np.concatenate(summaries)
    del summaries
    original = selection.decide(summary, batches, scratch, settings)

    def origin_of(row: int) -> str:
        batch = next(batch for batch in batches if row < batch.works.stop)
        return works_in(scratch / batch.name)[row - batch.works.start][0]

    sizes = np.bincount(original)
    for row in (row for row in np.argsort(-sizes, kind="stable")[:10] if sizes[row] > 1):
        tally.clusters.append((int(sizes[row]), list(map(origin_of, np.flatnonzero(original == row)[:3]))))
    return batches, tally


# 3. The tokenizer


def training_parts(batch: Batch, scratch: Path) -> Iterator[tuple[str, str]]:
    for (_, parts), verdict in zip(works_in(scratch / batch.name), batch.fate, strict=True):
        yield from ((f"{part.source}/{part.lang}", part.text) for part in parts if verdict == TRAIN)


def stream_sizes(batch: Batch, scratch: Path) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for stream, text in training_parts(batch, scratch):
        sizes[stream] += len(text.encode())
    return sizes


def draw_sample(batch: Batch, scratch: Path, rates: dict[str, float]) -> list[str]:
    rng = random.Random(batch.name)
    drawn = (tokenizing.draw(text, rates.get(stream, 0), rng) for stream, text in training_parts(batch, scratch))
    return list(chain.from_iterable(drawn))


def train_tokenizer(batches: list[Batch], scratch: Path, settings: Prepare, workers: Workers) -> tokenizing.Tokenizer:
    sizes = sum(workers.map(stream_sizes, ((batch, scratch) for batch in batches)), Counter[str]())
    rates = tokenizing.sampling_rates(sizes, settings.mix, settings.tokenizer_bytes)
    sample = list(chain.from_iterable(workers.map(draw_sample, ((batch, scratch, rates) for batch in batches))))
    print(f"training the tokenizer on {sum(len(piece.encode()) for piece in sample) / 1e6:.1f} MB")
    return tokenizing.train(sample, settings.vocab_size)


def make_tokenizer(batches: list[Batch], scratch: Path, settings: Prepare, workers: Workers) -> None:
    for name in ("clean", "train", "val"):
        (scratch / "out" / name).mkdir(parents=True, exist_ok=True)
    given = settings.tokenizer and tokenizing.load(settings.tokenizer)
    (given or train_tokenizer(batches, scratch, settings, workers)).save(scratch / "out")


# 4. Tokens and shards


@lru_cache(1)
def load_encoder(folder: Path) -> tokenizing.BulkEncoder:
    return tokenizing.BulkEncoder(tokenizing.load(folder))


def is_tokenized(file: Path) -> bool:
    return file.with_suffix(".tokens").exists()


def finish_batch(batch: Batch, scratch: Path, settings: Corpus) -> None:
    """Carries out the decisions. Stores tokens by split and stream, and JSON lines by split."""
    tally, kept, file = Tally(), [], scratch / batch.name
    repeats = np.fromfile(scratch / "repeats", bool, batch.paragraphs.sum(), offset=batch.first_paragraph)
    flags = np.split(repeats, np.cumsum(batch.paragraphs))
    for (origin, parts), verdict, repeated in zip(works_in(file), batch.fate, flags, strict=False):
        is_repeat = iter(repeated)
        for part in parts:
            if verdict < TRAIN:
                tally.drop("exact_duplicate" if verdict == DROPPED_EXACT else "near_duplicate", part, origin)
                continue
            spans = [span for span in removable_paragraphs(part) if next(is_repeat)] if repeated.any() else []
            if spans and (text := dedup.trimmed(part.text, spans)) != part.text:
                text = text if len(text.encode()) >= settings.min_bytes else ""
                tally.shorten("repeated_paragraph", part, text, origin, part.text.replace(text, "", 1).strip())
                part.text = text
            if part.text:
                kept.append(("val" if verdict == VAL else "train", part))
    encode = load_encoder(file.parent / "out")
    end = np.array([encode.tokenizer.end_of_text], np.uint32)
    tokens: dict[tuple[str, str], list[np.ndarray]] = {}
    lines: dict[str, list[str]] = {}
    for (split, part), ids in zip(kept, encode([part.text for _, part in kept]), strict=True):
        tokens.setdefault((split, f"{part.source}/{part.lang}"), []).extend((ids, end))
        lines.setdefault(split, []).append(json.dumps(vars(part), ensure_ascii=False) + "\n")
        tally.keep(part, split, len(ids) + 1)
    arrays = {key: np.concatenate(parts).astype(shards.dtype_for(encode.tokenizer)) for key, parts in tokens.items()}
    store(
        file.with_suffix(".tokens"), (arrays, {split: "".join(rows).encode() for split, rows in lines.items()}, tally)
    )
    file.unlink()


def assemble(source: str, files: list[Path], scratch: Path, settings: Corpus) -> None:
    """Joins one source's batches, in order, into its shards and clean files. The disk never holds it all twice."""
    out, progress = scratch / "out", scratch / f"{source}.progress"
    done, sizes, written, tally = 0, dict[str, int](), Counter[tuple[str, str]](), Tally()
    if progress.exists():
        done, sizes, written, tally = fetch(progress)

    def outputs() -> dict[str, Path]:
        return {path.relative_to(out).as_posix(): path for path in sorted(out.glob(f"*/{source}.*"))}

    for name, path in outputs().items():  # a run that was killed here wrote past its last record
        os.truncate(path, sizes.get(name, 0))
    for start in range(done, len(files), ASSEMBLED_AT_ONCE):
        group = files[start : start + ASSEMBLED_AT_ONCE]
        for tokens, lines, counted in map(fetch, group):
            for (split, stream), ids in tokens.items():
                shards.append_tokens(out / split, stream, ids, written[split, stream], settings.shard_tokens)
                written[split, stream] += len(ids)
            for split, text in lines.items():
                with open(out / "clean" / f"{source}{'.val' if split == 'val' else ''}.jsonl", "ab") as clean:
                    clean.write(text)
            tally.add(counted)
        for name, path in outputs().items():
            if path.stat().st_size != sizes.get(name):
                flush(path)
                sizes[name] = path.stat().st_size
        store(progress, (start + len(group), sizes, written, tally))
        for file in group:
            file.with_suffix(".text").unlink(missing_ok=True)  # left by a kill just after it was tokenized
            file.unlink()
    listed = {key: shards.listing(out / key[0], key[1], count, settings.shard_tokens) for key, count in written.items()}
    clean_hashes = {path.name: sha256(path) for path in outputs().values() if path.suffix == ".jsonl"}
    store(scratch / f"{source}.source", (listed, clean_hashes, tally))


def describe(names: list[str], tally: Tally, scratch: Path, settings: Prepare, recipe: dict[str, Any]) -> None:
    out, tokenizer = scratch / "out", tokenizing.load(scratch / "out")
    manifest: dict[str, Any] = {"format_version": shards.FORMAT_VERSION, "recipe": recipe}
    manifest |= {"train": {}, "val": {}, "clean": {}}
    for listed, clean_hashes, counted in (fetch(scratch / f"{source}.source") for source in names):
        tally.add(counted)
        manifest["clean"] |= clean_hashes
        for (split, stream), files in sorted(listed.items()):
            manifest[split][stream] = files
    shards.name_shards(out, manifest)
    manifest |= {"tokenizer": tokenizer.fingerprint, "dtype": shards.dtype_for(tokenizer)}
    write_json(out / "manifest.json", manifest | {"contaminated_items": sorted(tally.found)})
    summary, text = report.write(tally, settings, shards.streams_in(out, manifest, "train"))
    write_text(out / "report.md", text)
    print(summary)


@dataclass
class Job:
    inputs: list[Input]
    unread: sources.Unread
    recipe: dict[str, Any]
    scratch: Path


def build(job: Job, settings: Prepare, world: Any) -> None:
    """Runs every stage that is not done yet. The result is in scratch/out."""
    inputs, scratch = job.inputs, job.scratch
    chunks, decided, out = chunks_of(inputs, settings.preview), scratch / "decided", scratch / "out"
    with Workers(settings.workers, world.per_node, small=sum(file.size for file in inputs) < BATCH_CHARS) as workers:

        def run_all(function: Any, jobs: Any) -> None:
            for _ in workers.map(function, jobs):
                pass
            world.any(False)  # waits for the other ranks

        if not world.from_first(decided.exists):
            run_all(refine_batch, refine_jobs(chunks, scratch, settings, world))
            world.from_first(lambda: store(decided, decide(chunks, scratch, settings)))
        batches, tally = fetch(decided)
        tally.unread += job.unread

        if not world.from_first((out / "tokenizer_config.json").exists):
            world.from_first(lambda: make_tokenizer(batches, scratch, settings, workers))
        files = {name: [scratch / b.name for b in group] for name, group in groupby(batches, lambda b: b.source)}
        waiting = world.from_first(lambda: [name for name in files if not (scratch / f"{name}.source").exists()])
        own = [batch for batch in batches[world.rank :: world.size] if batch.source in waiting]
        own = [batch for batch in own if (scratch / batch.name).exists() and not is_tokenized(scratch / batch.name)]
        progress = tqdm(own, desc="tokenizing", unit="batch", disable=bool(world.rank) or None)
        run_all(finish_batch, ((batch, scratch, settings) for batch in progress))
        tokens = {
            name: [file.with_suffix(".tokens") for file in files[name]] for name in waiting[world.rank :: world.size]
        }
        run_all(assemble, ((name, own_files, scratch, settings) for name, own_files in tokens.items()))
    world.from_first(lambda: describe(list(files), tally, scratch, settings, job.recipe))


def check_settings(inputs: list[Input], settings: Prepare) -> None:
    """Finds mistakes before the hours of work, not after."""
    rules = [rule.__name__ for rule in (*filters.PROSE_RULES, *filters.CODE_RULES)]
    stages, codes = (
        list(dict.fromkeys([*STAGES, *cleaning.CLEANERS, *rules])),
        sorted(set(natural_languages().values())),
    )
    for key, known in (("skip", stages), ("languages", codes)):
        for name in set(getattr(settings, key)) - set(known):
            raise UserError(f"{key} names {name}.{suggestion(name, known)} Known: {', '.join(known)}.")
    languages = codes if "language" in settings.skip else settings.languages
    possible = {f"{source}/{lang}": 1 for source in {file.source for file in inputs} for lang in [*languages, "code"]}
    for mix in (settings.mix, settings.anneal_mix):
        shares(mix, possible)


def size_table(inputs: list[Input]) -> str:
    missing, rows = set(sources.to_download(inputs)), []
    for source, files in [
        *((name, list(files)) for name, files in groupby(inputs, lambda f: f.source)),
        ("all", inputs),
    ]:
        text = sum(map(sources.text_bytes, files))
        sizes = sum(f.size for f in files), sum(f.size for f in files if f in missing), text, sources.PREPARED * text
        rows.append([source, len(files), *(f"{size / 1e9:,.3f}" for size in sizes)])
    return table(["source", "files", "GB", "to download", "text (est.)", "prepared (est.)"], rows)


def scratch_for(folder: Path, recipe: dict[str, Any], overwrite: bool) -> Path:
    """Each recipe has its own. Work for another may have taken hours, so it stays until the user says otherwise."""
    scratch = beside(folder, "work") / digest(recipe)[:16]
    for other in sorted(set(scratch.parent.glob("*")) - {scratch}):
        if overwrite:
            shutil.rmtree(other)
            continue
        known = (other / "recipe.json").exists()
        changed = recipes.changes(read_json(other / "recipe.json"), recipe) if known else "onebee's version"
        print(f"{other} holds unfinished work. What changed since: {changed}. Undo that to resume it, or delete it.")
    if (scratch / "out").exists():
        print(f"resuming from {scratch}")
    else:
        shutil.rmtree(scratch, ignore_errors=True)  # its result was published
        (scratch / "out").mkdir(parents=True)
        write_json(scratch / "recipe.json", recipe)
    return scratch


def preview_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}-preview.md")


def start(settings: Prepare, folder: Path, stack: ExitStack) -> Job | None:
    """On the first rank: what to do, unless there is nothing."""
    temporary, unread = Path(stack.enter_context(tempfile.TemporaryDirectory())), sources.Unread()
    inputs = sources.find(settings.input, settings.exclude, unread) if settings.input else sources.built_in(temporary)
    sources.say_unread(unread)
    check_settings(inputs, settings)
    if settings.dry_run:
        print(size_table(inputs))
        return None
    given = tokenizing.load(settings.tokenizer) if settings.tokenizer else None
    if settings.preview:
        check_file(preview_of(folder), [file.path for file in inputs])
        return Job(inputs, unread, {}, temporary)
    recipes.check_replaceable(folder, inputs, settings)
    stack.enter_context(locked(beside(folder, "lock"), folder))
    if sources.to_download(inputs):
        print(size_table(inputs))
    inputs = sources.download(inputs, folder)
    recipe = recipes.of(inputs, given, settings)
    if recipes.is_current(folder, recipe, settings.overwrite):
        print(f"{report.plan_text(settings, shards.open_prepared(folder).train)}\n{settings.data} is up to date")
        return None
    return Job(inputs, unread, recipe, scratch_for(folder, recipe, settings.overwrite))


def finish(job: Job, folder: Path, settings: Prepare) -> None:
    if settings.preview:
        write_text(preview_of(folder), (job.scratch / "out/report.md").read_text(encoding="utf-8"))
        print(f"wrote {preview_of(folder)}")
        return
    recipes.check_replaceable(folder, job.inputs, settings)  # again: hours may have passed
    publish(job.scratch / "out", folder)
    shutil.rmtree(job.scratch)
    with suppress(OSError):  # it may hold another recipe's work
        job.scratch.parent.rmdir()
    print(f"wrote {settings.data}; read {Path(settings.data, 'report.md')} before training")


def main() -> None:
    settings = config.parse(Prepare, __doc__)
    folder = Path(settings.data).resolve()
    with ranks() as world, ExitStack() as stack:
        if job := world.from_first(lambda: start(settings, folder, stack)):
            build(job, settings, world)
            world.from_first(lambda: finish(job, folder, settings))


if __name__ == "__main__":
    with plain_errors():
        main()
