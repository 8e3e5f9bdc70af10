"""Builds chat rows for finetune.py from documents: by your templates, or written by a local chat model.

python instruct.py OUT.jsonl --input PATH ... --templates FILE [--seeds FILE]
python instruct.py OUT.jsonl --input PATH ... --model MODEL [--seeds FILE]

PATH is a prepared folder or text files. A template is a record with `user` and `assistant`, in which
{text}, {title}, {body}, {start}, {rest} and {instruction} are filled in. Seeds are instructions, one a line.
"""

import config
from config.settings import Instruct

if __name__ == "__main__":
    config.precheck(Instruct, __doc__)

import json
import random
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import conversations
import model as models
import parallel
from chat import prompt_ids
from cleaning import split_long
from config.settings import Corpus
from conversations import Example
from corpus import documents_in, even_sample
from documents import Document, read_converted, read_lines
from errors import UserError, plain_errors
from files import write_text
from filters import judge
from support.generation import complete

PLACEHOLDER = re.compile(r"\{(\w+)\}")
FIELDS = ("text", "title", "body", "start", "rest", "instruction")
ASK = {
    "zh": "{text}\n\n请根据上面的文字提出一个问题。只写问题。",
    "en": "{text}\n\nWrite one question that the text above answers. Write only the question.",
}
ANSWER_RULES = Corpus(min_bytes=1, skip=["language"])


@dataclass
class Draft:
    passage: Document
    user: str
    assistant: str
    made_by: dict[str, str]
    fault: str = ""


def passages(settings: Instruct, rng: random.Random) -> list[Document]:
    parts = (
        Document(text, document.source, document.lang)
        for document in documents_in(settings.input, settings, "train")
        for text in split_long(document.text.strip(), settings.passage_chars)
        if len(text.encode()) >= 150
    )
    if not (chosen := even_sample(parts, settings.rows, rng)):
        raise UserError(f"{', '.join(settings.input)} holds no passage of 150 bytes or more. Check --input.")
    return chosen


def fill(template: str, text: str, instruction: str = "") -> str:
    """In one pass, so that braces in the document stay as they are."""
    title, _, body = text.partition("\n")
    start = next(split_long(text, len(text) * 2 // 3))
    title = title.strip("#= \t") if len(title) <= 100 and body.strip() else ""
    values = dict(zip(FIELDS, (text, title, body.strip(), start, text[len(start) :].strip(), instruction), strict=True))
    if not all(values[name] for name in PLACEHOLDER.findall(template)):
        return ""
    return PLACEHOLDER.sub(lambda match: values[match[1]], template)


def from_templates(chosen: list[Document], seeds: list[str], settings: Instruct, rng: random.Random) -> Iterator[Draft]:
    def template_of(record: dict) -> dict:
        if not all(isinstance(record.get(key), str) for key in ("user", "assistant")):
            raise ValueError("a template needs user and assistant")
        if unknown := set(PLACEHOLDER.findall(record["user"] + record["assistant"])) - set(
            FIELDS[: None if seeds else -1]
        ):
            raise ValueError(f"{{{unknown.pop()}}} is not one of {', '.join(FIELDS)} (the last needs --seeds)")
        return record

    templates = list(read_converted(settings.templates, ["user"], template_of, settings.encoding))
    if not templates:
        raise UserError(f"{settings.templates} holds no templates. Add a record with user and assistant.")
    for passage in chosen:
        if fitting := [(line, t) for line, t in templates if (t.get("lang") or passage.lang) == passage.lang]:
            (line, template), seed = rng.choice(fitting), rng.choice(seeds or [""])
            user, assistant = (fill(template[key], passage.text, seed) for key in ("user", "assistant"))
            yield Draft(
                passage, user, assistant, {"method": "template", "template": f"{Path(settings.templates).name}:{line}"}
            )


def from_model(chosen: list[Document], seeds: list[str], settings: Instruct, rng: random.Random) -> Iterator[Draft]:
    device = parallel.choose_device(settings.device)
    model, tokenizer = models.load(settings.model, device, parallel.choose_dtype("auto", device))

    def answers(prompts: list[str]) -> list[tuple[str, bool]]:
        ids = [prompt_ids(tokenizer, [{"role": "user", "content": prompt}]) for prompt in prompts]
        return [(text.strip(), stopped) for text, stopped in complete(model, tokenizer, ids, settings)]

    if seeds:
        questions = [(rng.choice(seeds), True) for _ in chosen]
    else:
        questions = answers([fill(ASK.get(passage.lang, ASK["en"]), passage.text) for passage in chosen])
    prompts = [f"{passage.text}\n\n{question}" for passage, (question, _) in zip(chosen, questions, strict=True)]
    name = Path(settings.model).name if Path(settings.model).exists() else settings.model
    for passage, prompt, (question, asked), (answer, ended) in zip(
        chosen, prompts, questions, answers(prompts), strict=True
    ):
        fault = "" if asked and ended else "unfinished"
        if not seeds and not question.endswith(("?", "？")):
            fault = fault or "not_a_question"
        made_by = {"method": "model-written from a seed" if seeds else "model-written", "model": name}
        yield Draft(passage, prompt if seeds else question, answer, made_by, fault)


def fault_of(draft: Draft) -> str:
    if not draft.user or not draft.assistant:
        return "empty"
    if draft.assistant == draft.user:
        return "echo"
    return draft.fault or judge(draft.assistant, draft.passage.lang == "code", ANSWER_RULES)[1]


def main() -> None:
    settings = config.parse(Instruct, __doc__)
    rng = random.Random(settings.seed)
    if bool(settings.templates) == bool(settings.model):
        raise UserError("give either --templates or --model.")
    if Path(settings.out).exists():
        raise UserError(f"{settings.out} exists. Name a new file.")
    seeds = read_lines(settings.seeds, settings.encoding) if settings.seeds else []
    drafts = list((from_templates if settings.templates else from_model)(passages(settings, rng), seeds, settings, rng))
    dropped, examples = Counter[str](), []
    for number, draft in enumerate(drafts):
        if fault := fault_of(draft):
            dropped[fault] += 1
            continue
        turns = [{"role": "user", "content": draft.user}, {"role": "assistant", "content": draft.assistant}]
        examples.append(conversations.masked(Example(str(number), turns), [], Counter()))
    if not examples:
        raise UserError(f"no row passed the filters ({dict(dropped)}). Try other templates, seeds or another model.")
    kept = [examples[row] for row in np.unique(conversations.near_copies(examples))]
    dropped["duplicate"] = len(examples) - len(kept)
    rows = [
        {
            "messages": example.messages,
            "source": (draft := drafts[int(example.origin)]).passage.source,
            "made_by": draft.made_by,
        }
        for example in kept
    ]
    write_text(Path(settings.out), "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    print(
        f"wrote {len(rows):,} rows to {settings.out}; dropped: {', '.join(f'{n} {why}' for why, n in dropped.items())}"
    )


if __name__ == "__main__":
    with plain_errors():
        main()
