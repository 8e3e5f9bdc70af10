"""An HTML page's main text, with its mathematics, code and list numbers still true."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

Node = Any  # resiliparse's, which is imported where it is used

MOST_OPEN_TAGS = 1000  # the parser's time grows with the square of the depth; browsers stop nesting at 512
MOST_CHARS = 20_000_000
TAG = re.compile(r"<(/?)([a-zA-Z][a-zA-Z0-9]*)")
# Tags that have no end, or that HTML lets the next one end.
SELF_CLOSING = set(
    "a area base body br col dd dt embed head hr html img input li link meta option p param path rp rt source "
    "tbody td th thead tr track use wbr circle rect line polygon stop".split()
)
LONE_CHARACTER = re.compile(r">(\s*+[\u3001-\u9fff\uff01-\uff5e\u2013-\u2026]\s*+)<")
KEEP = "\u2063"  # an invisible separator, which makes the extractor see a word
CLAUSE_END = re.compile(r"[，。！？；]|[,.!?;](?=\s|$)")
BLOCKS = "div, article, section, main, table, tbody, tr, td, ul, li, form, center"
MATHML = {
    "mfrac": r"\frac{{{0}}}{{{1}}}",
    "mroot": r"\sqrt[{1}]{{{0}}}",
    "msup": "{{{0}}}^{{{1}}}",
    "msub": "{{{0}}}_{{{1}}}",
    "msubsup": "{{{0}}}_{{{1}}}^{{{2}}}",
    "mover": r"\overset{{{1}}}{{{0}}}",
    "munder": r"\underset{{{1}}}{{{0}}}",
    "munderover": "{{{0}}}_{{{1}}}^{{{2}}}",
}


def is_too_complex(page: str) -> bool:
    if len(page) > MOST_CHARS:
        return True
    if page.count("<") <= MOST_OPEN_TAGS:
        return False
    depths, deepest = Counter[str](), 0
    for closing, name in TAG.findall(page):
        if (name := name.lower()) not in SELF_CLOSING:
            depths[name] += -1 if closing else 1
            deepest = max(deepest, depths[name])
    return deepest > MOST_OPEN_TAGS


def to_tex(node: Node, depth: int = 0) -> str:
    """Presentation MathML as TeX."""
    tag = node.tag.lower()
    if not node.child_element_count or depth > 50:
        text = node.text.strip().replace("\u2061", " ").replace("\u2062", " ")  # invisible application and product
        return re.sub(r"[{}%#&]", r"\\\g<0>", text) if tag != "msqrt" else rf"\sqrt{{{text}}}"
    parts = [to_tex(child, depth + 1) for child in node.children.values()]
    if tag == "mfrac" and re.fullmatch(r"0+(\.0*)?\D*", node.getattr("linethickness") or "1"):
        return "{" + r" \atop ".join(parts) + "}"  # a binomial, and no fraction
    if tag in MATHML:
        return re.sub(r"^\{(\w)\}", r"\1", MATHML[tag].format(*parts, "", ""))
    if tag == "mtable":
        return r"\begin{matrix}" + r" \\ ".join(parts) + r"\end{matrix}"
    if tag == "mfenced":
        return node.getattr("open", "(") + ", ".join(parts) + node.getattr("close", ")")
    if tag == "semantics":
        return parts[0]
    joined = (" & " if tag == "mtr" else " ").join(filter(None, parts))
    return rf"\sqrt{{{joined}}}" if tag == "msqrt" else joined


def select(root: Node, selector: str) -> list[Node]:
    return root.query_selector_all(selector).values()


def formulas(body: Node) -> Iterator[tuple[Node, str]]:
    """Each element that shows a formula, with the formula's TeX."""
    for math in select(body, "math"):
        source = math.query_selector('annotation[encoding*="tex" i]')
        tex = source.text if source else math.getattr("alttext") or to_tex(math)
        yield math.closest(".katex, .mwe-math-element, mjx-container, .MathJax") or math, tex
    for script in select(body, 'script[type^="math/tex"]'):
        yield script, script.text
    for image in select(body, "img.latex[alt], img.tex[alt], img.math[alt], img[eeimg][alt]"):
        yield image, image.getattr("alt")


def script_text(script: Node) -> str:
    """A superscript or subscript in TeX's marks, or 10 to the 6th would read 106."""
    text, following = script.text.strip(), script.next_sibling
    if not any(map(str.isalnum, text)) and text not in ("+", "-", "−") or text[0] in "[（［" and len(text) < 6:
        return text  # a trade mark, or a note's number
    if script.tag == "sup" and text in ("st", "nd", "rd", "th"):
        return text
    if script.query_selector("a") or script.parent.tag == "a":
        return f"[{text.strip('[]')}]"
    runs_on = following is not None and re.match(r"[0-9A-Za-z]|\.\d", following.text or "")
    mark = "^" if script.tag == "sup" else "_"
    return mark + (text if len(text) == 1 and not runs_on else f"{{{text}}}")


