"""Speed of prepare.py beside the plain recipe and datatrove, with a given tokenizer.

python bench/prepare.py CORPUS TOKENIZER.json              long documents and 1 kB ones, side by side
python bench/prepare.py CORPUS TOKENIZER.json --scale MB   prepare.py alone, on so much text

CORPUS is a folder of .jsonl.gz files with a `text` field. datatrove runs if it is installed.
"""

import argparse
import gzip
import importlib.util
import json
import random
import re
import string
import tempfile
import time
from pathlib import Path

from common import ROOT, measure

from support.markup import table


def plain(source, tokenizer_file, out):
    """What tutorials teach: Python-loop filters, MinHash.update per character 5-gram, encode per document."""
    import numpy as np
    from datasketch import MinHash, MinHashLSH
    from tokenizers import Tokenizer

    tokenizer, lsh = Tokenizer.from_file(tokenizer_file), MinHashLSH(0.8, 128)
    with open(source, encoding="utf-8") as lines, open(Path(out, "tokens.bin"), "wb") as shard:
        for number, line in enumerate(lines):
            text = re.sub(r"https?://\S+|<[^>]+>", "", json.loads(line)["text"])
            if len(text) < 50 or sum(not (c.isalnum() or c.isspace()) for c in text) > 0.5 * len(text):
                continue
            sketch, head = MinHash(128), text[:20_000]
            for gram in {head[i : i + 5] for i in range(len(head) - 4)}:
                sketch.update(gram.encode())
            if not lsh.query(sketch):
                lsh.insert(number, sketch)
                shard.write(np.array([*tokenizer.encode(text).ids, 0], np.uint16).tobytes())


def datatrove(source, tokenizer_file, out):
    """The stages that both have, less language identification, whose model datatrove would download."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline import dedup, filters, formatters, readers, tokens, writers

    bands = dedup.minhash.MinhashConfig(n_grams=5, num_buckets=16, hashes_per_bucket=8)
    stages = [
        [
            readers.JsonlReader(str(Path(source).parent), glob_pattern=Path(source).name),
            filters.GopherRepetitionFilter(),
            filters.GopherQualityFilter(),
            formatters.PIIFormatter(),
            writers.JsonlWriter(f"{out}/kept", compression=None),
            dedup.MinhashDedupSignature(f"{out}/signatures", bands),
        ],
        [dedup.MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets", config=bands)],
        [dedup.MinhashDedupCluster(f"{out}/buckets", f"{out}/remove", bands)],
        [
            readers.JsonlReader(f"{out}/kept"),
            dedup.MinhashDedupFilter(f"{out}/remove"),
            tokens.DocumentTokenizer(
                f"{out}/tokens", tokenizer_file, eos_token="<|endoftext|>", shuffle_documents=False
            ),
        ],
    ]
    for number, stage in enumerate(stages):
        LocalPipelineExecutor(stage, tasks=16 if number == 1 else 1, workers=1, logging_dir=f"{out}/{number}").run()


def corpus_rows(corpus):
    files = [path for path in sorted(corpus.glob("*.jsonl.gz")) if not path.name.startswith("html")]
    rows = [json.loads(line) for path in files for line in gzip.decompress(path.read_bytes()).splitlines()]
    random.Random(0).shuffle(rows)
    return rows


def cut_to_1kb(rows):
    for row in rows:
        piece = ""
        for line in row["text"].splitlines(keepends=True):
            piece += line
            if len(piece.encode()) >= 800:
                yield row | {"text": piece}
                piece = ""


def endless(rows):
    """Further copies have every fourth word marked, so they are no duplicates."""
    yield from rows
    for letter, han in zip(string.ascii_lowercase, "的一是不了在人有我他这个们中来上大为和国地到以说时要", strict=True):
        for row in rows:
            text = re.sub(r"((?:[A-Za-z]+[^A-Za-z]{1,40}){3}[A-Za-z]+)", rf"\1{letter}", row["text"])
            yield row | {"text": re.sub(r"([\u4e00-\u9fff]{4})", rf"\1{han}", text)}


def write(rows, path, megabytes):
    size = 0
    with open(path, "w", encoding="utf-8") as file:
        for row in rows:
            file.write(json.dumps({"text": row["text"], "path": row.get("path")}, ensure_ascii=False) + "\n")
            if (size := size + len(row["text"].encode())) >= megabytes * 1e6:
                break
    return size / 1e6


def ours(source, tokenizer_file, out):
    return measure(ROOT / "prepare.py", "--input", source, "--tokenizer", tokenizer_file, "--data", out)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("tokenizer")
    parser.add_argument("--scale", type=int, nargs="+")
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        function, warm = globals()[args.peer[0]], Path(args.peer[1], "warm")
        warm.mkdir(parents=True)
        (warm / "one.jsonl").write_text("".join(args.corpus.read_text("utf-8").splitlines(True)[:40]), "utf-8")
        function(str(warm / "one.jsonl"), args.tokenizer, str(warm))  # imports and models are not held against it
        started = time.process_time()
        function(str(args.corpus), args.tokenizer, args.peer[1])
        return print(time.process_time() - started)
    rows, results = corpus_rows(args.corpus), []
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "input.jsonl")
        if args.scale:
            for megabytes in args.scale:
                size, run = (
                    write(endless(rows), source, megabytes),
                    ours(source, args.tokenizer, f"{scratch}/{megabytes}"),
                )
                manifest = json.loads(Path(scratch, f"{megabytes}/manifest.json").read_text("utf-8"))
                count = sum(shard["tokens"] for shards in manifest["train"].values() for shard in shards)
                results.append([round(size), count, round(run.seconds), round(run.cpu_seconds), f"{run.peak_gib:.2f}"])
            return print(table(["MB", "tokens", "seconds", "CPU seconds", "largest process, GiB"], results))
        peers = ["plain", "datatrove"] if importlib.util.find_spec("datatrove") else ["plain"]
        random.Random(0).shuffle(pieces := list(cut_to_1kb(rows)))
        for label, documents in (("long", rows), ("1 kB", pieces)):
            speed = write(documents, source, 80) / ours(source, args.tokenizer, f"{scratch}/{label}").cpu_seconds
            results.append([label, "onebee", f"{speed:.2f}", ""])
            size = write(documents, source, 4)  # the peers' cost is linear, and they are slow
            for peer in peers:
                run = measure(__file__, source, args.tokenizer, "--peer", peer, f"{scratch}/{label} {peer}")
                theirs = size / float(run.output.splitlines()[-1])
                results.append([label, peer, f"{theirs:.2f}", f"{speed / theirs:.1f}"])
    print(table(["documents", "pipeline", "MB per CPU-second", "onebee's ratio"], results))


if __name__ == "__main__":
    main()
