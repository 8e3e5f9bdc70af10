"""Finds phone numbers and Chinese ID numbers. A well-formed one counts, unless its context says otherwise."""

import re
from collections.abc import Callable, Iterator

# Full-width digits and typographic dashes, each to one plain character, so that positions stay.
PLAIN = str.maketrans("０１２３４５６７８９Ｘｘ＋（）－‐‑‒–—−\u3000\xa0．", "0123456789Xx+()-------  .")
# One cheap scan finds every long number; the exact shapes are tried on those alone.
LONG_NUMBER = re.compile(r"[0-9０-９][0-9０-９ ().（）－‐-—−\u3000\xa0-]{6}[0-9０-９ ().（）－‐-—−\u3000\xa0XxＸｘ-]*")
SHAPES = re.compile(
    r"(?:(?<![0-9A-Za-z])|(?<=[vwVW][xX])|(?<=[tT][eE][lL])|(?<=\\[nt]))(?:"
    r"(?P<id_number>[1-8]\d{5} ?(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01]) ?\d{3}[\dXx])"
    r"|(?P<mobile>(?:(?:\+|00)?86[ -]?)?1[3-9]\d(?:[ -]?\d{4}[ -]?|\.\d{4}\.)\d{4})"
    r"|(?P<landline>(?:0(?:10|2\d|[3-9]\d\d)[ -]?|\(0\d{2,3}\) ?)[2-9]\d{2,3}[ -]?\d{4})"
    r"|(?P<american>(?:\+?1[ .-])?(?:\([2-9]\d\d\) ?[2-9]\d\d[ .-]|[2-9]\d\d(?P<mark>[ .-])[2-9]\d\d(?P=mark))\d{4})"
    r"|(?P<international>\+[1-9]\d{0,2}(?:[ -](?:\(?\d\)?[ -]?){7,11}|\d{8,10})\d)"
    r")(?![0-9A-Za-z]|\.[0-9]|-[0-9]{5}(?![0-9]{6}))",
    re.A,
)
# After `Tel:`, any seven to eleven digits that are no date.
LOCAL_NUMBER = re.compile(r"(?!(?:19|20)\d\d-\d\d-)\d(?:\)?[ -]?\d){6,10}(?![0-9A-Za-z]|[.-][0-9])", re.A)
TOLL_FREE = re.compile(r"(?:\+?1\D+)?\(?(?:400|8(?:00|33|44|55|66|77|88))\D*\d{3}\D*\d{4}")  # nobody's own
LABELS = (
    r"[电電][话話]|手[机機]|座[机機]|[传傳]真|[热熱][线線]|[联聯][系繫络絡]|致[电電]|[拨撥]打|微信"
    r"|(?<![a-z])(?:(?:tele|cell)?phone|tel|mobile|cell|fax|whatsapp|call(?:ed|ing)?|dial|contact|vx|wx)(?![a-z])"
)
LABEL = re.compile(LABELS, re.I)
# Right before the number, as in `Tel. no.: `, `手机号码是` or `"phone_number": `.
OWN_LABEL = re.compile(
    rf"(?:{LABELS})(?:[ _.]?(?:number|no|num|方式|[号號][码碼]?))?[\s\"'*.]*(?:is|[是为為])?[\s\"'*:：=]*\Z", re.I
)
OTHER_NAMES = (
    r"[订訂][单單]|[单單编編]号|編號|序列号|流水号|批号|[条代]码|快递|时间戳|数|值|金额|大小|长度|结果|余额|总额|收入|资产|人口"
    r"|(?<![a-z])(?:order|invoice|serial|tracking|isbn|issn|doi|sku|timestamp|id|size|length|count|total(?:s|ling|ed)?"
    r"|amount|value|result|seed|offset|hash|population|revenue)"
)
AMOUNTS = (
    r"[约約共达達]|超过|[增减][加长少]了?|[$¥￥€£]"
    r"|(?<![a-z])(?:about|approximately|exactly|(?:more|less|fewer) than|(?:changed|rose|fell|grew|[di][en]creased) by)"
)
OTHER_NAME = re.compile(
    rf"(?:{OTHER_NAMES})(?:[ _.]?(?:number|no|id|#|号码?|编号))?"
    r"[\s\"'*.]*(?:is|was|of|[是为為])?[\s\"'*:：#]*\Z",
    re.I,
)
AMOUNT = re.compile(rf"(?:{AMOUNTS})[为有到]? ?\Z", re.I)
UNIT = re.compile(
    r"[元万亿股人次个年米吨克秒条字件张位倍](?!先生|女士|老师|经理)|\s?(?:[美欧日港]元|字节|公[里斤顷]|千[米克瓦]|[毫微纳]秒|平方|立方|[%％‰°])"
    r"|\s[元万亿股人次个年米吨克秒条字件张位倍](?![\u4e00-\u9fff])"
    r"|\s(?:(?:kilo|mega|giga|milli|micro|nano)?(?:bytes?|bits|grams|met(?:er|re)s|seconds|watts)|[kmgt]i?b|kg|km|ms|ns|hz"
    r"|dollars|usd|euros|yuan|rmb|pounds|shares|tons|tonnes|miles|years|people|units|times|tokens|rows|items|steps)\b",
    re.I,
)
OPERATOR_BEFORE = re.compile(
    r"(?:[×÷^≈=]|[\d)\]] ?[*/%<>+] ?|[\w)\]] (?:[-+*/%<>]|//|\*\*|<<|>>)|\b[a-z_]\w*[(\[]) ?\Z", re.A
)
OPERATOR_AFTER = re.compile(r" ?(?:[×÷^≈=]|[*+] ?[\d(]|[-/%<>] \d)")
ARITHMETIC = re.compile(
    r"乘[以积]|除以|相[乘加除减]|等于|之[和差积]|[质素]数|阶乘|次方|的平方"
    r"|\b(?:multipl[yi]|divid|divisi|equals|factorial|prime number"
    r"|is (?:a |not )?prime|modul[ou]|fibonacci|squared|perfect square|(?:product|sum|square|power|root) of)",
    re.I,
)
IN_ADDRESS = re.compile(r"(?:://|www\.)[!-~]*[/=_-]\Z")
SENTENCE_END = re.compile(r"[。！？\n]|[.!?] ")
NEIGHBOURS_BEFORE = re.compile(r"(?<![\w.])(?:\d+(?:[,，、] ?| +)){1,2}\Z")
NEIGHBOURS_AFTER = re.compile(r"(?:(?:[,，、] ?| +)\d+\b){1,2}")
SEPARATORS = "|\t,"


