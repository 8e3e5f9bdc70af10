"""What prepare.py's stages keep, edit and drop on real text.

python bench/quality.py CORPUS ... [--exams PATH ...] [--sample FILE]

Each CORPUS is a folder of .jsonl.gz files. The summary takes the first folder's, by how their names begin: zh_, en_,
code_, html_ or other_. HTML records with an `article_body` are scored against it. --sample writes 100 edits in
context, drawn evenly from the kinds, for reading.
"""

import argparse
import ast
import random
import re
import sys
from collections import Counter, defaultdict
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
from common import ROOT

import prepare
from config.settings import CorpusConfig
from support import contamination, privacy, sources
from support.documents import read_documents, read_records
from support.markup import table
from support.pages import main_text
from support.report import Tally

sys.path.append(str(ROOT / "tests"))
import planted  # noqa: E402

WORD = re.compile(r"[\u4e00-\u9fff]|[^\W_\u4e00-\u9fff]+")
WORD_OR_OPERATOR = re.compile(WORD.pattern + r"|[-+*/%^=<>!&|~×÷−±≤≥≠]")
GENERATED = re.compile(r"(?i)generated (?:by|from)|automatically generated|auto-generated")
CHINESE_BOILERPLATE = re.compile("分享到|返回顶部|版权所有|相关推荐")
SETTINGS = CorpusConfig(text_field=["text", "raw_content"])


class Recorder(Tally):
    """Keeps every edit, where the report keeps two."""

    def __init__(self):
        super().__init__()
        self.seen = defaultdict(list)

    def edit(self, source, origin, kind, text, edit):
        before, after = text[max(0, edit.start - 70) : edit.start], text[edit.end : edit.end + 50]
        self.seen[kind].append((source, f"{before}⟦{text[edit.start : edit.end][:150]} → {edit.new}⟧{after}"))


def grams(text, n):
    words = WORD.findall(text.lower())
    return Counter(zip(*(words[shift:] for shift in range(n)), strict=False))


def shingles(text):
    """Runs of five words, of which a Chinese character or an operator is half."""
    units, runs = WORD_OR_OPERATOR.findall(text.lower()), set()
    halves = [1 if "\u4e00" <= unit[0] <= "\u9fff" or not unit[0].isalnum() else 2 for unit in units]
    end = size = 0
    for start in range(len(units)):
        while size < 10 and end < len(units):
            size, end = size + halves[end], end + 1
        if size >= 10:
            runs.add(tuple(units[start:end]))
        size -= halves[start]
    return runs


def size(texts):
    return sum(len(text.encode()) for text in texts)


def parses(text):
    try:
        return bool(ast.parse(text))
    except SyntaxError:
        return False


def caught(texts, target, rng):
    """Plants edits in real text until the exact Jaccard similarity reaches the target."""
    pairs = []
    for text in (text[:6000] for text in rng.sample(texts, 300)):
        original, spans = shingles(text), [match.span() for match in WORD.finditer(text)]
        edits, edited, similarity = rng.sample(spans, len(spans)), list(text), 1.0
        while edits and similarity > target + 0.005:
            for _ in range(max(1, int((similarity - target) * len(spans) / 25))):
                start, end = edits.pop()
                edited[start:end] = [f" x{rng.randrange(10**6)} "] + [""] * (end - start - 1)
            copy = shingles("".join(edited))
            similarity = len(original & copy) / len(original | copy)
        if abs(similarity - target) <= 0.01:
            pairs.append((text, "".join(edited)))
    original, _ = prepare.near_duplicates(prepare.minhash(sum(pairs, ())), np.arange(2 * len(pairs)), 0.8)
    return f"{(original[::2] == original[1::2]).mean():.1%} of {len(pairs)}"


