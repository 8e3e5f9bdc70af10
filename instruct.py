"""Builds chat rows for finetune.py from documents: by your templates, or written by a chat model.

python instruct.py OUT.jsonl --input PATH ... --templates FILE [--seeds FILE]
python instruct.py OUT.jsonl --input PATH ... --model MODEL [--seeds FILE]
python instruct.py OUT.jsonl --input PATH ... --model URL --model_name NAME [--seeds FILE]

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
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from config.settings import CorpusConfig
from finetune import near_copies
from prepare import apply_rules
from support import chat_rows, model_files, parallel
from support.api import Client, Reply, is_url
from support.chat import Message, prompt_ids, split_reply
from support.cleaning import split_long
from support.conversations import Example, Notes
from support.corpus import documents_in, even_sample
from support.documents import Document, read_converted, read_lines
from support.errors import UserError, plain_errors
from support.files import beside, write_text
from support.generation import TEMPERATURE, complete
from support.markup import printable

Writer = Callable[[list[list[Message]]], list[Reply]]
PLACEHOLDER = re.compile(r"\{(\w+)\}")
FIELDS = ("text", "title", "body", "start", "rest", "instruction")
ASK = {
    "zh": "{text}\n\n请根据上面的文字提出一个问题。只写问题。",
    "en": "{text}\n\nWrite one question that the text above answers. Write only the question.",
}
ANSWER_RULES = CorpusConfig(min_bytes=1, skip=["language"])


@dataclass
class Draft:
    passage: Document
    user: str
    assistant: str
    made_by: dict[str, str]
    fault: str = ""
    reasoning: str = ""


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


def from_templates(
    path: str, chosen: list[Document], seeds: list[str], settings: Instruct, rng: random.Random
) -> Iterator[Draft]:
    known = set(FIELDS) if seeds else set(FIELDS) - {"instruction"}

    def parse_template(record: dict) -> dict:
        if not all(isinstance(record.get(key), str) for key in ("user", "assistant")):
            raise ValueError("a template needs user and assistant")
        for name in set(PLACEHOLDER.findall(record["user"] + record["assistant"])) - known:
            raise ValueError(f"{{{name}}} is not one of {', '.join(FIELDS)} (the last needs --seeds)")
        return record

    templates = dict(read_converted(path, ["user"], parse_template, settings.encoding))  # by line
    if not templates:
        raise UserError(f"{path} holds no templates. Add a record with user and assistant.")
    for passage in chosen:
        fitting = [line for line, template in templates.items() if template.get("lang") in (None, "", passage.lang)]
        if not fitting:
            continue
        line, seed = rng.choice(fitting), rng.choice(seeds or [""])
        user = fill(templates[line]["user"], passage.text, seed)
        assistant = fill(templates[line]["assistant"], passage.text, seed)
        yield Draft(passage, user, assistant, {"method": "template", "template": f"{Path(path).name}:{line}"})


def local_writer(name: str, settings: Instruct) -> Writer:
    device = parallel.choose_device(settings.device)
    model, tokenizer = model_files.load_model(name, device, parallel.choose_dtype("auto", device))

    def write(chats: list[list[Message]]) -> list[Reply]:
        prompts = [prompt_ids(tokenizer, messages, thinking=settings.thinking) for messages in chats]
        replies = []
        for ids, (written, stopped) in zip(prompts, complete(model, tokenizer, prompts, settings), strict=True):
            reasoning, text = split_reply(tokenizer, ids, written)
            replies.append(Reply(text, reasoning, stopped))
        return replies

    return write


def remote_client(url: str, settings: Instruct) -> Client:
    options = {
        "max_tokens": settings.max_new_tokens,
        "temperature": TEMPERATURE if settings.temperature is None else settings.temperature,
        "top_p": settings.top_p,
        "seed": settings.seed,
        "chat_template_kwargs": {"enable_thinking": settings.thinking},
    }
    journal = beside(Path(settings.out), "replies")
    return Client(url, settings.model_name, "INSTRUCT_API_KEY", options, journal)


def from_model(
    chosen: list[Document], seeds: list[str], write: Writer, settings: Instruct, rng: random.Random
) -> Iterator[Draft]:
    def ask(prompts: list[str]) -> list[Reply]:
        return write([[{"role": "user", "content": prompt}] for prompt in prompts])

    if seeds:
        questions = [Reply(rng.choice(seeds)) for _ in chosen]
    else:
        questions = ask([fill(ASK.get(passage.lang, ASK["en"]), passage.text) for passage in chosen])
    name = str(settings.model)
    if is_url(name):  # its address may be private, as a path may
        name = settings.model_name or "unnamed"
    elif Path(name).exists():
        name = Path(name).name
    made_by = {"method": "model-written from a seed" if seeds else "model-written", "model": name}
    drafts = []
    for passage, question in zip(chosen, questions, strict=True):
        drafts.append(Draft(passage, question.text.strip(), "", made_by, reply_fault(question)))
        if not seeds and not drafts[-1].user.endswith(("?", "？")):
            drafts[-1].fault = drafts[-1].fault or "not_a_question"
    sound = [draft for draft in drafts if not draft.fault]
    prompts = [f"{draft.passage.text}\n\n{draft.user}" for draft in sound]
    for draft, prompt, answer in zip(sound, prompts, ask(prompts), strict=True):
        draft.user = prompt if seeds else draft.user
        draft.assistant, draft.fault = answer.text.strip(), reply_fault(answer)
        draft.reasoning = answer.reasoning if settings.thinking else ""
    return iter(drafts)


def reply_fault(reply: Reply) -> str:
    if reply.refusal:
        return f"refused ({reply.refusal[:100]})"
    return "" if reply.stopped else "unfinished"


def find_fault(draft: Draft) -> str:
    if draft.fault:
        return draft.fault
    if not draft.user or not draft.assistant:
        return "empty"
    if draft.assistant == draft.user:
        return "echo"
    return apply_rules(draft.assistant, draft.passage.lang == "code", ANSWER_RULES)[1]


def without_personal_data(chosen: list[Document], settings: Instruct, notes: Notes) -> list[Document]:
    """Before any model sees them, as it may be someone else's."""
    texts = [Example(f"{p.source}:{number}", [{"role": "user", "content": p.text}]) for number, p in enumerate(chosen)]
    kept = chat_rows.screen(texts, settings.mask_personal, settings.allow_personal, notes)
    return [replace(chosen[int(e.location.rpartition(":")[2])], text=e.messages[0]["content"]) for e in kept]


