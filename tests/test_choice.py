import json

import pytest
import torch
import transformers
from helpers import CHINESE, refused, write_jsonl
from test_eval import evaluate

import choice

OPTIONS = ["a loop", "a name"]
ASKED = "Question: What is x?\nAnswer:"


@pytest.mark.parametrize(
    ("record", "context", "endings", "gold"),
    [
        (
            {"question": "What is x?", "choices": {"text": OPTIONS, "label": ["1", "2"]}, "answerkey": "2"},
            ASKED,
            OPTIONS,
            1,
        ),
        (
            {
                "question": {
                    "stem": "What is x?",
                    "choices": [{"text": t, "label": k} for t, k in zip(OPTIONS, "AB", strict=True)],
                },
                "answerkey": "B",
            },
            ASKED,
            OPTIONS,
            1,
        ),
        ({"query": "Question: What is x?", "choices": OPTIONS, "gold": 1}, ASKED, OPTIONS, 1),
        ({"goal": "What is x?", "sol1": "a loop", "sol2": "a name", "label": 0.0}, ASKED, OPTIONS, 0),
        ({"question": "何为x", "a": "甲", "b": "乙", "answer": " b"}, "问题：何为x\n答案：", ["甲", "乙"], 1),
        (
            {"activity_label": "Code", "ctx_a": "[header] Go.", "ctx_b": "it is", "endings": OPTIONS, "label": "1"},
            "Code: Go. It is",
            OPTIONS,
            1,
        ),
        ({"context": "x is a", "continuation": "name"}, "x is a", ["name"], 0),
        ({"text": "x is a name"}, "x is a", ["name"], 0),
    ],
)
def test_published_shapes(record, context, endings, gold):
    item = choice.item_of(record)
    assert (*choice.prompt_of(item, letters=False), item.gold) == (context, endings, gold)


def test_scores_are_transformers_log_likelihoods(trained, tmp_path):
    rows = [{"goal": f"What is {word}?", "sol1": "a loop", "sol2": f"the {word} type"} for word in ("x", "list", "it")]
    (tmp_path / "valid-labels.lst").write_text("0\n1\n1\n")
    result = evaluate(tmp_path, "choice", trained, "--data", write_jsonl(tmp_path / "valid.jsonl", rows), "--shots", 1)
    reference = transformers.AutoModelForCausalLM.from_pretrained(trained / "model")
    tokenizer, right = transformers.AutoTokenizer.from_pretrained(trained / "model"), 0
    for row, item in zip(rows[1:], result["items"], strict=True):
        context, expected = f"{ASKED} a loop\n\nQuestion: {row['goal']}\nAnswer:", []
        for key in ("sol1", "sol2"):
            ids, start = torch.tensor(tokenizer.encode(f"{context} {row[key]}")), len(tokenizer.encode(context))
            expected.append(
                reference(ids[None]).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[start:, None]).sum().item()
            )
        assert item["loglikelihoods"] == pytest.approx(expected, abs=1e-4)
        right += expected[1] > expected[0]
    assert (result["n"], result["chance"], result["acc"]) == (2, 0.5, right / 2) and not result["cut_to_context"]


@pytest.mark.parametrize(("scored", "suffix"), [("test", ""), ("val", "_{}")])
def test_cmmlu_and_ceval_folders_with_contamination(scored, suffix, trained, data, tmp_path):
    seen = json.loads((data / "clean/zh.jsonl").read_text("utf-8").splitlines()[0])["text"][:30]
    questions = {"dev": ["例题"], "test": ["没有答案"]} | {scored: [seen, "新的问题", CHINESE[0][:5]]}
    for split, texts in questions.items():
        (tmp_path / "exam" / split).mkdir(parents=True)
        lines = [",Question,A,B,C,D,Answer", *(f"0,{q},甲,乙,丙,丁,{'' if q == '没有答案' else 'C'}" for q in texts)]
        (tmp_path / "exam" / split / f"art{suffix.format(split)}.csv").write_text("\n".join(lines), encoding="utf-8")
    options = ["--data", tmp_path / "exam", "--shots", 1, "--score", "letter"]
    result = evaluate(tmp_path, "choice", trained, *options, "--train_data", data)
    assert list(result["by_task"]) == ["exam/art"] and result["clean"]["n"] == 2
    assert [item["contaminated"] for item in result["items"]] == [True, False, False]
    settings = choice.Evaluate(data=[str(tmp_path / "exam")], shots=1, score="letter")
    listed = "\nA. 甲\nB. 乙\nC. 丙\nD. 丁\n答案："
    assert choice.read_cases(settings)[1].context == f"例题{listed} C\n\n新的问题{listed}"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no items"),
        ([{"question": "q"}], "line 1: it needs"),
        ([{"question": "q", "choices": OPTIONS, "answer": 2}], "names none"),
    ],
)
def test_a_bad_task_gets_a_message_and_no_score(rows, message, trained, tmp_path):
    assert message in refused("eval", "choice", trained, "--data", write_jsonl(tmp_path / "t.jsonl", rows))
