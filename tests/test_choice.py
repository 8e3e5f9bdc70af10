import json

import pytest
import torch
import transformers
from helpers import CASES, CHINESE, evaluate, refused, write_jsonl

from support import benchmarks
from support.conversations import Fields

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
        (
            {"passage": "P.", "question": "Why", "options": ["(A)so", "(B)no"], "label": "B", "answer": None},
            "P.Q: Why Answer Choices: (A)so (B)no\nA: Among A through B, the answer is",
            ["(A)so", "(B)no"],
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
    item = benchmarks.parse_item(Fields(record))
    assert benchmarks.build_options(item, letters=False) == [(context, ending) for ending in endings]
    assert item.gold == gold


BICYCLE = (
    "Tom's bicycle is green. It has never been any other colour.\nQuestion: What colour is Tom's bicycle?\nAnswer:"
)


@pytest.mark.parametrize(
    ("name", "right"),
    [
        ("passage.jsonl", (BICYCLE, "green")),
        ("boolq.jsonl", ("The bike is green.\nQuestion: is the bike green?\nAnswer:", "yes")),
        ("openbookqa.jsonl", ("The sun gives", "light")),
        ("winogrande.jsonl", ("The cup fell off the shelf because the shelf", "was slippery.")),
        ("mmlu_test.csv", ("Question: What is 2+2?\nAnswer:", "4")),
    ],
)
def test_more_published_files(name, right):
    assert {case.options[case.item.gold] for case in benchmarks.read_cases([str(CASES / "scoring" / name)])} == {right}


@pytest.mark.parametrize("separator", [",", ", ", ";", "\t"])
def test_mmlu_has_no_header_and_its_subject_in_its_name(separator, tmp_path):
    (tmp_path / "high_school_math_test.csv").write_text(separator.join(['"2, squared?"', *"3456B"]) + "\n")
    (case,) = benchmarks.read_cases([str(tmp_path)])
    subject = "The following are questions (with answers) about high school math."
    assert case.options[case.item.gold] == (f"{subject}\n\nQuestion: 2, squared?\nAnswer:", "4")


def test_a_letter_that_is_also_a_choice():
    assert benchmarks.find_gold("a", None, ["an", "a", "the"]) == 1
    assert benchmarks.find_gold("A", ["A", "B"], ["B", "A"]) == 0
    with pytest.raises(ValueError, match="text or its place"):
        benchmarks.find_gold("A", None, ["B", "A"])


@pytest.mark.parametrize(
    ("answered", "unanswered", "scored"),
    [
        ("train.jsonl valid.jsonl", "tests.jsonl", "valid.jsonl"),
        ("ARC-Easy-Train.jsonl ARC-Easy-Dev.jsonl ARC-Easy-Test.jsonl", "ARC-Easy-Test.csv", "ARC-Easy-Test.jsonl"),
        ("validation-00000-of-00001.jsonl test-00000-of-00001.jsonl", "", "test-00000-of-00001.jsonl"),
        ("train_xl.jsonl train_xs.jsonl dev.jsonl", "test.jsonl", "dev.jsonl"),
    ],
)
def test_of_a_published_folder_the_split_that_lm_eval_scores(answered, unanswered, scored, tmp_path, capsys):
    for name in f"{answered} {unanswered}".split():
        write_jsonl(tmp_path / name, [{"question": "q", "choices": OPTIONS, "label": 1 if name in answered else None}])
    assert [case.item.location for case in benchmarks.read_cases([str(tmp_path)])] == [f"{tmp_path / scored}:1"]
    assert "scoring the" in capsys.readouterr().out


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
    cases = benchmarks.read_cases([str(tmp_path / "exam")], shots=1, letters=True)
    listed = "\nA. 甲\nB. 乙\nC. 丙\nD. 丁\n答案："
    assert cases[1].options[0][0] == f"例题{listed} C\n\n新的问题{listed}"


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
