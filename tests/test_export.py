import os
import re
import shutil

import gguf
import pytest
import torch
import transformers
from helpers import CHINESE, contents, edit_json, refused, run, sample_documents, write_jsonl
from references import random_reference

import finetune
import tokenizer as tokenizing
from support import model_files, run_folder


@pytest.mark.parametrize("shard_bytes", [10**9, 30_000])
def test_stock_transformers_gives_our_ids_and_logits(shard_bytes, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(model_files, "SHARD_BYTES", shard_bytes)
    run("export", trained, tmp_path / "out")
    assert (tmp_path / "out/model.safetensors.index.json").exists() == (shard_bytes == 30_000)
    model, tokenizer = model_files.load_model(tmp_path / "out")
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


def test_gguf_refuses_an_activation_that_llama_cpp_would_ignore(trained, tmp_path):
    config = shutil.copytree(trained / "model", tmp_path / "model") / "config.json"
    config.write_text(config.read_text().replace('"silu"', '"gelu"'))
    assert "not gelu" in refused("export", config.parent, tmp_path / "out", "--gguf", "f16")


def test_a_checkpoint_exports_like_the_final_model(trained, tmp_path):
    run("export", trained, tmp_path / "a")
    run("export", run_folder.checkpoint_path(trained, 40), tmp_path / "b")
    torch.testing.assert_close(
        *(model_files.load_model(tmp_path / name)[0].state_dict() for name in "ab"), atol=0, rtol=0
    )


def test_a_wrong_export_is_caught_and_leaves_nothing(trained, tmp_path, monkeypatch):
    to_config = model_files.to_config
    monkeypatch.setattr(
        model_files, "to_config", lambda *arguments: to_config(*arguments) | {"rope_parameters": {"rope_theta": 9}}
    )
    assert "other logits" in refused("export", trained, tmp_path / "out")
    assert [name for name in os.listdir(tmp_path) if not name.endswith(".lock")] == []


def test_only_an_earlier_export_is_replaced_and_only_on_request(trained, tmp_path):
    run("export", trained, tmp_path / "out")
    assert "--overwrite" in refused("export", trained, tmp_path / "out")
    run("export", trained, tmp_path / "out", "--overwrite")
    (tmp_path / "out/NOTES.md").write_text("mine")
    assert "not replaced" in refused("export", trained, tmp_path / "out", "--overwrite")
    copy = shutil.copytree(trained, tmp_path / "run")
    for target in (copy, copy / "model"):
        assert "not replaced" in refused("export", trained, target, "--overwrite")
    assert contents(copy) == contents(trained)


def test_the_card_tells_each_stage_and_its_example_runs(tuning_flags, tmp_path, monkeypatch):
    run("finetune", *tuning_flags)
    (tmp_path / "arc.json").write_text('{"acc": 0.5, "acc_stderr": 0.125}')
    run("export", tmp_path / "run", tmp_path / "my_[model]", "--results", tmp_path / "arc.json")
    text = (tmp_path / "my_[model]/README.md").read_text("utf-8")
    expected = (
        "random weights",
        "### Pretraining",
        "| anneal",
        "### Fine-tuning",
        "rank 4",
        "chats.jsonl",
        "0.5000 ± 0.1250",
    )
    assert all(part in text for part in (*expected, r"# my\_\[model\]")) and str(tmp_path.parent) not in text
    assert sum(int(count.replace(",", "")) for count in re.findall(r"author's files +\| ([\d,]+)", text)) == 40 * 448
    monkeypatch.chdir(tmp_path)
    exec(text.split("```python")[1].split("```")[0], {})


def test_the_audit_holds_back_the_upload_command_until_it_is_clear(tuning_flags, tmp_path, capsys):
    rows = [{"question": "Mail?", "answer": "ann@corp.com"}]
    run("finetune", *tuning_flags, "--data", write_jsonl(tmp_path / "private.jsonl", rows), "--mask_personal", "false")
    arguments, out = ["export", tmp_path / "run", tmp_path / "my model", "--repo", "me/m"], tmp_path / "my model"
    run(*arguments)
    filled = (
        (out / "README.md")
        .read_text("utf-8")
        .replace("TODO(author)", "Done")
        .replace("---\n", "---\nlicense: mit\n", 1)
    )
    (out / ".env").write_text("HOME=/home/ann/work\nTOKEN=hf_" + "aB3dE5fG7hJ9" * 3)
    refused(*arguments, "--audit")
    printed = capsys.readouterr().out
    expected = (
        "no licence",
        "not filled in",
        "a local path",
        "secret (key)",
        "no part of a release",
        "holds 1 of: email",
    )
    assert all(part in printed for part in expected) and "hf upload" not in printed and "aB3dE5" not in printed
    (out / ".env").unlink()
    (out / "README.md").write_text(filled, encoding="utf-8")
    assert "1 findings" in refused(*arguments, "--audit")
    run(*arguments, "--audit", "--accept", re.search(r"\| ([0-9a-f]{6}) ", capsys.readouterr().out)[1])
    assert f"hf upload me/m '{out}' .\nhf repos tag create me/m v1.0" in capsys.readouterr().out


def test_a_qat_models_q4_0_weights_are_those_it_was_trained_with(tuning_flags, tmp_path, monkeypatch):
    models_built, build = [], finetune.build_model
    monkeypatch.setattr(
        finetune, "build_model", lambda *arguments: models_built.append(build(*arguments)) or models_built[0]
    )
    run("finetune", *tuning_flags, "--method", "qat", "--targets", "q", "v", "up")
    run("export", tmp_path / "run", tmp_path / "out", "--gguf", "q4_0")
    stored = {
        t.name: gguf.dequantize(t.data, t.tensor_type)
        for t in gguf.GGUFReader(tmp_path / "out/model-q4_0.gguf").tensors
    }
    trunk, eye = models_built[0].model, torch.eye(32)
    block = trunk.layers[1]
    used = {"blk.1.attn_q": block.self_attn.q_proj(eye).T, "blk.1.attn_k": block.self_attn.k_proj(eye).T}
    used |= {"blk.1.ffn_up": block.mlp.up_proj(eye).T, "token_embd": trunk.embed_tokens(torch.arange(704))}
    assert all(torch.equal(torch.tensor(stored[f"{name}.weight"]), weight) for name, weight in used.items())


def test_a_bases_own_stop_token_and_sampling_defaults_reach_the_gguf(data, tmp_path):
    random_reference("mistral", base := tmp_path / "base", data)
    tokenizer = tokenizing.load_tokenizer(base)
    tokenizer.backend.add_special_tokens(["<|turn_over|>"])
    tokenizer.chat_template = tokenizer.chat_template.replace("<|im_end|>", "<|turn_over|>")
    tokenizer.save(base)
    edit_json(base / "generation_config.json", eos_token_id=[0, 700], do_sample=True, temperature=0.5, top_k=20)
    run("export", base, tmp_path / "out", "--gguf", "f16")
    kept = transformers.GenerationConfig.from_pretrained(tmp_path / "out")
    assert (kept.do_sample, kept.temperature, kept.top_k, kept.eos_token_id) == (True, 0.5, 20, [0, 3, 700])
    fields = gguf.GGUFReader(tmp_path / "out/model-f16.gguf").fields
    assert fields["tokenizer.ggml.eot_token_id"].contents() == 700
    assert fields["general.sampling.temp"].contents() == 0.5
    edit_json(base / "config.json", sliding_window=100)
    assert "sliding_window" in refused("export", base, tmp_path / "other")
