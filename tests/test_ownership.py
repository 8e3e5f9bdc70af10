"""onebee writes only where it owns the place, and checks what it reads."""

import errno
import json
import os
import pickle
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import CASES, CHINESE, ROOT, TINY, contents, refused, rewind, run, write_jsonl
from references import FAMILIES, random_reference
from safetensors.torch import load_file, save_file

from support import model_files, recipe, reference, run_folder, shards
from support.errors import UserError
from support.files import digest


@pytest.fixture
def own(data, raw, tmp_path):
    """A prepared folder that a test may harm, the flags that made it, and a run on it."""
    flags = ["--input", raw, "--data", tmp_path / "data", "--tokenizer", data, "--workers", 1]
    run("prepare", *flags)
    run("train", *TINY, "--data", tmp_path / "data", "--out_dir", tmp_path / "run", "--milestones", 5)
    return tmp_path / "data", flags, tmp_path / "run"


@pytest.mark.parametrize("script", ["train", "finetune"])
@pytest.mark.parametrize("name", ["settings.json", "samples.jsonl", "notes.txt"])
def test_a_users_folder_is_no_run_folder(script, name, data, tuning_flags, tmp_path):
    (folder := tmp_path / "mine").mkdir()
    (folder / name).write_text('{"mine": 1}\n')
    flags = [*TINY, "--data", data] if script == "train" else tuning_flags
    assert "is not a onebee run" in refused(script, *flags, "--out_dir", folder)
    assert os.listdir(folder) == [name] and (folder / name).read_text() == '{"mine": 1}\n'


def test_a_new_runs_folder_may_hold_its_log(data, tmp_path):
    (tmp_path / "train.log").write_text("starting")
    run("train", *TINY, "--data", data, "--out_dir", tmp_path)
    assert (tmp_path / "model").exists() and (tmp_path / "train.log").read_text() == "starting"


def test_no_output_replaces_an_input_or_a_users_file(trained, data, tmp_path):
    texts = write_jsonl(tmp_path / "t.jsonl", [{"text": text} for text in CHINESE[:3]])
    for name in ("mine.json", "mine.png", "out-preview.md"):
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    for command, message in [
        (["eval", "ppl", trained, "--data", texts, "--json", texts], "is an input"),
        (["eval", "ppl", trained, "--data", texts, "--json", tmp_path / "mine.json"], "did not write"),
        (["eval", "curves", trained, "--picture", tmp_path / "mine.png"], "did not write"),
        (["prepare", "--input", texts, "--data", tmp_path / "out", "--preview"], "did not write"),
        (["prepare", "--input", texts, "--data", texts], "is a file"),
        (["tokenizer", "train", texts, "--input", texts], "exists"),
        (["instruct", texts, "--input", texts, "--model", trained], "exists"),
        (["export", trained, tmp_path, "--overwrite"], "not just an earlier export"),
    ]:
        assert message in refused(*command)
        assert contents(tmp_path) == before
    for _ in range(2):  # its own files it replaces
        run("eval", "ppl", trained, "--data", texts, "--json", tmp_path / "new.json")
        run("eval", "curves", trained, "--picture", tmp_path / "new.png")
        run("prepare", "--input", texts, "--data", tmp_path / "new", "--tokenizer", data, "--preview")


def test_a_runs_data_is_not_replaced_unasked_and_other_data_is_not_taken_for_it(own, tmp_path, capsys):
    folder, flags, trained = own
    before = contents(folder)
    assert "What changed: --min_bytes." in refused("prepare", *flags, "--min_bytes", 900)
    assert contents(folder) == before
    run("prepare", *flags, "--min_bytes", 900, "--overwrite")
    assert "no longer holds the data" in refused("eval", "ppl", trained)
    run("export", trained, tmp_path / "release")
    refused("export", trained, tmp_path / "release", "--audit")
    assert "not the data that was trained on" in capsys.readouterr().out


def test_changed_validation_text_is_not_scored_as_the_runs(own):
    folder, _, trained = own
    write_jsonl(folder / "clean/zh.val.jsonl", [{"text": "别的文字", "source": "zh"}])
    assert "zh.val.jsonl has changed" in refused("eval", "ppl", trained)


def test_the_audit_finds_what_masking_would(trained, tmp_path, capsys):
    run("export", trained, tmp_path / "release")
    refused("export", trained, tmp_path / "release", "--audit", "--train_data", CASES / "customers.sql")
    printed = capsys.readouterr().out
    assert "holds 1 of: mobile" in printed and "holds 1 of: id_number" in printed


@pytest.mark.parametrize("large", [False, True])
def test_a_zeroed_shard_is_noticed_and_mended(large, own, tmp_path, monkeypatch):
    folder, flags, _ = own
    before, shard = contents(folder), next(folder.glob("train/en.*"))
    shard.write_bytes(bytes(shard.stat().st_size))
    if large:  # too large to hash at the start
        monkeypatch.setattr(shards, "HASHED_BYTES", 0)
    message = refused("train", *TINY, "--data", folder, "--out_dir", tmp_path / "other")
    assert shard.name in message and ("has zeros" if large else "is damaged") in message
    run("prepare", *flags)
    assert contents(folder) == before


