import json
import random

import numpy as np
import pytest
from helpers import CASES, words, write_jsonl

import finetune
from support import chat_rows, conversations
from support.conversations import Example, Notes
from support.errors import UserError

SYSTEM, Q, A = (
    {"role": role, "content": text} for role, text in (("system", "S"), ("user", "Q\nI"), ("assistant", "A"))
)
SHAREGPT = [{"from": "human", "value": "Q\nI"}, {"from": "gpt", "value": "A"}]


def read(path):
    return conversations.read_examples([str(path)], "utf-8", Notes())


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [SYSTEM, Q, A, Q]}, [SYSTEM, Q, A]),
        ({"system": "S", "conversations": SHAREGPT}, [SYSTEM, Q, A]),
        ({"System": "", "Conversations": [Q | {"role": "User"}, A]}, [Q, A]),
        ({"instruction": "Q", "input": "I", "output": "A", "history": [["Q\nI", "A"]]}, [Q, A, Q, A]),
        ({"question": "Q\r\nI", "answer": 0}, [Q, A | {"content": "0"}]),
        ({"system_prompt": "S", "instruction": "Q", "question": "I", "response": "A"}, [SYSTEM, Q, A]),
        ({"question": "Q\nI", "answer": {"名": [1]}}, [Q, A | {"content": '{"名": [1]}'}]),
        ({"prompt": [Q], "completion": [A]}, [Q, A]),
        ({"messages": [Q, A | {"content": [{"type": "text", "text": "A"}]}]}, [Q, A]),
        ({"messages": [Q, A | {"loss_weight": 0.0}, Q, A]}, [Q, A | {"weight": 0}, Q, A]),
    ],
)
def test_shapes(row, expected, tmp_path):
    assert read(write_jsonl(tmp_path / "a.jsonl", [row]))[0].messages == expected


def read_case(name, **columns):
    notes = Notes()
    examples = conversations.read_examples([str(CASES / "chats" / f"{name}.jsonl")], "utf-8", notes, columns)
    return examples, notes


def trained(examples):
    return [turn["content"] for example in examples for turn in example.messages if conversations.is_trained(turn)]


def test_answers_marked_bad_are_never_trained():
    assert trained(read_case("loss_flags")[0]) == ["等于七。", "Lima.", "White.", "Four.", "今天晴。"]
    examples, notes = read_case("labelled")
    assert trained(examples) == ["Yes."]
    assert "3 left out" in str(notes)


