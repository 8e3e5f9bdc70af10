import random
import time

import pytest
from helpers import CASES, CHINESE, ENGLISH

from support.pages import is_too_complex, main_text

LINKS = "".join(f'<a href="/{n}">Related story {n}</a> ' for n in range(9))


def test_body_text_single_characters_and_code_stay():
    text = main_text(
        f"<html><body><nav>{LINKS}</nav><script>track()</script><p>{ENGLISH}</p>"
        "<p>请比较<code>cron</code>和<code>at</code>的区别</p><pre>if x:<br>    y = a &lt; b</pre>"
        f'<div class="sidebar"><p>{CHINESE[0]}</p></div><div class="sidebar">{LINKS}</div></body></html>'
    )
    for part in (ENGLISH, "cron和at", "```\nif x:\n    y = a < b\n```", CHINESE[0][:30]):
        assert part in text
    assert "Related" not in text and "track" not in text


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("10<sup>6</sup> cells", "10^6 cells"),
        ("2<sup>n+1</sup>, 10<sup>0.5</sup>, 10<sup>-3</sup>", "2^{n+1}, 10^{0.5}, 10^{-3}"),
        ("x<sup>2</sup>y and log<sub>2</sub>8", "x^{2}y and log_{2}8"),
        ("2<sup>2<sup>n</sup></sup> and e<sup>(a)</sup>", "2^{2^n} and e^{(a)}"),
        ('the 2<sup>nd</sup> of 100<sup><a href="#n">1</a></sup>', "the 2nd of 100[1]"),
        ("<math><mfrac><mn>1</mn><mn>2</mn></mfrac></math>", r"$\frac{1}{2}$"),
        ("<math><msqrt><mi>x</mi><mo>+</mo><mn>1</mn></msqrt></math>", r"$\sqrt{x + 1}$"),
        ('<math><mfrac linethickness="0"><mi>n</mi><mi>k</mi></mfrac></math>', r"${n \atop k}$"),
        (r'<script type="math/tex; mode=display">\pi r^2</script>', r"$\pi r^2$"),
        (
            '<span class="katex"><math><semantics><mi>a</mi><annotation encoding="application/x-tex">a_1</annotation>'
            '</semantics></math><span aria-hidden="true">a1</span></span>',
            "$a_1$",
        ),
        ("now <del>20</del> 15", "now ~~20~~ 15"),
    ],
)
def test_mathematics_stays_true(markup, expected):
    assert main_text(f"<html><body><p>{ENGLISH} So {markup} it is.</p>") == f"{ENGLISH} So {expected} it is."


def test_numbered_lists_keep_their_numbers():
    lists = '<ol start="4"><li>Boil it.</li><li><p>Stir it.</p></li></ol><ol type="a"><li>Pour it.</li></ol>'
    lines = map(str.strip, main_text(f"<html><body><p>{ENGLISH}</p>{lists}").split("\n"))
    assert list(filter(None, lines))[1:] == ["4. Boil it.", "5. Stir it.", "a. Pour it."]


def test_the_faulty_pages():
    first, second, listed = (
        main_text((CASES / f"{n}.html").read_text("utf-8")) for n in ("math", "math_2", "li_layout")
    )
    for part in ("$E = m c^{2}$", "2^{n+1}", "101_2 is", r"$\pi r^2$", "2. Add the tea."):
        assert part in first
    assert "H_{2}O" in second and "10^{0.5}" in second
    assert listed.startswith("县里修好了新水渠\n\n昨天上午") and listed.endswith("冬天也没有停过工。")


@pytest.mark.parametrize("seed", range(20))
def test_the_whole_article_stays_in_any_layout_and_the_surroundings_go(seed):
    rng = random.Random(seed)
    paragraphs = [" ".join(text.split()) for text in rng.sample([*CHINESE, ENGLISH], rng.randint(2, 6))]
    wrappers = ['<div class="c{}">{}</div>', '<table id="t{}"><tr><td>{}</td></tr></table>']
    wrappers.append('<ul><li class="l{}"><div>{}</div></li></ul>')
    page = "".join(f"<p>{text}</p>" for text in paragraphs[1:])
    page = f'<div class="lead">{paragraphs[0]}</div><div class="rest">{page}</div>'
    for depth in range(rng.randint(1, 4)):
        page = rng.choice(wrappers).format(depth, page)
    title = "<h1>河边的新水渠通水了</h1>"
    text = main_text(
        f"<title>河边的新水渠通水了_某网</title><body><div>{title}字号 大 中 小</div>"
        f"<div id=a>{page}</div><div id=b>转给朋友 回到上面</div>"
    )
    assert " ".join(text.split()) == " ".join(["河边的新水渠通水了", *paragraphs])


@pytest.mark.parametrize(
    "unit", ["<sup>2</sup>x ", "<pre>a</pre>", "<div>a, b. ", "<sup>a", "<pre>a", "<ol><li>a</li></ol>"]
)
def test_no_page_takes_quadratic_time(unit):
    """That would be minutes."""
    page, started = "<html><body>" + unit * 20_000, time.process_time()
    assert is_too_complex(page) == ("</" not in unit)
    assert is_too_complex(page) or main_text(page)
    assert time.process_time() - started < 10
