"""Evaluates one model, or several side by side.

python eval.py ppl MODEL ... [--data PATH ...] [--json FILE]    perplexity and bits per byte
python eval.py sample MODEL ... [--prompts TEXT ...]            continuations of fixed prompts
python eval.py curves RUN ... [--picture FILE]                  training curves

MODEL is a model, run or checkpoint folder, or a Hub name.
"""

import config
from config.settings import Evaluate

if __name__ == "__main__":
    config.precheck(Evaluate, __doc__)

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import curves
import folders
import model as models
import parallel
import scoring
import sources
from cleaning import kind_of
from documents import Document, read_documents, read_lines, read_records
from errors import UserError, plain_errors
from files import write_json
from filters import language, measure
from markup import printable, table
from tokenizer import Tokenizer

Result = dict[str, Any]


def each_model(settings: Evaluate, evaluate: Callable[[models.Decoder, Tokenizer], Result]) -> dict[str, Result]:
    for name in settings.models:  # a mistyped last name should not cost the first one's results
        sources.model_folder(name)
    device = parallel.choose_device(settings.device)
    dtype = parallel.choose_dtype(settings.dtype, device)
    return {name: evaluate(*models.load(name, device, dtype)) for name in settings.models}


def with_error(result: Result, key: str, digits: int = 4) -> str:
    error = result.get(f"{key}_stderr")
    return f"{result[key]:.{digits}f}" + (f" ± {error:.{digits}f}" if error is not None else "")


def training_data(settings: Evaluate) -> str:
    """The prepared folder that the models were trained on, if they agree on one."""
    paths = {folders.find(name).record.get("settings", {}).get("data") for name in settings.models}
    path = paths.pop()
    return path if not paths and isinstance(path, str) and Path(path, "manifest.json").exists() else ""


def documents_in(path: str, settings: Evaluate) -> Iterator[Document]:
    """Of a prepared folder, the validation text: any tokenizer can be scored on that."""
    if Path(path, "manifest.json").exists():
        for file in sorted(Path(path, "clean").glob("*.val.jsonl")):
            yield from (Document(**record) for _, record in read_records(str(file), ["text"]))
        return
    for found in sources.find([path]):
        for _, suffix, document in read_documents(found.path, found.source, settings):
            prose = kind_of(document.text, suffix) == "prose"
            document.lang = language(measure(document.text), ["zh"])[0] if prose else "code"
            yield document


def ppl(settings: Evaluate) -> dict[str, Result]:
    if not (paths := list(filter(None, settings.data or [training_data(settings)]))):
        raise UserError("ppl needs --data: text files, or a prepared folder.")
    documents, taken = [], Counter[str]()
    for document in (document for path in paths for document in documents_in(path, settings) if document.text):
        taken[document.source] += 1
        if not settings.limit or taken[document.source] <= settings.limit:
            documents.append(document)
    if not documents:
        raise UserError(f"{', '.join(paths)} holds no text, or no validation text, to score. Check --data.")
    labels = {
        "by_source": np.array([d.source for d in documents]),
        "by_language": np.array([d.lang for d in documents]),
    }

    def evaluate(model: models.Decoder, tokenizer: Tokenizer) -> Result:
        length = settings.seq_len or min(model.shape.max_len, 2048)
        if length > model.shape.max_len:
            raise UserError(f"--seq_len {length} is past the model's context of {model.shape.max_len}. Lower it.")
        rows = scoring.document_losses(model, tokenizer, [document.text for document in documents], length)
        parts = {
            key: {str(name): scoring.summary(rows[names == name]) for name in np.unique(names)}
            for key, names in labels.items()
        }
        return scoring.summary(rows) | {"seq_len": length} | parts

    results = each_model(settings, evaluate)
    columns = results.values()
    rows = [
        ["loss", *(with_error(result, "loss") for result in columns)],
        ["perplexity", *(f"{result['ppl']:.2f}" for result in columns)],
        ["tokens", *(result["tokens"] for result in columns)],
        ["bits per byte", *(with_error(result, "bpb") for result in columns)],
    ]
    for key in ("by_language", "by_source"):
        for name in np.unique(labels[key]):
            rows.append([f"  {key[3:]} {name}", *(with_error(result[key][name], "bpb") for result in columns)])
    print(table(["", *results], rows))
    return results


def sample(settings: Evaluate) -> dict[str, Result]:
    files = settings.data or ([] if settings.prompts else [str(sources.SAMPLES / "prompts.txt")])
    lines = [line for file in files for line in read_lines(file, settings.encoding) if not line.startswith("# ")]
    if not (prompts := settings.prompts + [line.replace("\\n", "\n") for line in lines]):
        raise UserError(f"{', '.join(files)} holds no prompts. Write one a line.")

    def evaluate(model: models.Decoder, tokenizer: Tokenizer) -> Result:
        answers = models.complete(model, tokenizer, list(map(tokenizer.encode_document, prompts)), settings)
        rows = zip(prompts, answers, strict=True)
        return {"samples": [{"prompt": prompt, "text": text, "stopped": stop} for prompt, (text, stop) in rows]}

    results = each_model(settings, evaluate)
    for number, prompt in enumerate(prompts):
        print(f"\n=== {printable(prompt)}")
        for name, result in results.items():
            print(f"--- {name}\n" * (len(results) > 1) + printable(result["samples"][number]["text"]))
    return results


def draw_curves(settings: Evaluate) -> dict[str, Result]:
    runs = list(map(Path, settings.models))
    for run in runs:
        print(curves.as_text(run))
    target = Path(settings.picture or (runs[0] / "curves.png" if len(runs) == 1 else "curves.png"))
    curves.draw(runs, target)
    print(f"wrote {target}")
    return {str(run): {"metrics": curves.read_log(run / "metrics.jsonl")} for run in runs}


def main() -> None:
    settings = config.parse(Evaluate, __doc__)
    results = {"ppl": ppl, "sample": sample, "curves": draw_curves}[settings.mode](settings)
    if settings.json:
        write_json(Path(settings.json), next(iter(results.values())) if len(results) == 1 else {"models": results})


if __name__ == "__main__":
    with plain_errors():
        main()
