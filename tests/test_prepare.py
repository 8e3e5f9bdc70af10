import contextlib
import json
import os
import random
import shutil
import subprocess
import time

import numpy as np
import pytest
from helpers import CHINESE, ENGLISH, command, contents, read_jsonl, refused, run, shell, words, write_jsonl

import prepare
import tokenizer as tokenizing


def flags(data, out, *inputs):
    return ["--tokenizer", data, "--workers", 1, "--data", out, "--input", *inputs]


def texts(out, pattern="*.jsonl"):
    return [row["text"] for path in sorted(out.glob(f"clean/{pattern}")) for row in read_jsonl(path)]


def made_up(count, size, seed):
    rng = random.Random(seed)
    return ["".join(words("zh", size, rng)) for _ in range(count)]


def test_shards_hold_exactly_the_clean_documents(data):
    manifest, tokenizer = json.loads((data / "manifest.json").read_text()), tokenizing.load_tokenizer(data)
    assert max(shard["tokens"] for shards in manifest["train"].values() for shard in shards) == 20_000
    for split, suffix in (("train", ".jsonl"), ("val", ".val.jsonl")):
        assert {name.split("/")[0] for name in manifest[split]} == {"zh", "en", "code"}
        for name, shards in manifest[split].items():
            source, lang = name.split("/")
            rows = [row for row in read_jsonl(data / "clean" / f"{source}{suffix}") if row["lang"] == lang]
            ids = np.concatenate([np.fromfile(data / shard["file"], "<u2") for shard in shards])
            assert tokenizer.decode(ids.tolist()) == "".join(row["text"] + "<|endoftext|>" for row in rows)
            assert set(rows[0]) == {"text", "source", "lang", "url_hash"}


def test_any_number_of_workers_gives_the_same_bytes(raw, data, tmp_path):
    shell(
        "prepare",
        "--input",
        raw,
        "--data",
        tmp_path / "d",
        "--vocab_size",
        700,
        "--workers",
        2,
        "--shard_tokens",
        20_000,
    )
    assert contents(tmp_path / "d") == contents(data)


def test_the_preferred_source_keeps_its_copy(data, tmp_path):
    originals = made_up(3, 400, 0)
    write_jsonl(tmp_path / "z_best.jsonl", [{"text": text} for text in [*originals, f"{ENGLISH}\n\n{CHINESE[0]}"]])
    copies = [originals[0], originals[1][:-5] + "不同的结尾", f"{CHINESE[1]}\n\n{ENGLISH}"]
    copies += [f"{ENGLISH}\n\n{CHINESE[2]}", in_the_middle := f"{CHINESE[3]}\n\n{ENGLISH}\n\n{CHINESE[4]}"]
    write_jsonl(tmp_path / "a_web.jsonl", [{"text": text} for text in copies])
    run("prepare", *flags(data, tmp_path / "out", tmp_path / "z_best.jsonl", tmp_path / "a_web.jsonl"))
    assert len(texts(tmp_path / "out", "z_best*")) == 4
    assert set(texts(tmp_path / "out", "a_web*")) == {CHINESE[1], CHINESE[2], in_the_middle}
    report = (tmp_path / "out/report.md").read_text("utf-8")
    assert all(word in report for word in ("exact_duplicate", "near_duplicate", "repeated_paragraph", "a_web.jsonl:2"))


@pytest.mark.parametrize("skip", [[], ["near_duplicate"], ["near_duplicate", "exact_duplicate"]])
def test_books_and_lookalikes_stay_on_one_side_of_the_split(data, tmp_path, skip):
    books, twins = made_up(12, 2500, 1), made_up(30, 600, 2)
    rows = [{"text": text, "url": f"book{number}"} for number, text in enumerate(books)]
    rows += [{"text": text + tail, "url": "twin"} for text in twins for tail in ("", "", "另一个结尾")]
    options = ["--max_chars", 1000, "--val_share", 0.3, "--skip", *skip]
    run("prepare", *flags(data, tmp_path / "out", write_jsonl(tmp_path / "s.jsonl", rows)), *options)
    train, val = (read_jsonl(tmp_path / "out/clean" / name) for name in ("s.jsonl", "s.val.jsonl"))
    assert val and not {row["text"][:100] for row in train} & {row["text"][:100] for row in val}
    for book in books:
        assert sum(book in "".join(row["text"] for row in side) for side in (train, val)) == 1


def test_evaluation_items_are_removed_and_named(data, tmp_path):
    write_jsonl(tmp_path / "s.jsonl", [{"text": text} for text in CHINESE])
    (tmp_path / "exam.csv").write_text(f",Question,A\n0,无关的问题,甲\n1,{CHINESE[5][:25]},乙\n", encoding="utf-8")
    run("prepare", *flags(data, tmp_path / "out", tmp_path / "s.jsonl"), "--decontaminate", tmp_path / "exam.csv")
    assert set(CHINESE) - set(texts(tmp_path / "out")) == {CHINESE[5]}
    assert json.loads((tmp_path / "out/manifest.json").read_text())["contaminated_items"] == [f"{tmp_path}/exam.csv:3"]


