"""Chats as tokens: renders a model's chat template as transformers does, and marks the tokens to train on."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from itertools import groupby
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from support.errors import UserError
from tokenizer import Tokenizer

# In OpenAI's form: role and content, and where there are any, reasoning_content, tool_calls and tool_call_id.
# An answer with "weight": 0 is context only.
Message = dict[str, Any]
Tool = dict[str, Any]  # {"type": "function", "function": {"name": ..., "parameters": ...}}

LITERAL = "\ufdd0"  # a noncharacter: while rendering, it marks a control token that a user typed
TRAINING_DATE = datetime(2024, 7, 26)  # some templates print the date, and a run must resume on another day
THINK, END_THINK = "<think>", "</think>"
PROBE = "zqxprobe"  # text that no template has of itself


@dataclass
class Sample:
    ids: list[int]
    trained: list[bool]

    @property
    def answers(self) -> list[tuple[int, int]]:
        """The start and end of each stretch that is trained."""
        starts = [place for place, flag in enumerate(self.trained) if flag and not (place and self.trained[place - 1])]
        return [(start, [*self.trained, False].index(False, start)) for start in starts]


# Rendering


def raise_exception(message: str) -> NoReturn:
    raise ValueError(f"the chat template refuses it: {message}")


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def as_plain_block(tag: re.Match[str]) -> str:
    """{% generation %} only tells transformers where answers are."""
    return tag[1] + ("endif" if tag[2] else "if true") + tag[3]


@cache
def compiled(template: str) -> jinja2.Template:
    """A template comes with a downloaded model, so it runs in a sandbox."""
    extensions = ["jinja2.ext.loopcontrols"]
    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = to_json
    sandbox.globals["raise_exception"] = raise_exception
    try:
        return sandbox.from_string(re.sub(r"(\{%-? *)(end)?generation( *-?%\})", as_plain_block, template))
    except jinja2.TemplateError as error:
        raise UserError(f"the model's chat template is not valid Jinja ({error}). Fix it in its folder.") from None


@cache
def control_reader(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """A copy of the tokenizer that does read control tokens."""
    return tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())


@cache
def control_pattern(tokenizer: Tokenizer) -> re.Pattern[str]:
    spellings = [token["content"] for token in tokenizer.layout["added_tokens"] if token["special"]]
    return re.compile("|".join(map(re.escape, spellings)) or "(?!)")


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of messages or tools in which every string, keys too, has gone through `change`."""
    if isinstance(value, dict):
        return {change(key): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def mark_typed(tokenizer: Tokenizer, value: Any) -> Any:
    pattern = control_pattern(tokenizer)
    return map_strings(value, lambda text: pattern.sub(rf"{LITERAL}\g<0>", text.replace(LITERAL, "")))


def render(
    tokenizer: Tokenizer, messages: Sequence[Message], tools: Sequence[Tool], open_answer: bool, **variables: Any
) -> str:
    """Raises ValueError if the template does."""
    tokens = {"bos_token": tokenizer.bos or "", "eos_token": tokenizer.eos, "pad_token": tokenizer.pad}
    variables = tokens | {"strftime_now": TRAINING_DATE.strftime} | variables
    template = compiled(tokenizer.chat_template)
    try:
        return template.render(messages=messages, tools=tools or None, add_generation_prompt=open_answer, **variables)
    except (jinja2.TemplateError, TypeError) as error:
        raise ValueError(f"the chat template fails on it: {error}") from None


def encode(tokenizer: Tokenizer, rendered: str) -> list[int]:
    """The template's control tokens become tokens, and typed ones stay text. The template adds any BOS itself."""
    typed = {match.start() - count for count, match in enumerate(re.finditer(LITERAL, rendered))}
    text = rendered.replace(LITERAL, "")
    encoding = control_reader(tokenizer).encode(text, add_special_tokens=False)
    if not typed:
        return encoding.ids
    ids = []
    for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
        is_typed = token in tokenizer.control_ids and not typed.isdisjoint(range(start, end))
        ids += tokenizer.encode(text[start:end]) if is_typed else [token]
    return ids


# What a template can express. One that cannot mostly leaves the thing out without a word, so each is tried on it.


def probe_call(arguments: dict[str, Any]) -> Message:
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


QUESTION, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
PROBE_TOOL = {"type": "function", "function": {"name": PROBE, "description": "D", "parameters": {"properties": {}}}}
PROBE_CHATS: dict[str, list[Message]] = {
    "tools": [QUESTION],
    "tool calls": [QUESTION, probe_call({"x": PROBE})],
    "text beside a tool call": [QUESTION, probe_call({}) | {"content": PROBE}],
    "tool results": [QUESTION, probe_call({}), {"role": "tool", "content": PROBE, "tool_call_id": "call00001"}],
    "reasoning": [QUESTION, ANSWER | {"reasoning_content": PROBE}],
    "a system prompt": [{"role": "system", "content": PROBE}, QUESTION],
    "a later system turn": [QUESTION, ANSWER, {"role": "system", "content": PROBE}, QUESTION],
}


@cache
def can_express(tokenizer: Tokenizer, template: str, feature: str) -> bool:
    if feature == "reasoning" and END_THINK in template:  # DeepSeek-R1's knows it, but only to drop it
        return True
    try:
        return PROBE in render(tokenizer, PROBE_CHATS[feature], [PROBE_TOOL] if feature == "tools" else [], False)
    except ValueError:
        return False


def list_features(messages: Sequence[Message], tools: Sequence[Tool]) -> Iterator[str]:
    if tools:
        yield "tools"
    for turn, message in enumerate(messages):
        if message.get("tool_calls"):
            yield "tool calls"
        if message.get("tool_calls") and message["content"].strip():
            yield "text beside a tool call"
        if message["role"] == "tool":
            yield "tool results"
        if message.get("reasoning_content") and is_trained(message):
            yield "reasoning"
        if message["role"] == "system":
            yield "a later system turn" if turn else "a system prompt"


def check_expressible(tokenizer: Tokenizer, messages: Sequence[Message], tools: Sequence[Tool]) -> None:
    for feature in list_features(messages, tools):
        if not can_express(tokenizer, tokenizer.chat_template, feature):
            raise ValueError(f"the model's chat template cannot express {feature}")


# Prompts, and what the model writes after them


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)


