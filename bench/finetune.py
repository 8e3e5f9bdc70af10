"""Speed and memory of finetune.py beside transformers with peft, and TRL with packing.

python bench/finetune.py CHATS.jsonl [--rows N] [--base MODEL]     rows with `messages`; config/lora64.py on all sides
python bench/finetune.py --project-7b                              QLoRA's memory for a 7B, from measured layers
"""

import argparse
import json
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from common import ROOT, measure

import finetune
import model as models
import tokenizer as tokenizing
from model import Shape
from support import chat, parallel
from support.adapters import Adapter
from support.markup import table

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = parallel.choose_dtype("auto", torch.device(DEVICE))


def samples_in(path, base):
    tokenizer = tokenizing.load_tokenizer(base)
    return [
        s
        for line in Path(path).read_bytes().splitlines()
        for s in chat.to_samples(tokenizer, json.loads(line)["messages"])
    ]


def peer(kind, path, base):
    import peft
    import transformers

    samples, options = samples_in(path, base), {}
    if kind == "qlora":
        four_bits = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": DTYPE}
        options["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, **four_bits)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=DTYPE, device_map=DEVICE, **options)
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    model = peft.get_peft_model(model, peft.LoraConfig(r=64, lora_alpha=128, lora_dropout=0.05, target_modules=targets))
    rows = [
        {"input_ids": s.ids, "labels": [i if t else -100 for i, t in zip(s.ids, s.trained, strict=True)]}
        for s in samples
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    with tempfile.TemporaryDirectory() as scratch:
        shared = {
            "output_dir": scratch,
            "num_train_epochs": 1,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
        }
        shared |= {"use_cpu": DEVICE == "cpu", "bf16": torch.bfloat16 == DTYPE, "gradient_checkpointing": False}
        if kind == "trl":
            import datasets
            import trl

            settings = trl.SFTConfig(
                **shared, packing=True, max_length=2048, per_device_train_batch_size=1, gradient_accumulation_steps=3
            )
            data = datasets.Dataset.from_list(
                [{"input_ids": s.ids, "completion_mask": list(map(int, s.trained))} for s in samples]
            )
            settings.completion_only_loss = True
            trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer)
        else:
            settings = transformers.TrainingArguments(
                **shared, per_device_train_batch_size=4, gradient_accumulation_steps=4
            )
            trainer = transformers.Trainer(model, settings, transformers.DataCollatorForSeq2Seq(tokenizer), rows)
        started = time.perf_counter()
        trainer.train()
    memory = torch.cuda.max_memory_allocated() / 2**30 if DEVICE == "cuda" else None
    print("\n" + json.dumps([sum(len(s.ids) - 1 for s in samples) / (time.perf_counter() - started), memory]))


def ours(method, path, base, out):
    flags = ["--method", method, "--epochs", 1, "--val_share", 0, "--log_every", 1, "--mask_personal", "false"]
    measure(
        ROOT / "finetune.py",
        "config/lora64.py",
        "--base",
        base,
        "--data",
        path,
        "--out_dir",
        out,
        *flags,
        allocator="tuned",
    )
    lines = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
    counts = [after["tokens"] - before["tokens"] for before, after in zip([{"tokens": 0}, *lines], lines, strict=False)]
    return sum(counts) / sum(n / line["tokens_per_s"] for n, line in zip(counts, lines, strict=True)), lines[-1][
        "memory_gib"
    ]


def held_bytes(shape, recompute):
    """Frozen weights, trained state, and what a forward pass of 2,048 tokens keeps for backward, in bfloat16."""
    model, kept = models.Decoder(shape, torch.bfloat16), {}
    weights = (
        (name, torch.randn(p.shape, dtype=torch.bfloat16)) for name, p in models.Decoder(shape).named_parameters()
    )
    targets = [f"{name}_proj" for name in "q k v o gate up down".split()]
    finetune.attach_adapter(model, weights, Adapter("", 16, 16, targets, {}), "qlora", torch.device("cpu"))
    frozen = [vars(module).values() for module in model.modules() if isinstance(module, finetune.NF4)]
    stored = sum(value.nbytes for values in frozen for value in values if isinstance(value, torch.Tensor))
    model.activation_checkpointing, length = recompute, 128  # what is kept grows in proportion to the length
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.setdefault(t.untyped_storage().data_ptr(), t), lambda t: t
    ):
        tokens = torch.ones(length, dtype=torch.long)
        model.loss(model.hidden_states(tokens[None], lengths=[length])[0], tokens, torch.ones(length))
    activations = sum(
        t.untyped_storage().nbytes() for t in kept.values() if t.numel() % length == 0 and length in t.shape
    )
    return stored, 16 * sum(p.numel() for p in model.parameters() if p.requires_grad), activations * 2048 // length


def project_7b():
    qwen = Shape(152_064, 3584, 28, 28, 4, 128, 18_944, 2048, tied=False, family="qwen2")  # Qwen2.5-7B
    one, two = (held_bytes(replace(qwen, layers=layers, vocab=64), False) for layers in (1, 2))
    stored, state, activations = (second - first for first, second in zip(one, two, strict=True))
    tables, working = (
        2 * 2 * qwen.vocab * qwen.width,
        10 * 2**28 + 4 * qwen.ffn * qwen.width,
    )  # a loss chunk; one matrix
    fixed = qwen.layers * (stored + state) + tables + working
    print(f"{8 * stored * qwen.layers / qwen.block_matrices:.3f} bits a quantised weight")
    print(
        f"projected for Qwen2.5-7B at length 2,048: {(fixed + qwen.layers * activations) / 2**30:.1f} GiB, or ", end=""
    )
    print(f"{(fixed + 2 * activations + qwen.layers * 2 * 2048 * qwen.width) / 2**30:.1f} GiB with checkpointing")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("chats", nargs="?")
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--methods", nargs="+", choices=["lora", "qlora"], default=["lora", "qlora"])
    parser.add_argument("--project-7b", action="store_true")
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.project_7b:
        return project_7b()
    if args.peer:
        return peer(args.peer, args.chats, args.base)
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "chats.jsonl")
        path.write_bytes(b"\n".join(random.Random(0).sample(Path(args.chats).read_bytes().splitlines(), args.rows)))
        for method in args.methods:
            peers = ["lora", "trl"] if method == "lora" else ["qlora"]
            speed, memory = ours(method, path, args.base, Path(scratch, method))
            results.append([method, "onebee", round(speed), "", f"{memory:.2f}", ""])
            for kind in peers:
                run = measure(__file__, path, "--base", args.base, "--peer", kind, allocator="tuned")
                theirs, peak = json.loads(run.output.splitlines()[-1])
                peak, name = peak or run.peak_gib, "TRL, packed" if kind == "trl" else "transformers + peft"
                results.append(
                    [method, name, round(theirs), f"{speed / theirs:.2f}", f"{peak:.2f}", f"{memory / peak:.2f}"]
                )
    print(DEVICE, DTYPE)
    print(table(["method", "", "real tokens/s", "onebee's ratio", "peak GiB", "onebee's share"], results))


if __name__ == "__main__":
    main()
