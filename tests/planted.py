"""Made-up personal data, and numbers that only look like it, in many forms and settings. bench/ uses these too."""

import string

WIDE = str.maketrans("0123456789", "０１２３４５６７８９")
ALPHANUMERIC = string.ascii_letters + string.digits


def draw(rng, alphabet, count):
    return "".join(rng.choices(alphabet, k=count))


def digits(rng, count):
    return draw(rng, string.digits, count)


def mobile(rng):
    return f"1{rng.choice('3456789')}{digits(rng, 8)}{rng.randint(1, 9)}"


def phone(rng):
    number, area, local = mobile(rng), rng.randint(401, 799), rng.randint(200, 999)
    groups = number[:3], number[3:7], number[7:]
    forms = [number, number, number.translate(WIDE), f"+86{number}", f"+86 {number}", f"0086-{number}"]
    forms += [mark.join(groups) for mark in " -–"]
    forms += [f"010-{rng.randint(2, 9)}{number[4:]}", f"(0571) {rng.randint(2, 9)}{number[4:]}"]
    forms += [f"({area}) {local}-{groups[2]}", f"{area}-{local}-{groups[2]}", f"{area}.{local}.{groups[2]}"]
    forms += [f"+1 {area} {local} {groups[2]}", f"+44 20 {groups[1]} {groups[2]}", f"+49{number[1:]}"]
    return rng.choice(forms)


def email(rng):
    word = draw(rng, string.ascii_lowercase, rng.randint(3, 9))
    name = rng.choice([word, f"{word}.{word[::-1]}", f"{word}_{digits(rng, 2)}", f"{word.title()}+x", digits(rng, 9)])
    return f"{name}@{rng.choice('qq.com 163.com gmail.com cs.uni.edu.cn firm.co.uk posteo.de a-b.org lab.ai'.split())}"


def id_number(rng):
    body = f"{rng.randint(110101, 659999)}{rng.randint(1930, 2020)}{rng.randint(1, 12):02}{rng.randint(1, 28):02}"
    body += digits(rng, 3)
    weights = [7, 9, 10, 5, 8, 4, 2, 1, 6, 3, 7, 9, 10, 5, 8, 4, 2]  # as GB 11643 tabulates them
    number = body + "10X98765432"[sum(int(digit) * weight for digit, weight in zip(body, weights, strict=True)) % 11]
    return rng.choice([number, number, number.lower(), number.translate(WIDE)])


def key(rng):
    start, alphabet, length = rng.choice(
        [
            ("sk-", ALPHANUMERIC, 48),
            ("sk-", "0123456789abcdef", 32),
            ("sk-proj-", ALPHANUMERIC + "_-", 64),
            ("ghp_", ALPHANUMERIC, 36),
            ("hf_", string.ascii_letters, 34),
            ("AKIA", string.ascii_uppercase + "234567", 16),
            ("AIza", ALPHANUMERIC + "_-", 35),
            ("LTAI", ALPHANUMERIC, 20),
            ("xoxb-", ALPHANUMERIC, 40),
        ]
    )
    return start + draw(rng, alphabet, length)


KINDS = {"phone": phone, "email": email, "id_number": id_number, "key": key}
SETTINGS = {
    "prose": [
        "张三 {}，换班请提前说。",
        "有事找王老师{}或者到办公室来。",
        "请记下：\n    {}",
        "- 李四（{}）",
        "Ann's is {}. She answers after six.",
        "Reach the night porter at {} if the door is locked.",
        "**Bob**: {}",
        "> Sent by Carol, {}\n> on Tuesday",
        "他留下的是`{}`，没有别的。",
    ],
    "tables": [
        "| 姓名 | 年龄 | 备注 |\n|---|---|---|\n| 张三 | 28 | {} |",
        "id,name,details,joined\n1041,Ann,{},2021",
        "17\t李四\t{}\t北京",
        "姓名    部门    其他\n王五    财务    {}",
    ],
    "code": [
        'users = [("Ann", "{}")]',
        "run(job)  # ask Bob, {}",
        "INSERT INTO people VALUES (7, '{}');",
        "/*\n * Written by Carol\n * {}\n */",
        '{{"name": "张三", "details": "{}"}}',
        "<td>{}</td>",
        "call(x); // {}",
        'def f():\n    """Kept by Dan.\n\n    {}\n    """',
    ],
}


def planted(rng, kind, setting):
    """A value, a text that holds it, and whether that text is code."""
    value = KINDS[kind](rng)
    text = rng.choice(SETTINGS[setting]).format(value)
    if setting == "code" and rng.random() < 0.5:
        return value, f"For example:\n\n```{rng.choice(['', 'python'])}\n{text}\n```", False
    return value, text, setting == "code"


def lookalike(rng):
    """A text with a well-formed phone number that is none, and whether it is code."""
    number, small = mobile(rng), sorted(rng.sample(range(200, 999), 5))
    series = ", ".join(map(str, sorted([int(number), rng.randrange(10**9, 10**10), rng.randrange(2 * 10**10, 10**11)])))
    prose = [
        f"The dump takes {number} {rng.choice(['bytes', 'KiB', 'rows', 'tokens'])} on disk.",
        f"全年卖出{number}{rng.choice(['元', '股', '件', ' 美元', '吨'])}，比去年多。",
        f"{rng.choice(['订单号：', '订单', '快递单号 ', '编号是', 'Order #', 'invoice no. ', 'serial: '])}{number}",
        f"So {small[0]} {rng.choice('×*+/')} {number} is too large, and x = {number} will not do.",
        f"{number} {rng.choice('×*+-/÷=')} {small[1]} 是多少？",
        f"Divide {number} by seven, and keep the remainder.",
        f"The counts were {' '.join(map(str, small))} {rng.randint(1000, 9999)} in turn.",
        f"The terms go {series} and so on.",
        f"It cost ${number}, or {number}.{small[2]} at today's rate, and pi is near 3.{number} too.",
        f"| 订单号 | 状态 |\n|---|---|\n| {number} | 已发货 |",
        f"See https://example.org/status/{number} for the thread.",
        f"```\n>>> f()\n{number}\n```",
        f"```c\nlong table[] = {{\n  {number},\n}};\n```",
    ]
    code = [f"LIMIT = {number}", f"return hash({number}, x)", f"y = q@k.transpose(1, 2) // {number}"]
    text = rng.choice(prose + code)
    return text, text in code
