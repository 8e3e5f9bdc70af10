"""Exports in programs that `make test` does not install. docs/development.md says how to run these."""

import ast
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import pytest
import tokenizers
import torch
from helpers import (
    CASES,
    CHINESE,
    ENGLISH,
    SMOLLM,
    evaluate,
    read_jsonl,
    run,
    sample_documents,
    tuning_task,
    write_jsonl,
)
from references import random_reference

import tokenizer as tokenizing
from config.settings import Sampling
from support import model_files
from support.conversations import Fields, Notes, parse_example
from support.generation import complete

pytestmark = pytest.mark.slow
llama_cpp = pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="needs llama.cpp on the PATH")
TEXTS = [CHINESE[0], ENGLISH + " It's 12345.67, x² ＡＢ 👍", sample_documents()["code"][0]]


def llama_ids(path, text, tmp_path):
    (tmp_path / "text").write_text(text, encoding="utf-8")
    argv = ["llama-tokenize", "-m", path, "-f", tmp_path / "text", "--ids", "--log-disable", "--no-escape"]
    return ast.literal_eval(subprocess.run(argv, capture_output=True, text=True, check=True).stdout)


def llama_text(path, prompt, count):
    options = f"-n {count} --temp 0 -no-cnv --no-display-prompt -ctk f32 -ctv f32 -fa off -t 1 -c 256".split()
    result = subprocess.run(
        ["llama-completion", "-m", path, "-p", prompt, *options],
        capture_output=True,
        check=True,
        stdin=subprocess.DEVNULL,
    )
    return result.stdout.decode(errors="replace").strip()


def our_text(folder, prompt, count):
    model, tokenizer = model_files.load_model(folder)
    return complete(model, tokenizer, [tokenizer.encode(prompt)], Sampling(count, temperature=0))[0][0].strip()


@llama_cpp
@pytest.mark.parametrize("name", ["ours", "llama3", "qwen2", "qwen3", SMOLLM])
def test_llama_cpp_gives_our_ids_and_greedy_text(name, trained, data, tmp_path):
    source = {"ours": trained, SMOLLM: SMOLLM}.get(name, tmp_path / "base")
    if source == tmp_path / "base":
        reference = random_reference(name, source, data)
        reference.lm_head.weight.data[700:] = 0  # spare rows, which only training teaches a model to avoid
        reference.save_pretrained(source, max_shard_size="100KB")
    run("export", source, tmp_path / "out", "--gguf", "f16", "q8_0", "q4_0", "--dtype", "float32")
    path, prompt = tmp_path / "out/model-f16.gguf", ENGLISH[:70]
    for text in TEXTS:
        assert llama_ids(path, text, tmp_path) == tokenizing.load_tokenizer(tmp_path / "out").encode(text)
    assert llama_text(path, prompt, 12) == our_text(tmp_path / "out", prompt, 12) != ""
    for kind in ("q8_0", "q4_0") if name == SMOLLM else ():
        assert "Paris" in llama_text(tmp_path / f"out/model-{kind}.gguf", "The Eiffel Tower is in the city of", 4)


@llama_cpp
def test_llama_cpp_gives_the_ids_of_a_sentencepiece_style_tokenizer(data, tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    controls = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    lines = "\n".join(sample_documents()["en"]).splitlines()
    backend.train_from_iterator(lines, tokenizers.trainers.BpeTrainer(vocab_size=704, special_tokens=controls))
    layout = json.loads(backend.to_str())
    layout["model"]["byte_fallback"], layout["added_tokens"] = True, layout["added_tokens"][:3]
    layout["pre_tokenizer"] |= {"prepend_scheme": "first", "split": False}
    tokenizer = tokenizing.Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(layout)), {"bos_token": "<s>"})
    random_reference("llama2", tmp_path / "base", data)
    tokenizer.save(tmp_path / "base")
    run("export", tmp_path / "base", tmp_path / "out", "--gguf", "f16")
    for text in TEXTS:
        assert llama_ids(tmp_path / "out/model-f16.gguf", text, tmp_path) == tokenizer.encode(text)


def post(url, body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))


