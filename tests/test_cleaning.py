import random
import time

import pytest
from helpers import CHINESE, ENGLISH, sample_documents

import cleaning
import dedup
import filters
import privacy
from config.settings import Corpus


@pytest.mark.parametrize(
    ("dirty", "clean"),
    [
        ("详见https://example.com/a?b=1，然后继续。", "详见，然后继续。"),
        ("See [the docs](https://example.com/a_(b)) or www.example.com/x.", "See the docs or ."),
        ("![logo](https://example.com/a.png)Title", "Title"),
        ("\x1b[32m红色\x1b[m\u200b文\x00字\ufeff", "红色文字"),
        ("见https://example.com/x,2020年营收", "见,2020年营收"),
        ("a&nbsp;&amp;&#20013; R&D &copy=1", "a &中 R&D &copy=1"),
        ("ＡＢＣ１２３，好！！！！", "ABC123，好！"),
        ("One.\nClick here to win\nTwo.\n\n\n\n扫码关注我们\nThree.", "One.\nTwo.\n\nThree."),
    ],
)
def test_prose_is_repaired(dirty, clean):
    assert cleaning.clean_prose(dirty, []) == clean


@pytest.mark.parametrize(
    "text",
    [
        "Use vector<int> and x², 好吗？……",
        "点击上方的“运行”按钮。\n警方提醒：不要随意加微信好友或扫码关注。",
        "```\nimport os\n\n\nx = 1\n```",
        "A family: 👨\u200d👩\u200d👧",
        "Run:\n\n```sh\ncurl https://example.com/?a=1&amp;b  # why???\n```\n\nor `GET https://example.com`.",
        "Example:\n\n    url = 'https://example.com'\n\n  - nested\n    - list",
        "A wrapped sentence that runs on and tells the reader to\nclick here to see what the program does next.",
    ],
)
def test_structure_and_code_in_prose_are_left_alone(text):
    assert cleaning.clean_prose(text, []) == text


def test_kinds_are_told_without_a_file_name():
    samples = sample_documents()
    assert {cleaning.kind_of(text, "") for text in samples["code"]} == {"code"}
    assert {cleaning.kind_of(text, "") for text in [*CHINESE, ENGLISH]} == {"prose"}
    assert cleaning.kind_of(f"{ENGLISH}\nimport pandas\n{ENGLISH}\n{ENGLISH}", "") == "prose"
    assert cleaning.kind_of(samples["code"][0] + '"""\n```\nx\n```\n"""', "") == "code"
    assert cleaning.kind_of(f"<div><p>{ENGLISH}</p></div>", "") == "html"


def test_html_keeps_body_text_single_characters_and_code():
    links = "".join(f'<a href="/{n}">Related story {n}</a> ' for n in range(9))
    page = (
        f"<html><body><nav>{links}</nav><script>track()</script><p>{ENGLISH}</p>"
        "<p>请比较<code>cron</code>和<code>at</code>的区别</p><pre>if x:<br>    y = a &lt; b</pre>"
        "<p>It has 10<sup>6</sup> cells.</p>"
        f'<div class="sidebar"><p>{CHINESE[0]}</p></div><div class="sidebar">{links}</div></body></html>'
    )
    text = cleaning.clean_prose(cleaning.html_to_text(page), [])
    assert all(
        part in text for part in (ENGLISH, "cron和at", "10^6", "```\nif x:\n    y = a < b\n```", CHINESE[0][:30])
    )
    assert "Related" not in text and "track" not in text


@pytest.mark.parametrize("seed", range(10))
def test_splitting_loses_nothing(seed):
    rng = random.Random(seed)
    text = "".join(rng.choices(["word ", "字" * 40, "。", "\n", "\n\n", "x" * 700], [50, 9, 3, 2, 1, 0.2], k=2000))
    parts = list(cleaning.split_long(text, 1000))
    assert max(map(len, parts)) <= 1000 and "".join("".join(parts).split()) == "".join(text.split())


@pytest.mark.parametrize(
    "unit",
    [
        "a",
        " ",
        "\n",
        "[",
        "[a](http://",
        "`",
        "```\n",
        "1 ",
        "1",
        "a@",
        "a.",
        "<",
        "<!--",
        "> ",
        "key=",
        "if x ",
        "sk-",
        "eyJ",
        "(",
        "www.",
    ],
)
def test_no_pattern_takes_quadratic_time(unit):
    """A quadratic pattern takes minutes on this, and a linear one a fraction of a second."""
    text, started = "x ://\n" + unit * (200_000 // len(unit)), time.process_time()
    cleaning.kind_of(text[6:], "")
    text = cleaning.clean_prose(text + ".", [])
    filters.judge(text, False, Corpus()), privacy.mask(text), dedup.paragraphs(text)
    assert time.process_time() - started < 10
