"""What prepare.py's stages keep and drop on real text.

python bench/quality.py CORPUS

CORPUS is a folder of .jsonl.gz files whose names begin with zh_, en_, code_, html_ or other_. HTML records
with an `article_body` are scored against it.
"""

import ast
import gzip
import json
import random
import re
import sys
from collections import Counter
from pathlib import Path

import common  # noqa: F401
import numpy as np

import cleaning
import dedup
import prepare
from config.settings import Corpus
from documents import Document, suffix_of
from markup import table
from report import Tally

WORD = re.compile(r"[\u4e00-\u9fff]|[^\W_\u4e00-\u9fff]+")
GENERATED = re.compile(r"(?i)generated (?:by|from)|automatically generated|auto-generated")


def grams(text, n):
    words = WORD.findall(text.lower())
    return Counter(zip(*(words[shift:] for shift in range(n)), strict=False))


def refined(row, named=True):
    suffix = suffix_of(row.get("path", "")) if named else ""
    return prepare.refine(("", suffix, Document(row["text"], "")), Corpus(), Tally())


def surviving(rows, named=True):
    kept = sum(len(part.text.encode()) for row in rows for part in refined(row, named))
    return f"{kept / sum(len(row['text'].encode()) for row in rows):.1%}"


def parses(text):
    try:
        return bool(ast.parse(text))
    except SyntaxError:
        return False


def caught(texts, target, rng):
    """Plants edits in real text until the exact Jaccard similarity reaches the target."""
    pairs = []
    for text in (text[:6000] for text in rng.sample(texts, 300)):
        original, spans = set(grams(text, 5)), [match.span() for match in WORD.finditer(text)]
        edits, edited, similarity = rng.sample(spans, len(spans)), list(text), 1.0
        while edits and similarity > target + 0.005:
            for _ in range(max(1, int((similarity - target) * len(spans) / 15))):
                start, end = edits.pop()
                edited[start:end] = [f" x{rng.randrange(10**6)} "] + [""] * (end - start - 1)
            copy = set(grams("".join(edited), 5))
            similarity = len(original & copy) / len(original | copy)
        if abs(similarity - target) <= 0.01:
            pairs.append((text, "".join(edited)))
    original, _ = dedup.near_duplicates(dedup.signatures(sum(pairs, ())), np.arange(2 * len(pairs)), 0.8)
    return f"{(original[::2] == original[1::2]).mean():.1%} of {len(pairs)}"


def main():
    files = {
        path.name.split(".")[0]: list(map(json.loads, gzip.decompress(path.read_bytes()).splitlines()))
        for path in sorted(Path(sys.argv[1]).glob("*.jsonl.gz"))
    }

    def rows_of(start):
        return [row for name, rows in files.items() if name.startswith(start) for row in rows]

    written = [row for row in rows_of("code_") if not GENERATED.search(row["text"][:400])]
    python = [part.text for row in rows_of("code_") if row["path"].endswith(".py") for part in refined(row)]
    results = [
        ["Chinese bytes kept", surviving(rows_of("zh_"))],
        ["English bytes kept", surviving(rows_of("en_"))],
        [
            "least of any prose file",
            min(
                (surviving(files[name]) for name in files if name[:3] in ("zh_", "en_")),
                key=lambda share: float(share[:-1]),
            ),
        ],
        ["hand-written code bytes kept", surviving(written)],
        ["the same with file names hidden", surviving(written, named=False)],
        ["kept Python files that parse", f"{sum(map(parses, python))} of {len(python)}"],
        [
            "other-language documents kept",
            f"{sum(bool(refined(row)) for row in rows_of('other_'))} of {len(rows_of('other_'))}",
        ],
    ]
    for kind in ("zh_", "en_", "code_"):
        texts = [row["text"] for row in rows_of(kind) if len(row["text"]) > 1500]
        results += [[f"{kind[:-1]} pairs caught at {at}", caught(texts, at, random.Random(0))] for at in (0.9, 0.6)]
    scores = []
    for row in (row for row in rows_of("html_") if "article_body" in row):
        ours, truth = (
            grams(cleaning.clean_prose(cleaning.html_to_text(row["text"]), []), 4),
            grams(row["article_body"], 4),
        )
        scores.append([(ours & truth).total() / max(1, ours.total()), (ours & truth).total() / truth.total()])
    results.append(["HTML articles: precision, recall", "{:.3f}, {:.3f}".format(*np.mean(scores, axis=0))])
    found = total = 0
    for row in rows_of("html_zh"):
        body = Counter(
            re.findall("[\u4e00-\u9fff]", "".join(re.findall(r'(?s)<div class="para">(.*?)</div>', row["text"])))
        )
        found, total = (
            found + (body & Counter("".join(part.text for part in refined(row)))).total(),
            total + body.total(),
        )
    results.append(["Chinese characters of the manual's paragraphs kept", f"{found / total:.1%}"])
    print(table(["", "result"], results))


if __name__ == "__main__":
    main()
