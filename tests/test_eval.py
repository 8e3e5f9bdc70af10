import io
import math
import random

import numpy as np
import pytest
import torch
import transformers
from helpers import CASES, CHINESE, ENGLISH, NAMES, TINY, curve, evaluate, refused, run, write_jsonl

import eval
from support import model_files, run_folder, scoring
from support.markup import printable


def test_ppl_agrees_with_transformers(trained, tmp_path):
    texts = [ENGLISH[:60], CHINESE[0][:15], ENGLISH[:30], "a"]
    result = evaluate(
        tmp_path, "ppl", trained, "--data", write_jsonl(tmp_path / "t.jsonl", [{"text": t} for t in texts])
    )
    reference = transformers.AutoModelForCausalLM.from_pretrained(trained / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained / "model")
    rows = [torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(text)]]) for text in texts]
    counts = [row.size(1) - 1 for row in rows]
    nats = sum(reference(row, labels=row).loss.item() * count for row, count in zip(rows, counts, strict=True))
    assert result["tokens"] == sum(counts) and result["ppl"] == pytest.approx(math.exp(nats / sum(counts)), rel=1e-5)
    assert result["bpb"] == pytest.approx(nats / math.log(2) / len("".join(texts).encode()), rel=1e-5)
    assert result["by_language"]["zh"]["tokens"] == counts[1]


@pytest.mark.parametrize("size", [1, 2, 9, 10, 13, 50])
def test_windows_score_every_token_once_with_context(size):
    windows = list(scoring.windows(list(range(size)), 8))
    assert [token for ids, count in windows for token in ids[-count:]] == list(range(1, size))
    assert len(windows) == (size > 1) + math.ceil(max(0, size - 9) / 4)
    assert all(len(ids) == 9 and count <= 4 for ids, count in windows[1:])


def test_shared_beginnings_change_no_score(trained):
    model, rng = model_files.load_model(trained)[0], random.Random(0)
    sequences = [[7] * rng.choice([1, 30]) + rng.choices(range(3), k=rng.randint(1, 30)) for _ in range(80)]
    requests = [(ids, rng.randint(1, len(ids) - 1)) for ids in [*sequences, sequences[0]]]
    expected = [
        model(torch.tensor([ids[:-1]]))[0, -count:].log_softmax(-1)[range(count), ids[-count:]].sum()
        for ids, count in requests
    ]
    np.testing.assert_allclose(scoring.score(model, requests)[0], expected, atol=1e-4)
    assert sum(len(tree.tokens) for tree in scoring.trees(requests, 384)) < 0.6 * sum(map(len, sequences))


def test_several_models_on_their_own_validation_data(trained, tmp_path, capsys):
    early = run_folder.checkpoint_path(trained, 10)
    results = evaluate(tmp_path, "ppl", early, trained)["models"]
    assert results[str(early)]["bpb"] > results[str(trained)]["bpb"] and "source code" in capsys.readouterr().out


def test_nothing_to_score_is_no_score(trained, tmp_path):
    (tmp_path / "empty.jsonl").touch()
    assert "no text" in refused("eval", "ppl", trained, "--data", tmp_path / "empty.jsonl")
    assert "neither a folder" in refused("eval", "sample", tmp_path / "none")


def test_samples_repeat_with_the_seed(trained, tmp_path):
    first, second = (
        evaluate(tmp_path, "sample", trained, "--prompts", "def", "中", "--max_new_tokens", 9) for _ in "12"
    )
    assert first == second and [row["prompt"] for row in first["samples"]] == ["def", "中"]


def test_curves_overlay_runs(trained, tmp_path, capsys):
    run("eval", "curves", trained, trained / ".." / "run", "--picture", tmp_path / "c.png")
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")


