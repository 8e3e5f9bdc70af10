import json
import shutil

import pytest
from helpers import CASES, SMOLLM, edit_json, evaluate, read_jsonl, refused, write_jsonl

from support import checks, judging, model_files
from support.api import Reply
from support.chat import split_reasoning

CALL = {"name": "f", "arguments": {"a": "x", "b": [1]}}


@pytest.mark.parametrize(
    ("check", "good", "bad"),
    [
        ({"required": ["paris", "法国"]}, "Paris，法国", "Paris"),
        ({"required": "a", "forbidden": ["secret"]}, "a word", "a SECRET"),
        ({"pattern": r"^\d+\."}, "1. one", "one"),
        ({"json_keys": ["a"]}, '```json\n{"a": 1}\n```', '{"a": 1} and more'),
        ({"json_keys": []}, "[1]", "1"),
        ({"required": "a", "max_chars": "3"}, "abc", "abcd"),
        ({"answer": ["yes", "是"]}, "Yes.", "yes and no"),
        ({"number": 0}, "So 5 - 5 = 0.", "0 or 1"),
        ({"answer": "Add them.\n#### 1,200"}, "It is 1200.0", "It is 200"),
        ({"number": "-1,200"}, "A loss: -$1,200", "5-1200"),
        ({"number": 0.5}, r"\boxed{\frac{1}{2}} in 3 steps", "1/0"),
        ({"number": 25}, "25 m²", "2.5"),
        ({"keyword": "低秩"}, "低秩适配", "不知道"),
        ({"tool_call": CALL}, '{"name": "f", "parameters": {"b": [1], "a": "x"}}', '{"name": "f", "arguments": {}}'),
        ({"tool_calls": [CALL]}, f"<tool_call>{json.dumps(CALL)}</tool_call>", f"<tool_call>{json.dumps(CALL)}"),
        ({"tool_calls": [CALL]}, f"[TOOL_CALLS] {json.dumps([CALL])}", json.dumps([CALL, CALL])),
        ({"required": "go"}, "| go | 1000000000000000000000000000 |\n|" + "-" * 40, "go " + "on and " * 6),
    ],
)
def test_each_check(check, good, bad):
    case = checks.parse_cases({"prompt": "p"} | check, False, set())[0]
    assert checks.failures(case, good, True) == [] and len(checks.failures(case, bad, True)) == 1
    assert checks.failures(case, good, False) == ["did_not_stop"]


def test_gibberish_fails_and_a_sample_is_written_for_review(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("eval.complete", lambda model, tokenizer, prompts, _: [("qzx vbn", True)] * len(prompts))
    options = ["--review", tmp_path / "review.md", "--review_size", 3]
    result = evaluate(tmp_path, "rules", trained, *options)
    assert result["pass_rate"] == 0
    assert set(result["failures"]) - {"prompt_too_long"} <= set(checks.CHECKS)  # it stops, so only a check can fail it
    assert len(result["by_category"]) == 5
    evaluate(tmp_path, "rules", trained, *options)
    assert (tmp_path / "review.md").read_text("utf-8").count("\n## rules") == 3 and (tmp_path / "review-2.md").exists()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no cases"),
        ([{"prompt": "p", "requried": "a"}], "Did you mean required"),
        ([{"prompt": "p", "max_chars": 9}], "gibberish would pass"),
        ([{"prompt": "p", "pattern": "("}], "line 1"),
        ([{"required": "a"}], "needs a prompt"),
    ],
)
def test_a_bad_file_gets_a_message_and_no_score(rows, message, trained, tmp_path):
    assert message in refused("eval", "rules", trained, "--data", write_jsonl(tmp_path / "t.jsonl", rows))


@pytest.mark.parametrize("row", read_jsonl(CASES / "scoring/replies.jsonl"))
def test_replies_as_models_write_them(row):
    (case,) = checks.parse_cases(row, False, set())
    assert (not checks.failures(case, split_reasoning(row["reply"])[1], True)) == row["passes"]


def test_a_chat_file_is_checked_on_its_calls(trained, tmp_path, monkeypatch):
    call = '{"name": "weather", "arguments": {"city": "%s"}}'
    replies = [f"<think>hm</think><tool_call>\n{call % '北京'}\n</tool_call>", "Rain.", call % "Oslo"]
    monkeypatch.setattr("eval.complete", lambda *arguments: [(reply, True) for reply in replies])
    base = shutil.copytree(trained / "model", tmp_path / "base")
    edit_json(base / "config.json", max_position_embeddings=2048)
    result = evaluate(tmp_path, "rules", base, "--data", CASES / "chats/tools.jsonl", "--review_size", 0)
    assert [row["failed"] for row in result["answers"]] == [[], ["tool_calls"], ["tool_call_form"]]


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("pass", True),
        ("PASS. It does not fail any criterion.", True),
        ("**FAIL**: it would PASS with a date", False),
        ("It fails to pass, so FAIL", False),
        ("结论：PASS。", True),
        ("It does not pass.", None),
        ("Passable", None),
    ],
)
def test_a_judges_verdict(text, verdict):
    assert judging.verdict_in(Reply(text)) is verdict


def test_a_local_judge_gives_the_likelier_verdict():
    model, tokenizer = model_files.load_model(f"{SMOLLM}-Instruct")
    prompts = [[{"role": "user", "content": f"Repeat this word and nothing else: {word}"}] for word in ("PASS", "FAIL")]
    assert judging.local_verdicts(model, tokenizer, prompts) == [True, False]
