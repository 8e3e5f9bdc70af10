"""Real models' chat templates, from the trl package, against transformers' rendering of them."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import tokenizers
import transformers
from helpers import CASES, ROOT

import finetune
import tokenizer as tokenizing
from config.settings import Finetune
from support import chat

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
QWEN, LLAMA = (None, "<|im_end|>"), ("<|begin_of_text|>", "<|eot_id|>")
DEEPSEEK = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
# Each template's BOS and EOS, and the chats below that it cannot express.
FAMILIES = {
    "qwen2_5": (QWEN, "reasoning"),
    "qwen3": (QWEN, ""),
    "qwen3_instruct_2507": (QWEN, "reasoning"),
    "qwen3_thinking_2507": (QWEN, ""),
    "llama3_1": (LLAMA, "reasoning two_calls"),
    "llama3_2": (LLAMA, "reasoning two_calls"),
    "deepseek_r1_distill": (DEEPSEEK, "tools two_calls"),
    "mistral": (("<s>", "</s>"), "reasoning tools two_calls"),
    "mistral_7b_v0_3": (("<s>", "</s>"), "reasoning two_calls"),
    "smollm2": (QWEN, "reasoning tools two_calls"),
    "ours": (QWEN, ""),
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "天气", "parameters": {"type": "object"}}}]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(city):
    return {"id": f"call0{city}", "type": "function", "function": {"name": "weather", "arguments": {"city": city}}}


def result(city):
    return say("tool", "rain", tool_call_id=f"call0{city}")


ASK, ANSWER = say("user", "Weather?"), say("assistant", "下雨。")
CHATS = {
    "plain": [ASK, ANSWER],
    "multi_turn": [ASK, ANSWER, say("user", "Sure?"), say("assistant", "Yes.")],
    "tools": [ASK, say("assistant", "", tool_calls=[call("Oslo")]), result("Oslo"), ANSWER],
    "two_calls": [
        ASK,
        say("assistant", "Wait.", tool_calls=[call("Oslo"), call("Rome")]),
        result("Oslo"),
        result("Rome"),
        ANSWER,
    ],
    "reasoning": [ASK, ANSWER | {"reasoning_content": "Clouds."}, ASK, ANSWER | {"reasoning_content": "Wet."}],
}


def both(name, data):
    (bos, eos), _ = FAMILIES[name]
    backend = tokenizing.load_tokenizer(data).backend
    backend.add_special_tokens([token for token in (bos, eos, "<|start_header_id|>", "<｜Assistant｜>") if token])
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    copy = tokenizers.Tokenizer.from_str(backend.to_str())
    template = None if name == "ours" else (TEMPLATES / f"{name}.jinja").read_text("utf-8")
    ours = tokenizing.Tokenizer(backend, {"chat_template": template, "bos_token": bos, "eos_token": eos})
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=copy, bos_token=bos, eos_token=eos)
    theirs.chat_template = ours.chat_template
    return ours, theirs


def spans(samples):
    """The ids before each trained span, and up to its end."""
    for sample in samples:
        edges = [n for n, flag in enumerate([*sample.trained, False]) if flag != ([False, *sample.trained])[n]]
        yield from ((sample.ids[:start], sample.ids[:end]) for start, end in zip(edges[::2], edges[1::2], strict=True))


@pytest.mark.parametrize("kind", CHATS)
@pytest.mark.parametrize("name", FAMILIES)
def test_ids_are_transformers_and_each_span_starts_where_the_prompt_ends(name, kind, data):
    ours, theirs = both(name, data)
    messages, tools = CHATS[kind], TOOLS if kind in ("tools", "two_calls") else None
    if kind in FAMILIES[name][1].split():
        with pytest.raises(ValueError, match="cannot express|refuses"):
            chat.to_samples(ours, messages, tools or [])
        return
    turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    options = {"tools": tools, "date_string": "26 Jul 2024", "return_dict": False}
    for turn, (prompt, whole) in zip(turns, spans(chat.to_samples(ours, messages, tools or [])), strict=True):
        assert prompt == theirs.apply_chat_template(messages[:turn], add_generation_prompt=True, **options)
        expected = theirs.apply_chat_template(messages[: turn + 1], **options)
        if name == "deepseek_r1_distill":
            reasoning, text = messages[turn].get("reasoning_content", ""), messages[turn]["content"]
            assert ours.decode(whole[len(prompt) :]) == f"{reasoning}\n</think>\n\n{text}{ours.eos}"
        elif expected[: len(prompt)] != prompt:  # the prompt's last "\n" is half of a token there
            assert name == "qwen3_thinking_2507"
            assert ours.decode(whole) == ours.decode(expected).rstrip("\n")
        else:
            assert whole == expected[: len(whole)]
            assert ours.decode(expected[len(whole) - 1 :]).rstrip("\n") == ours.eos


@pytest.mark.parametrize("kind", CHATS)
@pytest.mark.parametrize("opening", [[], [say("system", "Be brief.")]])
def test_our_template_has_qwen3s_form(kind, opening, data):
    ours, qwen = both("ours", data)[0], both("qwen3", data)[0]
    ours.chat_template = ours.own_template(thinks=True)
    messages, tools = opening + CHATS[kind], TOOLS if "call" in str(CHATS[kind]) else []
    assert chat.to_samples(ours, messages, tools) == chat.to_samples(qwen, messages, tools)
    assert chat.prompt_ids(ours, messages[:-1], tools, False) == chat.prompt_ids(qwen, messages[:-1], tools, False)


def test_mistrals_system_prompt_is_trained_as_it_is_served(data):
    ours, _ = both("mistral_7b_v0_3", data)
    (sample,) = chat.to_samples(ours, [say("system", "S"), ASK, ANSWER])
    assert chat.marked(ours, sample) == "<s>[INST] S\n\nWeather?[/INST]⟦ 下雨。</s>⟧"


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "deepseek_r1_distill"])
def test_thinking_can_be_switched_off_and_is_no_part_of_the_answer(name, data):
    ours, _ = both(name, data)
    prompt = chat.prompt_ids(ours, [ASK], thinking=False)
    assert ours.decode(prompt).endswith("<think>\n\n</think>\n\n")
    assert chat.split_reply(ours, prompt, "Rain") == ("", "Rain")
    prompt, opening = chat.prompt_ids(ours, [ASK]), "<think>" if name == "qwen3" else ""
    assert chat.split_reply(ours, prompt, f"{opening}Sun?</think>\n\nRain") == ("Sun?", "Rain")
    assert chat.split_reply(ours, prompt, f"{opening}Rain, or") == ("Rain, or", "")


def test_an_overlong_chat_is_rendered_once(data, monkeypatch):
    tokenizer, render, lengths = tokenizing.load_tokenizer(data), chat.render, []
    monkeypatch.setattr(chat, "render", lambda *arguments: lengths.append(len(arguments[1])) or render(*arguments))
    with pytest.raises(ValueError, match="longer than"):
        chat.to_samples(tokenizer, [ASK, ANSWER] * 1000, seq_len=2048)
    assert lengths == [1999, 2000]


def test_a_stored_model_keeps_its_template_until_its_chats_need_more(chats):
    tokenizer = tokenizing.load_tokenizer(ROOT / "tests/format_1/tuned")
    stored = tokenizer.chat_template
    finetune.read_rows(Finetune(data=[str(chats)]), tokenizer, 2048)
    assert tokenizer.chat_template == stored
    rows = finetune.read_rows(Finetune(data=[str(CASES / "chats/tools.jsonl")]), tokenizer, 2048)
    assert len(rows.train) == 3
    assert '⟦<tool_call>\n{"name": "weather", "arguments": {"city": "北京"}}' in chat.marked(
        tokenizer, rows.train[0].samples[0]
    )


def llama_like(data, **end):
    """With a BOS that it adds, </s>, and none of our control tokens."""
    layout = json.dumps(tokenizing.load_tokenizer(data).layout)
    for old, new in {"<|endoftext|>": "</s>", "<|pad|>": "<s>", "<|im_start|>": "<a>", "<|im_end|>": "<b>"}.items():
        layout = layout.replace(old, new)
    backend = tokenizers.Tokenizer.from_str(layout)
    backend.add_special_tokens([tokenizers.AddedToken("</s>", special=True, **end)])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend


def test_a_base_that_was_pretrained_with_a_bos_is_tuned_with_it(data):
    backend = llama_like(data, normalized=True)
    backend.normalizer = tokenizers.normalizers.Prepend("▁")  # with that, early Llama 2 files miss </s> after a word
    (sample,) = chat.to_samples(tokenizing.Tokenizer(backend, {"bos_token": "<s>"}), CHATS["plain"])
    assert (sample.ids[0], sample.ids.count(1), sample.ids[-1]) == (1, 1, 0)


def test_an_ordinary_token_spelled_like_an_end_token_ends_nothing(data):
    layout = json.loads(llama_like(data).to_str())
    del layout["added_tokens"][0]
    tokenizer = tokenizing.Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(layout)), {"eos_token": "<b>"})
    assert tokenizer.stop_ids == {3}