def test_a_label_of_0_or_1_is_ambiguous(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Q", "answer": str(n), "label": float(n)} for n in (0, 1)])
    with pytest.raises(UserError, match="label=none"):
        read(path)
    for column, expected in (("label", ["1"]), ("none", ["0", "1"])):
        assert trained(conversations.read_examples([str(path)], "utf-8", Notes(), {"label": column})) == expected


def test_other_shapes_of_pairs():
    examples = read_case("rejected_response")[0] + read_case("hh")[0]
    assert [(e.messages[-1]["content"], e.rejected[-1]["content"], len(e.messages)) for e in examples] == [
        ("不是，是哺乳动物。", "是鱼。", 2),
        ("不，冰更轻。", "冰更重。", 2),
        ("十二个月。", "十个月。", 2),
        ("Hello.", "Go away.", 2),
    ]


def test_tools_calls_and_results_stay_structured():
    openai, sharegpt, legacy = read_case("tools")[0]
    (pair,) = read_case("tool_pairs")[0]
    assert openai.tools == sharegpt.tools == legacy.tools
    assert openai.tools[0]["function"]["name"] == "weather"
    cities = [
        [call["function"]["arguments"]["city"] for call in example.messages[1]["tool_calls"]]
        for example in (openai, sharegpt, legacy, pair)
    ]
    assert cities == [["北京"], ["Oslo", "Rome"], ["Oslo"], ["Oslo"]]
    assert sharegpt.messages[2:4] == [{"role": "tool", "content": "rain"}, {"role": "tool", "content": "sun"}]
    assert legacy.messages[1]["content"] == "Let me check."


def test_reasoning_is_kept_under_any_name():
    answers = [example.messages[-1] for example in read_case("reasoning")[0]]
    assert [turn.get("reasoning_content", turn["content"]).count("=") for turn in answers] == [1] * 5


def test_an_answer_that_is_no_text_is_its_whole_json():
    rows = [json.loads(line) for line in (CASES / "chats/object_answers.jsonl").read_bytes().splitlines()]
    assert list(map(json.loads, trained(read_case("object_answers")[0]))) == [row["output"] for row in rows]


def test_each_field_is_used_or_named():
    examples, notes = read_case("other_fields")
    assert [example.messages[0]["content"] for example in examples] == [
        "Which is a fruit?\nA. rock\nB. pear",
        "The mill dates from 1700.\nIs the mill old?",
        "Which is a fruit? (ceval)\nA. rock\nB. pear",
        "Say hi",
    ]
    assert "other_fields.jsonl:4): it has images" in str(notes)
    examples, notes = read_case("firefly")
    assert trained(examples) == ["你好！"]
    assert "fields not used: kind" in str(notes)


def test_the_columns_that_the_message_gives_read_the_file():
    with pytest.raises(UserError, match="--columns prompt=content answer=summary"):
        read_case("adgen")
    assert trained(read_case("adgen", prompt="content", answer="Summary")[0]) == ["宽松的裤子很舒服。"]
    with pytest.raises(UserError, match="Did you mean answer"):
        read_case("adgen", anser="summary")


def test_by_default_a_chat_is_kept_whole_or_left_out():
    sound = read_case("numbers")[0] + read_case("orders")[0]
    in_doubt = [sound[3], sound[4], sound[8]]  # a bare number in the shape of a phone's
    kept = chat_rows.screen(chat_rows.distinct(sound), None, [], Notes())
    assert kept == [example for example in sound if example not in in_doubt]
    personal, notes = read_case("personal")
    with pytest.raises(UserError, match="3 of the 4 rows.*--mask_personal true.*--mask_personal false"):
        chat_rows.screen(personal, None, [], notes)
    assert chat_rows.screen(personal[::2], None, [], notes := Notes()) == personal[2:3]
    assert "personal.jsonl:1): it holds personal data" in str(notes)
    assert chat_rows.screen(personal, False, [], notes) == personal
    assert "13912345678" not in str(chat_rows.screen(personal, True, [], notes))


def test_personal_data_in_a_call_is_found_and_masked():
    call = {"type": "function", "function": {"name": "mail", "arguments": {"to": ["ann@corp.com"]}}}
    example = Example("a:1", [Q, A | {"tool_calls": [call]}])
    assert chat_rows.has_personal_data(example, [])
    (masked,) = chat_rows.screen([example], True, [], Notes())
    assert masked.messages[1]["tool_calls"][0]["function"]["arguments"] == {"to": ["user1@example.com"]}


def test_a_flag_under_a_header_in_words(tmp_path):
    (tmp_path / "a.csv").write_text("Question,Answer,KTO Tag\nQ,good,TRUE\nQ,bad,FALSE\n")
    assert trained(read(tmp_path / "a.csv")) == ["good"]


def test_a_spreadsheet(tmp_path):
    (tmp_path / "a.csv").write_bytes('\ufeffMy chats\r\nQuestion;Answer\r\n"Q\r\nI";A\r\n;\r\n'.encode())
    assert [example.messages for example in read(tmp_path / "a.csv")] == [[Q, A]]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q\nI", "chosen": "A", "rejected": "B"},
        {"prompt": [Q], "chosen": [A], "rejected": [A | {"content": "B"}]},
        {"prompt": "Q\nI", "chosen": [Q, A], "rejected": [Q, A | {"content": "B"}]},
        {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": {"from": "gpt", "value": "B"}},
        {"instruction": "Q", "input": "I", "output": ["A", "middling", "B"], "history": []},
    ],
)
def test_preference_shapes(row, tmp_path):
    (example,) = read(write_jsonl(tmp_path / "a.jsonl", [row]))
    assert (example.messages, example.rejected) == ([Q, A], [Q, A | {"content": "B"}])


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"text": "hello"}, "its fields are text"),
        ({"messages": [Q]}, "no answer"),
        ({"messages": [Q, A | {"tool_calls": [{"name": "f", "arguments": "{x"}]}]}, "must be a JSON object"),
        ({"instruction": "Q", "output": "A", "history": 1}, "history is not a list"),
        ({"messages": [Q, A | {"content": " "}]}, "empty"),
        ({"messages": [Q | {"role": "narrator"}, A]}, "narrator"),
        ({"messages": ["Q", "A"]}, "a turn must be"),
        ({"prompt": "Q", "chosen": "A", "rejected": "A"}, "must differ"),
    ],
)
def test_bad_rows_are_named_with_the_reason(row, reason, tmp_path):
    with pytest.raises(UserError, match=f"a.json.*line 1.*{reason}"):
        (tmp_path / "a.json").write_text(json.dumps([row]))
        read(tmp_path / "a.json")


def test_shared_text_makes_no_duplicates_and_real_ones_are_found():
    rng = random.Random(0)
    system, preamble = ("".join(words("en", 400, rng)) for _ in range(2))

    def example(question, answer):
        return Example(
            "", [SYSTEM | {"content": system}, Q | {"content": preamble + question}, A | {"content": answer}]
        )

    texts = [("".join(words("zh", 12, rng)), "".join(words("en", 60, rng))) for _ in range(300)]
    examples = [example(*pair) for pair in texts] + [example(texts[7][0], texts[7][1] + "indeed")]
    assert finetune.near_copies(examples).tolist() == [*range(300), 7]


@pytest.mark.parametrize("seed", range(5))
def test_validation_shares_no_prompt_with_training(seed):
    rng = random.Random(seed)
    examples = [
        Example(str(n), [Q | {"content": f"q{rng.randrange(80)}" + rng.choice(["", " "])}, A]) for n in range(200)
    ]
    train, val = chat_rows.split(examples, np.arange(200), 0.1)
    assert len(train) + len(val) == 200 and 18 <= len(val) <= 40
    assert not {e.messages[0]["content"].strip() for e in train} & {e.messages[0]["content"].strip() for e in val}


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        ({"messages": [Q, A | {"content": [{"type": "output_text", "text": "A", "annotations": []}]}]}, {}, ["A"]),
        ({"title": "T", "body": "B"}, {"prompt": "title", "answer": "title+body"}, ["T\nB"]),
        ({"question": "Q", "choices": ["x", "y"], "gold": "1"}, {"answer": "gold"}, []),
    ],
)
def test_odd_rows(row, columns, expected, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [row])
    assert trained(conversations.read_examples([str(path)], "utf-8", Notes(), columns)) == expected
