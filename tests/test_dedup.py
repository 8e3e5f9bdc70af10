import random
import re
import tracemalloc

import numpy as np
import pytest
from datasketch import MinHash
from helpers import CHINESE, ENGLISH, words

import prepare
from config.settings import CorpusConfig
from support import contamination, paragraphs
from support.jobs import Batch
from support.ngrams import ngram_hashes


def shingles(text):
    """The shortest runs of five words' worth, of which a Chinese character or an operator is half."""
    units, runs = re.findall(r"[\u4e00-\u9fff=+-]|[a-z0-9]+", text.lower()), set()
    halves = [2 if unit.isascii() and unit.isalnum() else 1 for unit in units]
    for start in range(len(units)):
        end = next((end for end in range(start + 5, start + 11) if sum(halves[start:end]) >= 10), None)
        if end:
            runs.add(" ".join(units[start:end]))
    return runs


def jaccard(a, b):
    a, b = shingles(a), shingles(b)
    return len(a & b) / len(a | b)


def planted(kind, similarity, count, rng):
    for _ in range(count):
        units = words(kind, rng.choice([80, 300, 1500]), rng)
        changed = round((len(units) - (9 if kind == "zh" else 4)) * (1 - similarity) / (1 + similarity))
        yield "".join(units), "".join(units[:-changed] + words(kind, changed, rng))


def originals(texts):
    return prepare.near_duplicates(prepare.minhash(texts), np.arange(len(texts)), 0.8)


def test_vectorised_shingles_are_the_plain_ones():
    texts = [ENGLISH, "", CHINESE[0], "mixed中文and English的Text 4+2 = six again, twice", ENGLISH.upper()]
    hashes, owners = ngram_hashes(texts, 5)
    sets = [set(hashes[owners == row].tolist()) for row in range(len(texts))]
    assert list(map(len, sets)) == [len(shingles(text)) for text in texts] and sets[0] == sets[4]


@pytest.mark.parametrize("kind", ["zh", "en", "code"])
@pytest.mark.parametrize(("similarity", "least", "most"), [(0.9, 0.99, 1), (0.6, 0, 0.01)])
def test_planted_pairs_against_exact_jaccard(kind, similarity, least, most):
    pairs = list(planted(kind, similarity, 200, random.Random(0)))
    assert all(abs(jaccard(*pair) - similarity) < 0.05 for pair in pairs)
    original, _ = originals([text for pair in pairs for text in pair])
    assert least <= (original[1::2] == np.arange(0, 400, 2)).mean() <= most
    assert (original[::2] == np.arange(0, 400, 2)).all()


def test_the_estimate_is_as_good_as_datasketchs():
    ours, theirs = [], []
    for pair in planted("en", 0.7, 150, random.Random(1)):
        first, second = prepare.minhash(pair)
        sketches = MinHash.bulk([[shingle.encode() for shingle in shingles(text)] for text in pair], num_perm=128)
        ours.append((first == second).mean() - jaccard(*pair))
        theirs.append(sketches[0].jaccard(sketches[1]) - jaccard(*pair))
    assert abs(np.mean(ours)) < 0.01 and np.std(ours) < 1.25 * np.std(theirs)


def test_a_chain_of_edits_does_not_remove_unlike_texts():
    units = words("en", 3000, random.Random(2))
    texts = ["".join(units[start : start + 1000]) for start in range(0, 2000, 40)]
    original, related = originals(texts)
    assert min(jaccard(text, texts[kept]) for text, kept in zip(texts, original, strict=True)) > 0.68
    assert related[np.unique(original)].mean() > 0.7


def test_short_texts_do_not_match_each_other():
    original, related = originals(["", "!!!", "hi", "你好", "one two", "???"])
    assert original.tolist() == list(range(6)) and not related.any()


def test_only_paragraphs_at_an_end_can_go():
    def left(*parts):
        text = "\n\n".join(parts)
        repeats = [(start, end) for start, end in paragraphs.edge_paragraphs(text) if ENGLISH in text[start:end]]
        return paragraphs.trimmed(text, repeats).split("\n\n")

    own = CHINESE[0].partition("\n")[0]
    assert left(ENGLISH, ENGLISH, own, ENGLISH) == [own]
    for parts in [
        (own, ENGLISH, own),
        (own, f"2. {ENGLISH}"),
        (own, "He wrote:", ENGLISH),
        (own, f"    {ENGLISH}"),
        (own, "```\ncode", f"{ENGLISH}\n```"),
        (f"{ENGLISH} It went like this:", own),
    ]:
        assert left(*parts) == list(parts)


@pytest.mark.parametrize("kind", ["zh", "en"])
def test_a_planted_item_is_found_in_any_format_and_a_phrase_of_it_is_not(kind):
    rng, size = random.Random(0), 2 if kind == "zh" else 1  # as much text in both

    def text(count):
        return "".join(words(kind, size * count, rng))

    stock = text(7)
    items = [[stock + text(rng.randint(3, 30)), *(text(rng.randint(1, 6)) for _ in range(4))] for _ in range(100)]
    items += [[text(3), *(text(2) for _ in range(4))] for _ in range(20)]
    index, leaks, harmless = contamination.build_index(items, [""] * len(items)), [], [text(40) + stock + text(40)]
    for question, *choices in items:
        label = rng.choice(["\n{}. ", "（{}）", " {}、"])
        listed = "".join(label.format(letter) + c for letter, c in zip("ABCD", rng.sample(choices, 4), strict=True))
        leaks.append(f"{text(50)}\n7. {question.upper().replace('，', ' ')}{listed}\n{text(50)}")
        harmless += [text(30) + question[: len(question) // 2] + text(30), text(30) + choices[0] + text(30)]
    assert contamination.overlaps(index, leaks) == {number: {number} for number in range(len(items))}
    assert contamination.overlaps(index, harmless) == {}


def test_a_long_question_or_half_a_passage_is_a_leak_alone():
    rng = random.Random(0)
    passage = words("en", 200, rng)
    index = contamination.build_index([[ENGLISH, "Soup"], ["Who is meant?", "".join(passage)]], ["", ""])
    texts = [ENGLISH, "".join(passage[50:170]), "".join(passage[:30]), "Who is meant?"]
    assert contamination.overlaps(index, texts) == {0: {0}, 1: {1}}


def test_deciding_takes_under_300_bytes_a_document(tmp_path):
    def peak(count):
        rng = np.random.default_rng(0)
        table = rng.integers(2**16, size=(count // 10, 128), dtype=np.uint16).repeat(10, axis=0)  # clusters of ten
        table[np.arange(count), rng.integers(128, size=count)] += 1
        table.tofile(tmp_path / "signatures")
        rng.integers(2**63, size=count, dtype=np.uint64).tofile(tmp_path / "paragraphs")
        tracemalloc.start()
        summary = np.ones(count, prepare.SUMMARY)
        summary["hash"] = np.arange(count)
        original = prepare.deduplicate_and_split(
            summary, [Batch("s", "", slice(0, count), 0)], tmp_path, CorpusConfig()
        )
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(np.unique(original)) == count // 10
        return used

    prepare.banding(0.8)
    assert (peak(40_000) - peak(20_000)) / 20_000 < 300