def finished_rows(drafts: list[Draft], settings: Instruct, notes: Notes) -> list[dict[str, Any]]:
    examples, by_location = [], {}
    for number, draft in enumerate(drafts, 1):
        location = f"draft:{number}"
        if fault := find_fault(draft):
            notes.leave_out(location, fault)
            continue
        answer = {"role": "assistant", "content": draft.assistant}
        if draft.reasoning:
            answer["reasoning_content"] = draft.reasoning
        examples.append(Example(location, [{"role": "user", "content": draft.user}, answer]))
        by_location[location] = draft
    examples = chat_rows.screen(examples, settings.mask_personal, settings.allow_personal, notes)
    if not examples:
        raise UserError(f"no row passed the filters. Try other templates, seeds or another model.\n{notes}")
    rows = []
    for place, (example, original) in enumerate(zip(examples, near_copies(examples), strict=True)):
        draft = by_location[example.location]
        if original == place:
            rows.append({"messages": example.messages, "source": draft.passage.source, "made_by": draft.made_by})
        else:
            notes.leave_out(example.location, "duplicate")
    return rows


def main() -> None:
    settings = config.parse(Instruct, __doc__)
    rng, notes = random.Random(settings.seed), Notes()
    if bool(settings.templates) == bool(settings.model):
        raise UserError("give either --templates or --model.")
    if Path(settings.out).exists():
        raise UserError(f"{settings.out} exists. Name a new file.")
    client = remote_client(settings.model, settings) if settings.model and is_url(settings.model) else None
    seeds = read_lines(settings.seeds, settings.encoding) if settings.seeds else []
    chosen = without_personal_data(passages(settings, rng), settings, notes)
    if settings.templates:
        drafts = from_templates(settings.templates, chosen, seeds, settings, rng)
    else:
        write = (
            partial(client.ask, concurrency=settings.concurrency)
            if client
            else local_writer(str(settings.model), settings)
        )
        drafts = from_model(chosen, seeds, write, settings, rng)
    rows = finished_rows(list(drafts), settings, notes)
    write_text(Path(settings.out), "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    if client:
        client.forget()
    print(printable(f"{notes}\nwrote {len(rows):,} rows to {settings.out}".strip()))


if __name__ == "__main__":
    with plain_errors():
        main()