def id_check_digit(digits: str) -> str:
    """ISO 7064 MOD 11-2, as in GB 11643."""
    return "10X98765432"[sum(int(digit) * 2 ** (17 - i) for i, digit in enumerate(digits[:17])) % 11]


def is_phone(text: str) -> bool:
    return bool(SHAPES.match(text))


def column_name(text: str, start: int) -> str:
    """The first cell of the number's column, if it stands in a table."""
    line_start = text.rfind("\n", max(0, start - 500), start) + 1
    left = text[line_start:start] if start - line_start < 500 else ""
    if not (separator := next((mark for mark in SEPARATORS if mark in left), "")):
        return ""
    top = text.rfind("\n\n", max(0, start - 20_000), start) + 1
    lines = text[top : min(line_start, top + 1000)].split("\n")
    cells = next((line for line in lines if separator in line), "").split(separator)
    return cells[left.count(separator)].strip() if len(cells) > left.count(separator) else ""


def is_in_series(value: str, before: str, after: str) -> bool:
    """Whether the neighbours make it part of a list of plain numbers."""
    if value.startswith(("+", "(")):
        return False
    earlier, later = NEIGHBOURS_BEFORE.search(before), NEIGHBOURS_AFTER.match(after)
    if " " in value:  # three numbers of a longer run, unless what it runs into is the next phone number
        if later and later[0][0] == " " and not is_phone(after.lstrip()):
            return True
        return bool(earlier and earlier[0][-2].isdigit() and not is_phone(before[-len(value) - 1 :]))
    series = re.findall(r"\d+", f"{earlier[0] if earlier else ''} {value} {later[0] if later else ''}")
    others = [number for number in series if len(number) >= 9 and not is_phone(number)]
    numbers = list(map(int, series))
    return value.isdigit() and len(others) >= 2 and numbers in (sorted(numbers), sorted(numbers, reverse=True))


