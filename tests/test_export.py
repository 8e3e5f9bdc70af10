import os
import shutil

import pytest
import torch
import transformers
from helpers import CHINESE, contents, refused, run, sample_documents

import folders
import model as models
import runs


@pytest.mark.parametrize("shard_bytes", [10**9, 30_000])
def test_stock_transformers_gives_our_ids_and_logits(shard_bytes, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "SHARD_BYTES", shard_bytes)
    run("export", trained, tmp_path / "out")
    assert (tmp_path / "out/model.safetensors.index.json").exists() == (shard_bytes == 30_000)
    model, tokenizer = models.load(tmp_path / "out")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    for text in (CHINESE[0], "In 2024,  12345.67 x²", sample_documents()["code"][0]):
        assert theirs(text).input_ids == tokenizer.encode(text)
    stored = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(stored).__name__ == "Qwen3ForCausalLM" and stored.dtype == torch.bfloat16
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    ids = torch.tensor([tokenizer.encode(CHINESE[0])[:64]])
    torch.testing.assert_close(model(ids), reference(ids).logits, atol=1e-4, rtol=0)
    chat = theirs.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False, add_generation_prompt=True)
    assert chat == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    assert stored.generation_config.eos_token_id == [0, 3]


def test_a_checkpoint_exports_like_the_final_model(trained, tmp_path):
    run("export", trained, tmp_path / "a")
    run("export", runs.checkpoint_path(trained, 40), tmp_path / "b")
    torch.testing.assert_close(*(models.load(tmp_path / name)[0].state_dict() for name in "ab"), atol=0, rtol=0)


def test_a_wrong_export_is_caught_and_leaves_nothing(trained, tmp_path, monkeypatch):
    to_config = folders.to_config
    monkeypatch.setattr(
        folders, "to_config", lambda *arguments: to_config(*arguments) | {"rope_parameters": {"rope_theta": 9}}
    )
    assert "other logits" in refused("export", trained, tmp_path / "out")
    assert [name for name in os.listdir(tmp_path) if not name.endswith(".lock")] == []


def test_only_an_earlier_export_is_replaced_and_only_on_request(trained, tmp_path):
    run("export", trained, tmp_path / "out")
    assert "--overwrite" in refused("export", trained, tmp_path / "out")
    run("export", trained, tmp_path / "out", "--overwrite")
    copy = shutil.copytree(trained, tmp_path / "run")
    for target in (copy, copy / "model"):
        assert "not replaced" in refused("export", trained, target, "--overwrite")
    assert contents(copy) == contents(trained)