def number_items(tree: Any, ordered: Node) -> None:
    """Later text may refer to an item by its number or letter."""
    items = [child for child in ordered.children.values() if child.tag == "li"]
    step, start = (-1, len(items)) if ordered.hasattr("reversed") else (1, 1)
    given = ordered.getattr("start") or ""
    number, kind = int(given) if re.fullmatch(r"\d{1,9}", given) else start, ordered.getattr("type")
    for item in items:
        if re.fullmatch(r"\d{1,9}", item.getattr("value") or ""):
            number = int(item.getattr("value"))
        label = chr(ord(kind) + number - 1) if kind in ("a", "A") and 0 < number <= 26 else number
        first = item
        while first.first_element_child and not (first.first_child.tag == "#text" and first.first_child.text.strip()):
            first = first.first_element_child  # inside the item's first paragraph, and not on a line before it
        if first.text.strip():
            first.prepend(tree.create_text_node(f"{label}. "))
        number += step


def spell_out(tree: Any) -> None:
    """Writes into the text what only the markup says."""
    body = tree.body

    def replace(node: Node, text: str) -> None:
        if node.parent is not None:
            node.parent.replace_child(tree.create_text_node(text), node)

    for shown, tex in list(formulas(body)):
        replace(shown, f"${' '.join(tex.strip('$ ').split())}$")
    for script in reversed(select(body, "sup, sub")):  # the inner first
        replace(script, script_text(script) if script.text.strip() else "")
    for struck in select(body, "del, s, strike"):
        if struck.text.strip() and not struck.child_element_count:
            struck.text = f"~~{struck.text.strip()}~~"
    for line_break in select(body, "pre br"):
        replace(line_break, "\n")
    for block in select(body, "pre:not(pre pre)"):  # fenced, so that later stages leave it alone
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("```+", block.text))])
        block.text = "\n".join([fence, block.text.strip("\n"), fence])
    for ordered in select(body, "ol:not(pre ol)"):
        number_items(tree, ordered)


def link_share(node: Node) -> float:
    linked = sum(len("".join(link.text.split())) for link in select(node, "a"))
    return linked / max(1, len("".join(node.text.split())))


def rescue_text(tree: Any) -> None:
    """The extractor drops some things by their tag or class alone, even when they hold the article."""
    for box in select(tree.body, ".sidebar"):  # in a manual this is body text; on a site, links
        if link_share(box) < 0.2:
            box.setattr("class", "")
    for layout in reversed(select(tree.body, "ul:has(> li > div p)")):  # columns laid out as a list
        box = tree.create_element("div")
        for item in layout.children.values():
            column = tree.create_element("div")
            column.setattr("class", item.getattr("class") or "")
            column.append(*item.child_nodes.values())
            box.append(column)
        layout.parent.replace_child(box, layout)


def clauses(text: str) -> list[str]:
    """The last characters before each comma or stop: enough to know a clause again, however it is wrapped."""
    return ["".join(clause[-24:].split())[-5:] for clause in CLAUSE_END.split(text)[:-1]]


def find_article(body: Node, text: str) -> Node:
    """The innermost block that holds nearly all the sentences of `text`, with no more of the article beside it."""
    wanted, block = set(clauses(text)), body

    def prose(node: Node) -> int:
        return len(wanted.intersection(clauses(node.text)))

    while children := block.children.values():
        counts = list(map(prose, children))
        place = counts.index(max(counts))
        best = children[place]
        if counts[place] < 0.7 * len(wanted) or not best.matches(BLOCKS):
            break
        for other, child in enumerate(children):
            alike = child.tag == "p" or (child.tag, child.getattr("class")) == (best.tag, best.getattr("class"))
            introduces = other < place and len(child.text.strip().encode()) > 100 and link_share(child) < 0.2
            if other != place and counts[other] and (alike or introduces):
                return block
        block = best
    return block


def heading_before(body: Node, article: Node) -> str:
    """The article's title, if it stands outside the article's block: the heading that the page's own title repeats."""
    title = "".join((body.owner_document.query_selector("title") or body).text[:1000].split())
    for heading in select(body, "h1, h2, h3"):
        if article.contains(heading):
            break
        text = " ".join(heading.text.split())
        if len(text.encode()) >= 15 and "".join(text.split()) in title:
            return text
    return ""


def main_text(page: str) -> str:
    from resiliparse.extract.html2text import extract_plain_text
    from resiliparse.parse.html import HTMLTree

    def extract() -> str:
        text = extract_plain_text(tree, main_content=True, alt_texts=False, list_bullets=False, comments=False)
        return text.replace(KEEP, "")

    # The extractor takes a lone character between tags for an icon, and in Chinese it is a word.
    tree: Any = HTMLTree.parse(LONE_CHARACTER.sub(rf">\1{KEEP}<", page))
    if tree.body is None:
        return ""
    spell_out(tree)
    for unseen in select(tree.body, "script, style, noscript, template"):
        unseen.remove()
    rescue_text(tree)
    text = extract()
    # The extractor knows boilerplate by English class names. What it leaves is mostly outside the article's block.
    article = find_article(tree.body, text)
    if article == tree.body:
        return text
    heading, node = heading_before(tree.body, article), article
    while node != tree.body:
        node.parent.replace_children(node)
        node = node.parent
    narrowed = extract()
    if len(narrowed) < 0.2 * len(text):
        return text
    return narrowed if heading in narrowed[:500] else f"{heading}\n\n{narrowed}"
