import ast
import random
from collections import Counter

import planted
import pytest
from helpers import CHINESE, ENGLISH

from support import privacy

ID = "11010519491231002X"  # the worked example of GB 11643
RANDOM = "aB3dE5fG7hJ9kL1mN2pQ4rS6tU8vW0xY1zAb"


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        (
            "写信给li.ming@corp.cn或Li.Ming@corp.cn，抄送b@corp.cn。",
            "写信给user1@example.com或user1@example.com，抄送user2@example.com。",
        ),
        ("电话13912345678，即+86 139 1234 5678。", "电话13800000001，即+86 138 0000 0001。"),
        ("座机010-62345678，或（021）62345679", "座机010-65550001，或（021）65550002"),
        ("Call (415) 867-5309 or +44 20 7946 0958.", "Call (202) 555-0101 or +44 20 7555 0002."),
        (f"OPENAI_KEY={RANDOM}\n'token'   => '{RANDOM}'", f"OPENAI_KEY={'X' * 35}1\n'token'   => '{'X' * 35}1'"),
        ("密码：Abc123456789xyz db://admin:S3cr3t99@10.0.0.1", "密码：XXXXXXXXXXXXXX1 db://admin:XXXXXXX2@10.0.0.1"),
        ("\tHer number is 415-867-5309, ID 11010519491231002X", "\tHer number is 202-555-0101, ID 110101190001010022"),
        ("zhang@163.com(工作) vx13812345678 +447911123456", "user1@example.com(工作) vx13800000002 +447915550003"),
        ("电话：62345678，Tel: 020 7946 0958", "电话：65550001，Tel: 020 7555 0002"),
        ("1.13912345678\n2.13712345678", "1.13800000001\n2.13800000002"),
        ("13912345678/13712345678 人事部", "13800000001/13800000002 人事部"),
        ("```yaml\nphone: 13912345678\n```", "```yaml\nphone: 13800000001\n```"),
        (f"/a?secret={RANDOM}&time=16", f"/a?secret={'X' * 35}1&time=16"),
        ("13912345678 13712345678", "13800000001 13800000002"),
        (f"身份证{ID}号", "身份证110101190001010014号"),
        (f"token ghp_{RANDOM} here", f"token ghp_{'X' * 35}1 here"),
        (f'"api_key": "{RANDOM}"', f'"api_key": "{"X" * 35}1"'),
    ],
)
def test_stand_ins_are_well_formed_and_consistent(text, masked):
    assert privacy.mask(text) == masked and not privacy.find(masked)


@pytest.mark.parametrize(
    "text",
    [
        "订单号110105194912310021，圆周率3.13912345678，共213912345678元",
        "On 2024-01-15, ISBN 978-3-16-148410-0, at 192.168.100.1000, in 1914-1918 1939-1945",
        "icon@2x.png, git@github.com, someone@example.org, the sk-learn-compatible-estimator-interface",
        "```\nMOD = 19260817013\n```",
        '营收为15000000000元, GDP was 14500000000, +1 000 000 000, sort_key = "utf8mb4_general_ci"',
        "Call 1-800-444-4444, or 热线：400-820-8820.",
        "ssh -p 22 root@host.corp.com, scp a me@host.corp.com:/tmp, and q@k.transpose() or x@self.net",
        "3.14159265358 is pi.",
        "password = get_password_from_keyring",
    ],
)
def test_lookalikes_stay(text):
    assert privacy.mask(text) == text


def test_code_keeps_its_syntax_and_numbers():
    key = f"-----BEGIN PRIVATE KEY-----\\n{RANDOM}\\n{RANDOM[::-1]}\\n-----END PRIVATE KEY-----"
    code = f'n = 13912345678\ny = x@self.weight\nto = "hi\\nann@corp.com"\nk = "sk-{RANDOM}"\npem = "{key}"\n'
    counts = Counter()
    masked = privacy.mask(code, code=True, counts=counts)
    assert len(ast.parse(masked).body) == 5 and counts == {"email": 1, "key": 3}
    assert masked.startswith('n = 13912345678\ny = x@self.weight\nto = "hi\\nuser1@example.com"')
    assert RANDOM not in masked and masked.count("\\n") == 4


@pytest.mark.parametrize("setting", planted.SETTINGS)
@pytest.mark.parametrize("kind", planted.KINDS)
def test_planted_values_do_not_come_back(kind, setting):
    rng = random.Random(0)
    for _ in range(300):
        value, text, code = planted.planted(rng, kind, setting)
        masked = privacy.mask(text, code)
        assert value not in masked and not privacy.find(masked, code), text
        assert value not in privacy.blot(text)
        before, after = text.split(value)
        assert masked.startswith(before) and masked.endswith(after), text


def test_numbers_that_only_look_like_phones_come_back_unchanged():
    rng = random.Random(0)
    for _ in range(2000):
        text, code = planted.lookalike(rng)
        text = text if code else f"{rng.choice(CHINESE)}\n\n{text}\n\n{ENGLISH}"
        assert privacy.mask(text, code) == text


def test_allow_list():
    assert privacy.mask("a@My.org b@other.org", allowed=["*@my.org"]) == "a@My.org user1@example.com"