def test_the_report_leaks_nothing_and_runs_no_markup(data, tmp_path):
    rows = [{"text": f"{ENGLISH} Write to ann@corp.com."}, {"text": "bob@corp.com <img src=x> | ![a](b)"}]
    path = write_jsonl(tmp_path / "s.jsonl", rows)
    path.write_text(path.read_text() + "{broken\n")
    run("prepare", *flags(data, tmp_path / "out", path))
    report = (tmp_path / "out/report.md").read_text("utf-8")
    assert r"user1@example.com \<img src=x\> \| !\[a\](b)" in report and "not valid JSON" in report
    assert not any(b"corp.com" in file.read_bytes() for file in (tmp_path / "out").rglob("*.*"))


def test_output_is_reused_only_while_nothing_has_changed(data, tmp_path, capsys):
    path, out = write_jsonl(tmp_path / "s.jsonl", [{"text": text} for text in CHINESE]), tmp_path / "out"

    def reused(*extra):
        run("prepare", *flags(data, out, path), *extra, "--overwrite")
        return "up to date" in capsys.readouterr().out

    assert [reused(), reused(), reused("--min_bytes", 61), reused()] == [False, True, False, False]
    path.write_text(path.read_text().replace("u8bed", "u8bee"))
    assert not reused()
    next(out.glob("train/*")).unlink()
    assert [reused(), reused()] == [False, True]


def test_mistakes_harm_no_existing_output(data, raw, tmp_path):
    out = shutil.copytree(data, tmp_path / "out")
    (tmp_path / "bad.jsonl").write_text("{broken\n")
    write_jsonl(tmp_path / "short.jsonl", [{"text": "hi"}])
    for arguments, message in [
        ([tmp_path / "missing.jsonl"], "missing.jsonl"),
        ([raw, tmp_path / "bad.jsonl"], "bad.jsonl: 1 of 1 records are bad; line 1"),
        ([tmp_path / "short.jsonl"], "1 by too_short"),
        ([out / "clean"], "would be replaced"),
        ([raw, "--skip", "langauge"], "Did you mean language"),
        ([raw, "--mix", "web=1"], "the mix names web"),
    ]:
        assert message in refused("prepare", *flags(data, out, *arguments), "--overwrite")
        assert contents(out) == contents(data)
    assert "no input is given" in refused("prepare", "--data", out)
    (out / "clean/mine.jsonl").write_text("mine")
    assert "mine.jsonl" in refused("prepare", *flags(data, out, raw))


def test_links_odd_names_and_records_that_look_like_code(data, tmp_path):
    (tmp_path / "in").mkdir()
    record = "name=张三\nphone=13812345678\nid=11010519491231002X\naddr=北京市朝阳区某某街道"
    (tmp_path / "in/linked.jsonl").symlink_to(write_jsonl(tmp_path / "blob", [{"text": CHINESE[0]}, {"text": record}]))
    (tmp_path / "in/package.json").write_text('{"name": "x"}')
    (tmp_path / "in" / os.fsdecode("文章.txt".encode("gbk"))).write_text(ENGLISH)
    run("prepare", *flags(data, tmp_path / "out", tmp_path / "in"))
    masked = record.replace("13812345678", "13800000001").replace("11010519491231002X", "110101190001010022")
    assert set(texts(tmp_path / "out")) == {CHINESE[0], ENGLISH, masked}


@pytest.fixture(scope="module")
def larger(raw, tmp_path_factory):
    """Flags for several batches from one file and several small sources, and what an unbroken run makes of them."""
    folder = tmp_path_factory.mktemp("larger")
    rows = [{"text": f"{text}\n\n{ENGLISH}"} for text in made_up(1200, 1000, 3)]
    options = [
        "--input",
        raw,
        write_jsonl(folder / "big.jsonl", rows + rows[:9]),
        "--vocab_size",
        400,
        "--tokenizer_bytes",
        50_000,
    ]
    run("prepare", *options, "--workers", 1, "--data", folder / "out")
    return options, contents(folder / "out")


def test_stopped_after_any_write_it_resumes_to_the_same_bytes(larger, tmp_path, monkeypatch):
    options, expected = larger
    store, written = prepare.store, []

    def store_and_stop(file, *values):
        store(file, *values)
        if (
            file.name not in written
        ):  # a chunk's listing and a source's progress may be written again; no other work may
            written.append(file.name)
            raise KeyboardInterrupt
        assert file.suffix in (".chunk", ".progress")

    for module in ("prepare", "support.jobs", "support.pipeline", "support.assembly"):
        monkeypatch.setattr(f"{module}.store", store_and_stop)
    monkeypatch.setattr("support.paragraphs.PARTITION_ROWS", 100)
    monkeypatch.setattr("support.assembly.ASSEMBLED_AT_ONCE", 1)
    while not (tmp_path / "out").exists():
        with contextlib.suppress(KeyboardInterrupt):
            run("prepare", *options, "--workers", 1, "--data", tmp_path / "out")
    assert contents(tmp_path / "out") == expected and len(written) > 20


def test_killed_alone_and_finished_by_three_ranks(larger, tmp_path):
    options = [*larger[0], "--data", tmp_path / "out"]
    with subprocess.Popen(command("prepare", *options, "--workers", 2)) as job:
        while not list(tmp_path.glob(".out.work/*/*.text")) and job.poll() is None:
            time.sleep(0.005)
        job.kill()
    assert not (tmp_path / "out").exists() and "resuming" in shell("prepare", *options, ranks=3)
    assert contents(tmp_path / "out") == larger[1] and not (tmp_path / ".out.work").exists()
