import json
import random

import pytest
import tokenizers
from helpers import CHINESE, SMOLLM, refused, run, sample_documents

import tokenizer as tokenizing

PIECES = [
    "word",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "中文",
    "，",
    "。",
    "123",
    "'s",
    "'",
    "x²",
    "é",
    "e\u0301",
    "👍",
    "<|im_end|>",
    "\0",
]


@pytest.mark.parametrize("seed", range(5))
def test_any_text_comes_back_and_cutting_changes_no_id(data, seed):
    tokenizer, text = tokenizing.load_tokenizer(data), "".join(random.Random(seed).choices(PIECES, k=4000))
    ids = tokenizer.encode(text)
    assert ids == tokenizer.backend.encode(text).ids
    assert [index for piece in tokenizing.cut(text, 1) for index in tokenizer.encode(piece)] == ids
    assert tokenizer.decode(ids) == text and tokenizer.token_bytes[ids].sum() == len(text.encode())


@pytest.mark.parametrize("kind", ["ours", "qwen", "llama3", "smollm"])
def test_the_bulk_encoder_gives_the_same_ids(kind, data, monkeypatch):
    layout = tokenizing.load_tokenizer(SMOLLM if kind == "smollm" else data).layout
    if kind == "qwen":
        layout["normalizer"] = {"type": "NFC"}
    if kind == "llama3":
        layout["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = list(tokenizing.SPLIT_NAMES)[1]
        layout["model"]["ignore_merges"] = True
    backend = tokenizers.Tokenizer.from_str(json.dumps(layout))
    backend.add_tokens(["<think>"])
    monkeypatch.setattr(tokenizing, "BULK_CACHE_TOKENS", 1000)
    encode = tokenizing.BulkEncoder(tokenizing.Tokenizer(backend))
    assert bool(encode.supported) == (kind != "smollm")
    rng = random.Random(0)
    odd = ["".join(rng.choices([*PIECES, "<think>", "'S", "\x85", "\x1c"], k=50)) for _ in range(200)]
    for texts in (odd, *sample_documents().values()):
        assert [ids.tolist() for ids in encode(texts)] == encode.tokenizer.encode_batch(texts)


def test_control_tokens_are_inside_the_vocabulary_and_cannot_be_spelled(data):
    tokenizer = tokenizing.load_tokenizer(data)
    controls = {tokenizer.backend.token_to_id(token) for token in tokenizing.CONTROL_TOKENS}
    assert tokenizer.size == 700 and controls == {0, 1, 2, 3}
    assert not controls & set(tokenizer.encode("".join(tokenizing.CONTROL_TOKENS)))


def test_the_sample_is_bounded_and_follows_the_mix():
    texts = {"a/zh": "".join(CHINESE) * 50, "b/en": "".join(sample_documents()["en"]) * 30}
    sizes = {name: len(text.encode()) for name, text in texts.items()}
    rates = tokenizing.sampling_rates(sizes, {"zh": 3, "en": 1}, 1_000_000)
    drawn = [len("".join(tokenizing.draw(texts[name], rates[name], random.Random(0))).encode()) for name in texts]
    assert drawn == pytest.approx([750_000, 250_000], rel=0.15)
    assert max(map(len, tokenizing.bounded("字" * 10_000))) == 24


def test_train_and_check_commands(raw, tmp_path, capsys):
    path = tmp_path / "t.json"
    run("tokenizer", "train", path, "--input", raw, "--vocab_size", 500)
    run("tokenizer", "check", path, "--input", raw)
    printed = capsys.readouterr().out
    assert all(f"\n{start}" in printed for start in ("| zh ", "| en ", "| code ", "round trip exact"))
    assert "exists" in refused("tokenizer", "train", path, "--input", raw)
    lossy = tokenizers.Tokenizer.from_file(str(path))
    lossy.normalizer = tokenizers.normalizers.NFKC()
    lossy.save(str(path))
    assert "does not come back" in refused("tokenizer", "check", path, "--input", raw / "zh.jsonl")


def test_the_fingerprint_follows_behaviour_and_not_the_file(data):
    plain, reformatted, lossy = (tokenizing.load_tokenizer(data).backend for _ in range(3))
    reformatted.normalizer = tokenizers.normalizers.Sequence([])
    lossy.normalizer = tokenizers.normalizers.NFC()
    first, second, third = (tokenizing.Tokenizer(backend).fingerprint for backend in (plain, reformatted, lossy))
    assert first == second != third