def test_unfinished_work_outlives_a_change_and_comments_are_no_change(data, raw, tmp_path, monkeypatch, capsys):
    flags = ["--input", raw, "--data", tmp_path / "out", "--tokenizer", data]
    fork = shutil.copytree(ROOT, tmp_path / "fork", ignore=shutil.ignore_patterns(".*", "tests", "data", "runs"))
    monkeypatch.setattr(recipe, "ROOT", fork)

    def interrupted():
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("support.assembly.describe", lambda *_: exec("raise KeyboardInterrupt"))
            run("prepare", *flags)
        return capsys.readouterr().out

    interrupted()
    source = (fork / "support/phones.py").read_text("utf-8")
    (fork / "support/phones.py").write_text(source.replace('"""Finds', '# A note.\n"""It finds'), "utf-8")
    assert "resuming" in interrupted()
    work = contents(tmp_path / ".out.work")
    (fork / "support/phones.py").write_text(source + "LIMIT = 1\n", "utf-8")
    assert "What changed since: the code of support/phones.py." in interrupted()
    assert work.items() <= contents(tmp_path / ".out.work").items()


@pytest.mark.parametrize("known", [True, False])
def test_an_output_on_a_mount_point(known, data, raw, trained, tmp_path, monkeypatch):
    """A mount point cannot be renamed. One that is bound from the same disk is not known as one."""
    mounts, rename = [tmp_path / "prepared", tmp_path / "release"], Path.rename

    def busy(path, target):
        if path in mounts or target in mounts:
            raise OSError(errno.EBUSY, "Device or resource busy")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", busy)
    monkeypatch.setattr(os.path, "ismount", lambda path: known and path in mounts)
    for mount in mounts:
        mount.mkdir()
    for size in (60, 900):
        run("prepare", "--input", raw, "--data", mounts[0], "--tokenizer", data, "--min_bytes", size, "--overwrite")
        run("export", trained, mounts[1], "--overwrite")
    assert shards.read_manifest(mounts[0])["recipe"]["settings"]["min_bytes"] == 900
    shards.check_hashes(mounts[0])
    assert model_files.load_model(mounts[1])[0].shape.width == 32
    assert {name for mount in mounts for name in os.listdir(mount) if name.startswith(".")} <= {".onebee.lock"}


class Planted:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_folder_runs_code(own, tmp_path):
    data, _, trained = own
    run("export", trained, tmp_path / "release")
    rewind(trained, 5)
    for folder in (tmp_path / "release", run_folder.checkpoint_path(trained, 5)):
        (folder / ".metadata").write_bytes(pickle.dumps(Planted(tmp_path / "ran")))
        (folder / "checksums.json").write_text(json.dumps({"files": {}, "digest": digest({})}))
        assert "it would run posix.mkdir" in refused("eval", "sample", folder)
    assert "it would run" in refused("train", *TINY, "--data", data, "--out_dir", trained)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_exports_reference_is_transformers(family, data, tmp_path):
    theirs, ids = random_reference(family, tmp_path / "theirs", data), list(range(100))
    run("export", tmp_path / "theirs", tmp_path / "out", "--dtype", "float32")
    ours = reference.logits(
        tmp_path / "out", model_files.read_tensors(model_files.find_model(str(tmp_path / "out"))), ids
    )
    torch.testing.assert_close(ours, theirs(torch.tensor([ids])).logits[0], atol=1e-4, rtol=0)


GATE = {
    "        # QK-norm keeps": "        self.gate = Linear(shape.width, shape.width, False)\n        # QK-norm keeps",
    "self.o_proj(y)": "self.o_proj(y * self.gate(x).sigmoid())",
}


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (GATE, "no place for model.layers.0.self_attn.gate.weight"),
        ({"x + self.mlp(": "x + 2 * self.mlp("}, "other logits"),
    ],
)
def test_an_edited_architecture_is_not_exported_as_qwen3(edits, message, data, tmp_path):
    fork = shutil.copytree(ROOT, tmp_path / "fork", ignore=shutil.ignore_patterns(".*", "tests", "data", "runs"))
    source = (fork / "model.py").read_text("utf-8")
    for old, new in edits.items():
        source = source.replace(old, new)
    (fork / "model.py").write_text(source, "utf-8")
    flags = [*TINY, "--data", str(data), "--out_dir", "run", "--milestones", "5"]
    subprocess.run([sys.executable, "train.py", *flags], cwd=fork, check=True)
    result = subprocess.run([sys.executable, "export.py", "run", "out"], cwd=fork, capture_output=True, text=True)
    assert message in result.stderr and not (fork / "out").exists()
    if edits is GATE:  # nor does the unedited code drop the gate
        assert "gate.weight" in refused("eval", "sample", fork / "run")
        rewind(fork / "run", 5)
        assert "gate.weight" in refused("train", *flags, "--out_dir", fork / "run")


def test_a_stored_head_is_not_dropped_for_the_tied_one(trained, tmp_path):
    folder = shutil.copytree(trained / "model", tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}, folder / "model.safetensors")
    assert model_files.load_model(folder)[0].shape.tied
    save_file(weights | {"lm_head.weight": 2 * weights["model.embed_tokens.weight"]}, folder / "model.safetensors")
    with pytest.raises(UserError, match="a head of its own"):
        model_files.load_model(folder)


def test_exported_weights_follow_the_umask(trained, tmp_path):
    before = os.umask(0o027)
    try:
        run("export", trained, tmp_path / "out")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "out").iterdir()} == {0o640}