def split_reasoning(text: str, opened: bool = False) -> tuple[str, str]:
    """Reasoning and answer. `opened` if the prompt began the reasoning. Unfinished reasoning has no answer."""
    if not opened and not text.lstrip().startswith(THINK):
        return "", text
    reasoning, _, answer = text.lstrip().removeprefix(THINK).partition(END_THINK)
    return reasoning.strip(), answer.lstrip("\n")


def prompt_ids(
    tokenizer: Tokenizer, messages: Sequence[Message], tools: Sequence[Tool] = (), thinking: bool | None = None
) -> list[int]:
    """What a server would send. With `thinking` unset, the template decides."""
    variables: dict[str, Any] = {"strftime_now": datetime.now().strftime}
    if thinking is not None:
        variables["enable_thinking"] = thinking
    try:
        check_expressible(tokenizer, messages, tools)
        prompt = render(tokenizer, mark_typed(tokenizer, messages), mark_typed(tokenizer, tools), True, **variables)
    except ValueError as error:
        raise UserError(f"cannot use the prompt {messages[-1]['content'][:40]!r}: {error}.") from None
    if thinking is False and opens_reasoning(prompt):  # this template has no switch
        prompt += f"\n{END_THINK}\n\n"
    return encode(tokenizer, prompt)


def split_reply(tokenizer: Tokenizer, prompt: list[int], text: str) -> tuple[str, str]:
    """The reasoning and the answer in what a model wrote after `prompt`."""
    return split_reasoning(text, opens_reasoning(tokenizer.decode(prompt[-8:])))


