import random
import time

import pytest
from helpers import CHINESE, ENGLISH, sample_documents

import prepare
from config.settings import CorpusConfig
from support import cleaning, paragraphs, privacy
from support.kinds import classify_text, declared

# For each cleaner: text that must stay although it looks like that cleaner's business, and (dirty, clean) pairs.
TRUE = {
    "entities": ["R&D and a&b; &copy=1", "Use &notes; here.", "| a &#124; b |", "`&amp;` stays", "AT&T; P&G;"],
    "invisible": ["A family: 👨\u200d👩\u200d👧", "می\u200cخواهم", "a\tb", "　　段首两个空格。", "x² ½ — ‘q’"],
    "urls": [
        "详见https://example.com/a?b=1，然后继续。",
        "Run git clone https://example.org/a.git and open www.example.com/x.",
        'It must be xmlns="http://www.w3.org/2000/svg" exactly.',
        "Download it from:\nhttps://example.org/a.zip",
        "下载地址：\n\n- https://example.org/a\n- https://example.org/b",
        "curl -O \\\nhttps://example.org/a.zip",
        "The file is at\nhttps://example.org/a\nand nowhere else.",
        "See `the docs <https://example.org>`_.",
        "The sign ![sum](https://example.org/s.png) means a sum.",
    ],
    "punctuation": [
        "a ?? b, and ??? for lost letters",
        "他愣住了。。。。。。",
        "Wait... what?! 5!! is 15.",
        "好！！！",
    ],
    "full_width": ["你好，世界！（括号）：；", "全角的Ａ与半角的A不同。", "`ＡＢ`"],
    "adverts": [
        "点击上方的“运行”按钮。\n警方提醒：不要随意加微信好友或扫码关注我们。",
        "We use cookies to make the crust.",
        "A wrapped sentence that runs on and tells the reader to\nsubscribe to our events in the handler.",
        "- Subscribe to our queue",
    ],
    "blank_lines": ["One.\n\n\nTwo.", "```\nimport os\n\n\n\n\nx = 1\n```"],
}
DIRTY = {
    "entities": [("didn&#39;t", "didn't"), ("a&nbsp;&amp;&#20013;", "a &中"), ("150&deg;C", "150°C")],
    "invisible": [("\x1b[32m红色\x1b[m\u200b文\x00字\ufeff", "红色文字"), ("don\x92t\xa0go", "don’t go")],
    "urls": [
        ("See [the docs](https://example.com/a_(b)).", "See the docs."),
        ("One.\n\n![logo](https://example.com/a.png)\n\nTwo.", "One.\n\nTwo."),
        ("One.\nhttps://example.com/a\n- www.example.com/b\nTwo.", "One.\nTwo."),
    ],
    "punctuation": [("好！！！！！！！！", "好！！！")],
    "full_width": [("ＡＢＣ１２３，好", "ABC123，好")],
    "adverts": [("One.\nClick here to win\nTwo.", "One.\nTwo."), ("完。\n扫码关注我们\n下一篇。", "完。\n下一篇。")],
    "blank_lines": [("One.\n\n\n\n\nTwo.", "One.\n\nTwo.")],
}


def among_paragraphs(rng, *pieces):
    before, after = (rng.sample([*CHINESE, ENGLISH], rng.randint(0, 2)) for _ in range(2))
    return ["\n\n".join([*before, piece, *after]) for piece in pieces]


@pytest.mark.parametrize("cleaner", cleaning.CLEANERS)
def test_true_text_comes_back_unchanged(cleaner):
    rng = random.Random(0)
    for _ in range(100):
        pieces = rng.choices(TRUE[cleaner], k=2) + rng.choices(sum(TRUE.values(), []), k=2)
        fenced = f"```sh\n{rng.choice(DIRTY[cleaner])[0]}\n```".replace("\x1b", "")
        (text,) = among_paragraphs(rng, "\n\n".join(rng.sample([*pieces, fenced], 5)))
        assert cleaning.clean_prose(text, []) == text


@pytest.mark.parametrize("cleaner", cleaning.CLEANERS)
def test_dirt_goes_and_each_edit_is_noted(cleaner):
    rng = random.Random(0)
    for _ in range(30):
        dirty, clean = among_paragraphs(rng, *rng.choice(DIRTY[cleaner]))
        noted = []
        assert cleaning.clean_prose(dirty, [], lambda name, *_, noted=noted: noted.append(name)) == clean
        assert cleaner in noted
        assert cleaning.clean_prose(dirty, list(cleaning.CLEANERS)) == dirty


def test_a_text_about_markup_keeps_its_entities():
    text = "In HTML, write &lt; for the sign, and &amp; for the ampersand."
    assert cleaning.clean_prose(text, []) == text


def test_kinds_are_told_without_a_file_name():
    samples = sample_documents()
    assert {classify_text(text) for text in samples["code"]} == {"code"}
    assert {classify_text(text) for text in [*CHINESE, ENGLISH]} == {"prose"}
    assert classify_text(f"{ENGLISH}\nimport pandas\n{ENGLISH}\n{ENGLISH}") == "prose"
    assert classify_text(samples["code"][0] + '"""\n```\nx\n```\n"""') == "code"
    assert classify_text(f"<div><p>{ENGLISH}</p></div>") == "html"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"path": "docker/Dockerfile.dev"}, ("code", "")),
        ({"file_name": "CMakeLists.txt"}, ("code", "")),
        ({"path": "docs/Makefile.md"}, ("prose", "")),
        ({"ext": "sh"}, ("code", "")),
        ({"language": "C++"}, ("code", "")),
        ({"lang": "Racket", "max_stars_repo_path": "a.rkt"}, ("code", "")),
        ({"language": "HTML", "path": "index.html"}, ("code", "")),
        ({"language": "en", "path": "index.html"}, ("html", "en")),
        ({"language": "cmn_Hani"}, ("", "zh")),
        ({"lang": "German"}, ("", "de")),
        ({"lang": "pl"}, ("", "pl")),
        ({"language": "unknown", "path": "a.txt"}, ("prose", "")),
        ({"language": "en", "file_path": "s3://crawl/1.warc.gz"}, ("", "en")),
    ],
)
def test_a_record_is_believed(record, expected):
    assert declared(record, ENGLISH) == expected


def test_a_script_is_known_by_its_first_line():
    assert declared({"path": "bin/setup"}, "#!/bin/sh\necho hello") == ("code", "")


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
        "http://a\n",
        "![a](http://a) ",
        "13912345678,",
        "'13912345678 /*",
        "a@b.cn ",
    ],
)
def test_no_pattern_takes_quadratic_time(unit):
    """A quadratic pattern takes minutes on this, and a linear one a fraction of a second."""
    text, started = "x ://\n" + unit * (200_000 // len(unit)), time.process_time()
    classify_text(text[6:])
    text = cleaning.clean_prose(text + ".", [])
    (
        prepare.apply_rules(text, False, CorpusConfig()),
        privacy.mask(text),
        privacy.mask(text, True),
        paragraphs.edge_paragraphs(text),
    )
    assert time.process_time() - started < 10