def test_recital_is_measured_on_training_and_held_out_text(tmp_path, data):
    texts = [f"{number} {ENGLISH}" for number in range(30)]
    options = ["--skip", "near_duplicate", "repeated_paragraph", "--tokenizer", data, "--workers", 1]
    run(
        "prepare",
        "--input",
        write_jsonl(tmp_path / "t.jsonl", [{"text": t} for t in texts]),
        "--data",
        tmp_path / "d",
        *options,
    )
    run(
        "train",
        *TINY,
        "--data",
        tmp_path / "d",
        "--out_dir",
        tmp_path / "r",
        "--total_tokens",
        70_000,
        "--max_epochs",
        99,
        "--lr",
        0.02,
    )
    options = ["sample", tmp_path / "r", "--prompts", "a", "--max_new_tokens", 1, "--train_data"]
    assert evaluate(tmp_path, *options, tmp_path / "d")["memorisation"]["train"]["recited"] > 0.8
    assert {part["recited"] for part in evaluate(tmp_path, *options, data)["memorisation"].values()} == {0}


def test_chat_streams_keeps_history_and_survives_a_full_context(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"forgotten\n/clear\n你好\n\n{ENGLISH}\nagain\nmore\n"))
    messages = evaluate(tmp_path, "chat", trained, "--max_new_tokens", 12, "--system", "S")["messages"]
    printed = capsys.readouterr().out
    assert [message["content"] for message in messages[1::2]] == ["你好", "again", "more"] and "Shorten it" in printed
    assert all(printable(message["content"]) in printed for message in messages[2::2])


def test_a_chat_file_is_scored_on_its_answers_as_validation_is(tuning_flags, chats, tmp_path):
    val = write_jsonl(tmp_path / "val.jsonl", [{"question": f"{word}?", "answer": f"The {word}"} for word in NAMES])
    run("finetune", *tuning_flags, "--val_data", val)
    result = evaluate(tmp_path, "ppl", tmp_path / "run", "--data", val)
    assert result["loss"] == pytest.approx(curve(tmp_path / "run", "val_loss")[-1][0], abs=1e-5)
    result = evaluate(tmp_path, "sample", tmp_path / "run", "--data", val, "--train_data", chats, "--max_new_tokens", 2)
    assert [row["prompt"] for row in result["samples"]] == [f"{word}?" for word in NAMES]
    assert result["memorisation"]["train"]["n"] == 60


def test_one_prompt_a_record_and_no_figure_from_nothing(trained, tmp_path):
    files = [CASES / "scoring/prompts_text.jsonl", CASES / "scoring/prompts_prompt.jsonl"]
    result = evaluate(tmp_path, "sample", trained, "--data", *files, "--train_data", files[0], "--max_new_tokens", 2)
    assert [row["prompt"] for row in result["samples"]] == ["Once upon", "Hello", "Once upon"]
    assert result["memorisation"]["train"]["recited"] is None


def test_two_models_get_a_paired_difference_which_the_card_takes(trained, tmp_path):
    texts = [ENGLISH[start:][:40] for start in range(0, 160, 20)]
    data, early = (
        write_jsonl(tmp_path / "t.jsonl", [{"text": text} for text in texts]),
        run_folder.checkpoint_path(trained, 30),
    )
    before, after = evaluate(tmp_path, "ppl", early, trained, "--data", data)["models"].values()
    first, second = (eval.document_losses(*model_files.load_model(name), texts, 64)[:, 0] for name in (early, trained))
    changes = (second - first) / math.log(2) / 40  # the texts are equally long, so it is the textbook's error
    assert after["difference"]["bpb"] == pytest.approx(after["bpb"] - before["bpb"])
    assert after["difference"]["bpb_stderr"] == pytest.approx(changes.std(ddof=1) / math.sqrt(len(texts)))
    run("export", trained, tmp_path / "out", "--results", tmp_path / "out.json", "--license", "My Own Terms")
    card = (tmp_path / "out/README.md").read_text("utf-8")
    assert f"{after['difference']['bpb']:+.4f} ±" in card
    assert 'license: "other"\nlicense_name: "my-own-terms"' in card