def is_joined(before: str, after: str) -> bool:
    """Whether digits and a dot or dash before it make it the end of another number."""
    if not (joined := re.search(r"(\d+)([.-])\Z", before)):
        return False
    marks_item = len(joined[1]) <= 2 and before[: joined.start()][-1:] in ("", "\n", " ")
    neighbours = rf"(?:^|\s)(?:{int(joined[1]) - 1}|{int(joined[1]) + 1})\.\s?(?:\D|1[3-9]\d{{9}}\b)"
    in_list = LABEL.search(before) or re.search(neighbours, f"{before[: joined.start()]}\n{after}")
    return not (marks_item and in_list) and not is_phone(joined[1])


def is_something_else(value: str, before: str, after: str, column: str) -> bool:
    """By a unit, an operator, a list of numbers, or a word that says what it is."""
    digits = value.replace(" ", "").lstrip("+")
    if UNIT.match(after) or digits.endswith("00000") or is_in_series(value, before, after):
        return True
    if OTHER_NAME.search(before[-40:]) or AMOUNT.search(before[-24:]) or OTHER_NAME.search(column):
        return not LABEL.search(column)
    if not digits.isdigit() or " " in value:  # nobody calculates with dashes or brackets inside a number
        return False
    beside_phone = is_phone(after.lstrip(" /+-")) or is_phone(before.rstrip(" /+-")[-11:])
    if (OPERATOR_BEFORE.search(before[-24:]) or OPERATOR_AFTER.match(after)) and not beside_phone:
        return True
    sentence = SENTENCE_END.split(before)[-1] + value + SENTENCE_END.split(after)[0]
    if any((int(digits) + step).bit_count() == 1 for step in (0, 1)) or IN_ADDRESS.search(before):
        return True
    return bool(ARITHMETIC.search(sentence)) and not LABEL.search(sentence)


def numbers(text: str, in_program: Callable[[int], bool]) -> Iterator[tuple[int, int, str]]:
    """The start, end and kind of each."""
    for run in LONG_NUMBER.finditer(text):
        offset = max(0, run.start() - 100)
        window = text[offset : run.end() + 100]
        window = window if window.isascii() else window.translate(PLAIN)
        for match in SHAPES.finditer(window, max(0, run.start() - offset - 2), run.end() - offset + 2):
            value, kind, start = match[0], str(match.lastgroup), offset + match.start()
            before, after = window[max(0, match.start() - 100) : match.start()], window[match.end() :][:100]
            own_label = OWN_LABEL.search(before[-32:])
            if kind == "id_number":  # with a valid date and check digit, it is no accident
                wanted = value[-1].upper() == id_check_digit(value.replace(" ", "")) and not is_joined(before, after)
            elif is_joined(before, after) or TOLL_FREE.fullmatch(value):
                wanted = False
            elif own_label:
                wanted = True
            elif in_program(start) and before.rpartition("\n")[2].isascii():  # Chinese there is no part of a program
                wanted = bool(LABEL.search(column_name(text, start)))
            else:
                wanted = not is_something_else(value, before, after, column_name(text, start))
            if wanted:
                yield start, offset + match.end(), kind
        local = LOCAL_NUMBER.match(window, run.start() - offset)
        if local and len(set(local[0])) > 2 and not TOLL_FREE.fullmatch(local[0]):
            label = OWN_LABEL.search(window[: local.start()].rstrip("(")[-32:])
            if label and label[0].rstrip(" \"'*").endswith((":", "：")):
                yield run.start(), offset + local.end(), "phone"