def prompt_and_answer(tokenizer: Tokenizer, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[str, str]:
    """The prompt that a server would send for the last message, and the text that must follow it."""
    *context, last = messages
    prompt = render(tokenizer, context, tools, True)
    whole = render(tokenizer, messages, tools, False)
    reasoning, text = split_reasoning(last["content"])
    reasoning = last.get("reasoning_content", reasoning).strip()
    if whole.startswith(prompt) and reasoning in whole[len(prompt) :]:
        return prompt, whole[len(prompt) :]
    if context[0]["role"] == "system":  # Mistral's shows it only while the chat waits for an answer
        return prompt, prompt_and_answer(tokenizer, messages[1:], tools)[1]
    if last.get("tool_calls") or text.strip() not in whole:
        raise ValueError("the chat template's answers do not follow from its prompt")
    # DeepSeek-R1's prompts for reasoning, and then drops it from the finished turn.
    ending = whole.rpartition(text.strip())[2].lstrip(" \n")
    if opens_reasoning(prompt):
        return prompt, f"{reasoning}\n{END_THINK}\n\n{text}{ending}"
    if reasoning:
        return prompt, f"{THINK}\n{reasoning}\n{END_THINK}\n\n{text}{ending}"
    return prompt, text + ending


def turn_ids(tokenizer: Tokenizer, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[list[int], int]:
    """The ids up to the last message's stop token, and how many of them are the prompt."""
    prompt, answer = prompt_and_answer(tokenizer, messages, tools)
    asked = encode(tokenizer, prompt)
    ids = encode(tokenizer, prompt + answer)
    if ids[: len(asked)] != asked:  # a token spans the seam, as "\n\n" may, and no server's prompt would end so
        ids = asked + encode(tokenizer, answer)
    for place in range(len(asked), len(ids)):
        if ids[place] in tokenizer.stop_ids:
            return ids[: place + 1], len(asked)
    raise UserError("the chat template ends answers with no stop token. Set eos_token in tokenizer_config.json.")


def to_samples(
    tokenizer: Tokenizer, messages: Sequence[Message], tools: Sequence[Tool] = (), seq_len: int | None = None
) -> list[Sample]:
    """One sample, or several where the template rewrites earlier turns, as Qwen3's does. ValueError says why not."""
    check_expressible(tokenizer, messages, tools)
    messages, tools = mark_typed(tokenizer, messages), mark_typed(tokenizer, tools)
    samples: list[Sample] = []
    for turn in reversed(range(len(messages))):  # the longest first, so that an overlong chat is rendered once
        if not is_trained(messages[turn]):
            continue
        ids, start = turn_ids(tokenizer, messages[: turn + 1], tools)
        if seq_len and len(ids) > seq_len:
            raise ValueError(f"longer than --seq_len {seq_len}, and answers are never cut")
        if not samples or samples[-1].ids[: len(ids)] != ids:
            samples.append(Sample(ids, [False] * len(ids)))
        samples[-1].trained[start : len(ids)] = [True] * (len(ids) - start)
    return samples[::-1]


def turn_end(tokenizer: Tokenizer) -> int:
    """The stop token that ends an answer."""
    return turn_ids(tokenizer, [QUESTION, ANSWER], [])[0][-1]


def call_marker(tokenizer: Tokenizer) -> str:
    """What a server looks for before a call's JSON, such as <tool_call>. Llama 3 has nothing there."""
    if not can_express(tokenizer, tokenizer.chat_template, "tool calls"):
        return ""
    _, answer = prompt_and_answer(tokenizer, PROBE_CHATS["tool calls"], [])
    return answer.rpartition(END_THINK)[2].partition("{")[0].strip().removesuffix("[").strip()


# Showing


def marked(tokenizer: Tokenizer, sample: Sample) -> str:
    parts = []
    for trained, run in groupby(zip(sample.ids, sample.trained, strict=True), lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in run])
        parts.append(f"⟦{text}⟧" if trained else text)
    return "".join(parts)


def stream_text(tokenizer: Tokenizer, tokens: Iterator[int], show: Callable[[str], Any]) -> str:
    """Shows text as its tokens come, holding back a character until all its bytes are there."""
    ids, shown = [], 0
    for token in tokens:
        if token not in tokenizer.stop_ids:
            ids.append(token)
        whole = tokenizer.decode(ids).rstrip("\ufffd")
        show(whole[shown:])
        shown = max(shown, len(whole))
    text = tokenizer.decode(ids)
    show(text[shown:])
    return text