def edit_table(refined, recorder):
    """Line endings, and white space at either end, are not counted as edits. A page's text is always extracted."""
    rows = []
    for name, pairs in refined.items():
        kept = [(raw.document.text.replace("\r\n", "\n"), parts) for raw, parts in pairs if parts]
        whole = [(text, parts[0]) for text, parts in kept if len(parts) == 1]
        same = f"{np.mean([text.strip() == part.strip() for text, part in whole]):.1%}" if whole else ""
        counts = {kind: sum(source == name for source, _ in edits) for kind, edits in sorted(recorder.seen.items())}
        listed = ", ".join(f"{kind} {count:,}" for kind, count in counts.items() if count)
        rows.append([name, len(pairs), len(kept), "" if name.startswith("html_") else same, listed])
    return table(["file", "documents", "kept", "byte for byte", "edits"], rows)


def masking_table(hosts):
    """Each value is put after the first paragraph of a real document, or after a real source file."""
    rng, rows = random.Random(0), []
    for kind in planted.KINDS:
        rows.append([kind])
        for setting in planted.SETTINGS:
            masked = 0
            for _ in range(1000):
                value, text, code = planted.planted(rng, kind, setting)
                before, _, after = rng.choice(hosts["prose"])[:3000].partition("\n\n")
                if code:
                    before, after = rng.choice(hosts["code"]), ""
                masked += value not in privacy.mask(f"{before}\n\n{text}\n\n{after}", code)
            rows[-1].append(f"{masked / 1000:.1%}")
    return table(["masked, of 1,000", *planted.SETTINGS], rows)


def reformatted(item, rng):
    """As exam sites print a question: numbered, with labelled choices in any order, and other punctuation."""
    question, *choices = (field for field in item if field not in tuple("ABCDE"))
    label, gap = rng.choice(["{}. ", "（{}）", "{}、", "({}) "]), rng.choice(["\n", " ", "  "])
    choices = rng.sample(choices, len(choices)) if rng.random() < 0.5 else choices
    listed = gap.join(label.format(letter) + choice for letter, choice in zip("ABCDE", choices, strict=False))
    return f"{rng.randint(1, 50)}. {question.replace('，', ', ')}（ ）\n{listed}\n答案：{rng.choice('ABCD')}"


def contamination_rows(paths, refined):
    index, rng = contamination.load_index(tuple(paths)), random.Random(0)
    hosts = [text for pairs in refined.values() for _, parts in pairs for text in parts if len(text) > 1000]
    items = list(contamination.read_items(paths).values())
    texts = [
        f"{host[:500]}\n{reformatted(item, rng)}\n{host[500:1000]}" for item in items for host in [rng.choice(hosts)]
    ]
    found = contamination.overlaps(index, texts)
    planted_found = sum(number in found.get(number, ()) for number in range(len(items)))
    yield ["planted exam items found", f"{planted_found} of {len(items)}; {index.too_short} are too short to find"]
    for name, pairs in refined.items():
        texts = [text for _, parts in pairs for text in parts]
        if dropped := [texts[row] for row in contamination.overlaps(index, texts)]:
            yield [f"{name}: dropped as contaminated", f"{len(dropped)} documents, {size(dropped) / size(texts):.1%}"]


def page_rows(files):
    records = {name: [row for _, row in read_records(file.path, [])] for name, file in files.items() if "html_" in name}
    scores, found, total = [], 0, 0
    for row in chain(*records.values()):
        if "article_body" in row:
            ours, truth = grams(main_text(row["text"]), 4), grams(row["article_body"], 4)
            scores.append([(ours & truth).total() / max(1, ours.total()), (ours & truth).total() / truth.total()])
        if paragraphs := re.findall(r'(?s)<div class="para">(.*?)</div>', row["text"]):
            body = Counter(re.findall("[\u4e00-\u9fff]", "".join(paragraphs)))
            found, total = found + (body & Counter(main_text(row["text"]))).total(), total + body.total()
    yield ["HTML articles: precision, recall", "{:.3f}, {:.3f}".format(*np.mean(scores, axis=0))]
    yield ["Chinese characters of the manual's paragraphs kept", f"{found / total:.1%}"]
    if news := [main_text(row["text"]) for row in records.get("html_zh_news", [])]:
        articles, littered = (
            sum(len(text) > 200 for text in news),
            sum(map(bool, map(CHINESE_BOILERPLATE.search, news))),
        )
        yield ["Chinese news pages with an article; with boilerplate", f"{articles} of {len(news)}; {littered}"]