@contextmanager
def llama_server(path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    argv = ["llama-server", "-m", path, "--jinja", "--host", "127.0.0.1", "--port", str(port), "-t", "1", "-c", "4096"]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    post(f"http://127.0.0.1:{port}/tokenize", {"content": "a"})
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()


def tool_chats(count):
    """Made up: two tools, and questions that each need one."""
    tools = [
        {
            "name": name,
            "description": f"The {name}",
            "parameters": {"type": "object", "properties": {key: {"type": kind}}},
        }
        for name, key, kind in (("weather", "city", "string"), ("timer", "minutes", "integer"))
    ]
    cities = "Oslo Lima Cairo Perth Quito Turin Hanoi Dakar Porto Kyoto Leeds Paris Rome Berlin Madrid Dublin Vienna"
    forms = ("Weather in {}?", "Is it raining in {}?", "How warm is {} today?", "Do I need a coat in {}?")
    asked = [(form.format(city), "weather", {"city": city}) for form in forms for city in cities.split()]
    forms = ("Wake me in {} minutes.", "Set a timer for {} minutes.")
    asked += [(form.format(n), "timer", {"minutes": n}) for form in forms for n in range(2, 36)]
    return [
        {
            "tools": [{"type": "function", "function": tool} for tool in tools],
            "prompt": text,
            "tool_calls": [{"name": name, "arguments": arguments}],
        }
        for text, name, arguments in random.Random(0).sample(asked, count)
    ]


@llama_cpp
def test_llama_server_parses_the_calls_of_a_tuned_smollm(tmp_path):
    rows = tool_chats(116)
    options = ["--epochs", 1, "--batch_size", 4, "--val_share", 0, "--out_dir", tmp_path / "run"]
    run("finetune", "--base", SMOLLM, "--data", write_jsonl(tmp_path / "a.jsonl", rows[20:]), *options)
    run("export", tmp_path / "run", tmp_path / "out", "--gguf", "q8_0")
    right = 0
    with llama_server(tmp_path / "out/model-q8_0.gguf") as url:
        for row in rows[:20]:
            body = {"messages": [{"role": "user", "content": row["prompt"]}], "tools": row["tools"], "max_tokens": 80}
            choice = post(f"{url}/chat/completions", body | {"temperature": 0})["choices"][0]
            calls = [call["function"] for call in choice["message"].get("tool_calls", [])]
            calls = [call | {"arguments": json.loads(call["arguments"])} for call in calls]
            right += calls == row["tool_calls"] and choice["finish_reason"] == "tool_calls"
    cases = ["--data", write_jsonl(tmp_path / "b.jsonl", rows[:20]), "--review_size", 0]
    passed = 20 * evaluate(tmp_path, "rules", tmp_path / "run", *cases)["pass_rate"]
    print(f"right of 20: {right} from llama-server, {passed:.0f} in eval.py")
    assert right >= 18
    assert passed >= 18


@llama_cpp
def test_instruct_asks_llama_server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    run("export", f"{SMOLLM}-Instruct", tmp_path / "out", "--gguf", "q8_0")
    (tmp_path / "seeds.txt").write_text("Say in one sentence what this text is about.")
    texts = write_jsonl(tmp_path / "a.jsonl", [{"text": text[:400]} for text in sample_documents()["en"][:6]])
    with llama_server(tmp_path / "out/model-q8_0.gguf") as url:
        options = ["--seeds", tmp_path / "seeds.txt", "--model", url, "--model_name", "smol", "--concurrency", 3]
        run("instruct", tmp_path / "rows.jsonl", "--input", texts, *options)
    assert len(read_jsonl(tmp_path / "rows.jsonl")) >= 3


def test_the_new_task_shapes_give_lm_evals_log_likelihoods(tmp_path):
    """Through lm-eval's own task definitions, with our records in place of their data sets."""
    lm_eval, datasets = pytest.importorskip("lm_eval"), pytest.importorskip("datasets")
    from lm_eval.models.huggingface import HFLM

    mmlu = {"question": "Which bone is longest?", "subject": "anatomy", "choices": ["rib", "femur", "ulna", "jaw"]}
    tasks = {name: read_jsonl(CASES / f"scoring/{name}.jsonl")[0] for name in ("winogrande", "openbookqa", "boolq")}
    tasks["boolq"]["label"] = int(tasks["boolq"].pop("answer"))
    tasks |= dict.fromkeys(("mmlu_anatomy", "mmlu_anatomy_continuation"), mmlu | {"answer": 1})
    harness = HFLM(SMOLLM, dtype="float32", device="cpu")
    for name, record in tasks.items():
        splits = dict.fromkeys(("train", "dev", "validation", "test"), datasets.Dataset.from_list([record]))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(datasets, "load_dataset", lambda *_, splits=splits, **__: datasets.DatasetDict(splits))
            (theirs,) = lm_eval.simple_evaluate(harness, tasks=[name], bootstrap_iters=0)["samples"][name]
        options = ["--data", write_jsonl(tmp_path / "t.jsonl", [record]), "--score"]
        result = evaluate(tmp_path, "choice", SMOLLM, *options, "letter" if name == "mmlu_anatomy" else "text")
        expected = [score for score, _ in theirs["filtered_resps"]]
        print(name, abs(torch.tensor(expected) - torch.tensor(result["items"][0]["loglikelihoods"])).max())
        assert result["items"][0]["loglikelihoods"] == pytest.approx(expected, abs=1e-3)
        assert result["acc"] == theirs["acc"]


@pytest.mark.skipif("TRANSFORMERS_4" not in os.environ, reason="needs TRANSFORMERS_4, a folder with that release")
def test_transformers_4_gives_our_ids_and_logits(trained, tmp_path):
    run("export", trained, tmp_path / "out")
    script = """
import json, sys, torch, transformers as t
assert t.__version__.startswith("4.57")
tokenizer, model = t.AutoTokenizer.from_pretrained(sys.argv[1]), t.AutoModelForCausalLM.from_pretrained(sys.argv[1])
inputs = [tokenizer(text, return_tensors="pt") for text in json.loads(sys.argv[2])]
logits = model.float()(inputs[0].input_ids[:, :64]).logits
print(json.dumps([[row.input_ids[0].tolist() for row in inputs], logits.tolist()]))
"""
    argv, env = [sys.executable, "-c", script, tmp_path / "out", json.dumps(TEXTS)], os.environ.copy()
    env["PYTHONPATH"] = env["TRANSFORMERS_4"]
    ids, logits = json.loads(subprocess.run(argv, env=env, stdout=subprocess.PIPE, check=True).stdout)
    model, tokenizer = model_files.load_model(tmp_path / "out")
    assert ids == tokenizer.encode_batch(TEXTS) and model.shape.rope_theta == 50_000
    torch.testing.assert_close(model(torch.tensor([ids[0][:64]])), torch.tensor(logits), atol=1e-4, rtol=0)


def test_the_dpo_loss_is_trls(data, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    import transformers

    import finetune
    from support.chat_rows import Rows, to_rows

    start = random_reference("qwen3", tmp_path / "start", data)
    policy = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "start")
    for parameter in policy.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    policy.save_pretrained(tmp_path / "policy")
    # TRL also trains the line break after the end token, so this template has none.
    tokenizer = tokenizing.load_tokenizer(data)
    tokenizer.chat_template = tokenizer.chat_template.replace("<|im_end|>\\n", "<|im_end|>")
    tokenizer.save(tmp_path / "policy")
    turns = [
        [{"role": role, "content": text[:size]}]
        for text in TEXTS
        for role, size in (("user", 9), ("assistant", 30), ("assistant", 17))
    ]
    records = [dict(zip(("prompt", "chosen", "rejected"), turns[row : row + 3], strict=True)) for row in (0, 3, 6)]
    arguments = trl.DPOConfig(
        tmp_path / "trl", beta=0.1, use_cpu=True, bf16=False, report_to=[], per_device_eval_batch_size=3
    )
    rows = datasets.Dataset.from_list(records)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "policy")
    trainer = trl.DPOTrainer(policy, start, arguments, train_dataset=rows, eval_dataset=rows, processing_class=theirs)
    pairs = to_rows([parse_example(Fields(record)) for record in records], tokenizer, 256, Notes())
    before, after = (
        tuning_task("dpo", model_files.load_model(tmp_path / name)[0], Rows(pairs, [], True, ""))
        for name in ("start", "policy")
    )
    for row, (chosen, rejected) in zip(pairs, before.score_pairs(pairs).tolist(), strict=True):
        row.reference = chosen - rejected
    _, report = after.loss(finetune.pack(pairs, torch.device("cpu")))
    assert report[0, 0].item() / 3 == pytest.approx(trainer.evaluate()["eval_loss"], abs=1e-5)
