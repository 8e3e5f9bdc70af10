import json
import random

import numpy as np
import pytest
from helpers import words, write_jsonl

import conversations
from conversations import Example
from errors import UserError

SYSTEM, Q, A = (
    {"role": role, "content": text} for role, text in (("system", "S"), ("user", "Q\nI"), ("assistant", "A"))
)
SHAREGPT = [{"from": "human", "value": "Q\nI"}, {"from": "gpt", "value": "A"}]


def read(path):
    return conversations.read_examples([str(path)], "utf-8", [])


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
        (
            {
                "conversations": [
                    SHAREGPT[0],
                    {"from": "function_call", "value": "{}"},
                    {"from": "observation", "value": "1"},
                    A,
                ],
                "tools": "[f]",
            },
            [
                SYSTEM | {"content": "<tools>\n[f]\n</tools>"},
                Q,
                A | {"content": "<tool_call>\n{}\n</tool_call>"},
                {"role": "tool", "content": "1"},
                A,
            ],
        ),
    ],
)
def test_shapes(row, expected, tmp_path):
    assert read(write_jsonl(tmp_path / "a.jsonl", [row]))[0].messages == expected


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
        ({"text": "hello"}, "none of messages"),
        ({"messages": [Q]}, "no answer"),
        ({"instruction": "Q", "output": ["Paris", "Rome"]}, "a list stands"),
        ({"instruction": "Q", "output": "A", "history": 1}, "history is not a list"),
        ({"messages": [Q, A | {"content": " "}]}, "empty"),
        ({"messages": [Q | {"role": "narrator"}, A]}, "narrator"),
        ({"messages": [Q | {"content": [{"type": "image"}]}, A]}, "image"),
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
    assert conversations.near_copies(examples).tolist() == [*range(300), 7]


@pytest.mark.parametrize("seed", range(5))
def test_validation_shares_no_prompt_with_training(seed):
    rng = random.Random(seed)
    examples = [
        Example(str(n), [Q | {"content": f"q{rng.randrange(80)}" + rng.choice(["", " "])}, A]) for n in range(200)
    ]
    train, val = conversations.split(examples, np.arange(200), 0.1)
    assert len(train) + len(val) == 200 and 18 <= len(val) <= 40
    assert not {e.messages[0]["content"].strip() for e in train} & {e.messages[0]["content"].strip() for e in val}