def summary_rows(refined):
    def pairs_of(start):
        return [pair for name, pairs in refined.items() if name.startswith(start) for pair in pairs]

    def surviving(pairs):
        return size(chain(*(parts for _, parts in pairs))) / size(raw.document.text for raw, _ in pairs)

    written = [(raw, parts) for raw, parts in pairs_of("code_") if not GENERATED.search(raw.document.text[:400])]
    unnamed = [(raw, message_texts(raw._replace(kind=""), Tally())) for raw, _ in written]
    python = [text for _, parts in pairs_of("code_python") for text in parts]
    least = min(surviving(pairs) for name, pairs in refined.items() if name[:3] in ("zh_", "en_"))
    yield ["Chinese bytes kept", f"{surviving(pairs_of('zh_')):.1%}"]
    yield ["English bytes kept", f"{surviving(pairs_of('en_')):.1%}"]
    yield ["least of any prose file", f"{least:.1%}"]
    yield ["hand-written code bytes kept", f"{surviving(written):.1%}"]
    yield ["the same with file names hidden", f"{surviving(unnamed):.1%}"]
    yield ["kept Python files that parse", f"{sum(map(parses, python))} of {len(python)}"]
    others = [bool(parts) for _, parts in pairs_of("other_")]
    yield ["other-language documents kept", f"{sum(others)} of {len(others)}"]
    for kind in ("zh_", "en_", "code_"):
        texts = [raw.document.text for raw, _ in pairs_of(kind) if len(raw.document.text) > 1500]
        yield from ([f"{kind[:-1]} pairs caught at {at}", caught(texts, at, random.Random(0))] for at in (0.9, 0.6))


def message_texts(raw, tally):
    return [part.text for part in prepare.refine(raw, SETTINGS, tally)]


def write_sample(path, recorder):
    rng = random.Random(0)
    shuffled = [
        [(kind, *edit) for edit in rng.sample(edits, len(edits))] for kind, edits in sorted(recorder.seen.items())
    ]
    chosen = list(filter(None, chain(*zip_longest(*shuffled))))[:100]
    Path(path).write_text("".join(f"{kind} {source} {text!r}\n" for kind, source, text in sorted(chosen)), "utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", nargs="+")
    parser.add_argument("--exams", nargs="*")
    parser.add_argument("--sample")
    args = parser.parse_args()
    files = {file.source: file for file in sources.find([f"{folder}/*.jsonl.gz" for folder in args.corpus])}
    recorder = Recorder()
    refined = {
        name: [(raw, message_texts(raw, recorder)) for raw in read_documents(file, SETTINGS)]
        for name, file in files.items()
    }
    print(edit_table(refined, recorder), end="\n\n", flush=True)
    if args.sample:
        write_sample(args.sample, recorder)
    first = {name: pairs for name, pairs in refined.items() if Path(files[name].name).parent == Path(args.corpus[0])}
    texts = {
        kind: [t for name in first if name.startswith(kind) for _, parts in first[name] for t in parts]
        for kind in ("zh_", "en_", "code_")
    }
    print(masking_table({"prose": texts["zh_"] + texts["en_"], "code": texts["code_"]}), end="\n\n", flush=True)
    exams = contamination_rows(args.exams, refined) if args.exams else ()
    print(table(["", "result"], [*summary_rows(first), *page_rows(files), *exams]))


if __name__ == "__main__":
    main()
