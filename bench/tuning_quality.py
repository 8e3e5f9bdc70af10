"""What fine-tuning SmolLM2-135M achieves.

python bench/tuning_quality.py format            a structured-output task, before and after
python bench/tuning_quality.py chats FILE.jsonl  the default beside config/lora64.py, and qat beside rounded lora
"""

import json
import random
import sys
import tempfile
from pathlib import Path

from common import ROOT, measure, tuning_task

import config
import finetune
from config.settings import Finetune
from support import model_files
from support.markup import table
from support.quantize import round_q4_0

BASE = "HuggingFaceTB/SmolLM2-135M"


def structured_output(scratch):
    measure(ROOT / "samples/people.py", scratch)
    measure(
        ROOT / "finetune.py",
        "--base",
        BASE,
        "--data",
        scratch / "people.jsonl",
        "--out_dir",
        scratch / "run",
        "--epochs",
        1,
        "--batch_size",
        8,
    )
    flags = ["--data", scratch / "people_cases.jsonl", "--max_new_tokens", 48, "--review_size", 0]
    print(measure(ROOT / "eval.py", "rules", BASE, scratch / "run", *flags).output)


def chats(path, scratch):
    (scratch / "rows.jsonl").write_bytes(b"\n".join(random.Random(0).sample(path.read_bytes().splitlines(), 160)))
    flags = ["--base", BASE, "--data", scratch / "rows.jsonl", "--epochs", 1, "--batch_size", 4, "--val_share", 0.2]
    results = []
    for name, choice in {
        "lora64": ["config/lora64.py"],
        "lora": [],
        "qlora": ["--method", "qlora"],
        "qat": ["--method", "qat"],
    }.items():
        arguments = [*choice, *map(str, flags), "--out_dir", str(scratch / name)]
        seconds = measure(ROOT / "finetune.py", *arguments).seconds
        model, tokenizer = model_files.load_model(scratch / name)
        rows = finetune.read_rows(config.parse(Finetune, "", arguments), tokenizer, 2048)
        variants = {"as trained": dict(model.state_dict())}
        if name == "lora":
            variants["rounded to Q4_0"] = {key: round_q4_0(value) for key, value in model.state_dict().items()}
        if name == "qlora":
            variants["merged into the original base"] = dict(
                model_files.read_weights(model_files.find_model(str(scratch / name)), False)
            )
        for variant, weights in variants.items():
            model.load_state_dict(weights, assign=True)
            loss = tuning_task("sft", model, rows).validate()["val_loss"]
            results.append([name, variant, f"{loss:.4f}", round(seconds)])
            print(json.dumps(results[-1]), file=sys.stderr)
    print(table(["run", "weights", "validation loss", "seconds"], results))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        structured_output(Path(folder)) if sys.argv[1] == "format" else chats(Path(sys.argv[2]), Path(folder))
