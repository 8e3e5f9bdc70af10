"""Files that a release once got wrong, through prepare.py. tests/cases is model-written, its personal data made up."""

import gzip
import re

import pytest
from helpers import CASES, CHINESE, ENGLISH, read_jsonl, refused, run, write_jsonl


@pytest.fixture
def prepared(data, tmp_path):
    """The kept rows and the report. Inputs are named from tests/cases."""

    def prepare(*names, flags=()):
        out, inputs = tmp_path / "out", [CASES / name for name in names]
        run("prepare", "--tokenizer", data, "--data", out, "--val_share", 0, "--overwrite", "--input", *inputs, *flags)
        rows = [row for path in sorted(out.glob("clean/*")) for row in read_jsonl(path)]
        return rows, (out / "report.md").read_text("utf-8")

    return prepare


def texts(rows):
    return [(row.get("text") or row.get("code") or row["content"]).strip() for row in rows]


@pytest.mark.parametrize("name", ["numbers.jsonl", "paragraphs.jsonl", "operators.jsonl", "commands.md"])
def test_true_text_is_kept_unchanged(name, prepared):
    rows = read_jsonl(CASES / name) if name.endswith("jsonl") else [{"text": (CASES / name).read_text("utf-8")}]
    assert texts(prepared(name)[0]) == texts(rows)


def test_a_code_data_sets_records_stay_code(prepared):
    rows, _ = prepared("code_records.jsonl")
    assert texts(rows) == texts(read_jsonl(CASES / "code_records.jsonl"))
    assert {row["lang"] for row in rows} == {"code"}


def test_phones_are_masked_wherever_they_stand(prepared):
    rows, report = prepared("personal.jsonl", "customers.sql")
    kept = " ".join(texts(rows))
    assert "VALUES ('张三', '13800000001', '110101190001010022');" in kept
    assert len(re.findall(r"138[-–]?0000[-–]?000\d", kept)) == 7
    assert not re.search("1234|１２３４", kept + report)


def test_a_fenced_essay_is_chinese_prose(prepared):
    (row,), report = prepared("fenced_essay.md")
    assert row["lang"] == "zh"
    assert re.search(
        rf"by source and language\s+\| source +\| zh +\|\n.*\n\| cases +\| {len(row['text'].encode())} ", report
    )


def test_a_declared_language_is_believed(prepared, tmp_path):
    rows = [
        {"text": ENGLISH, "language": "de"},
        {"text": "Lorem ipsum dolor sit amet, " * 2 + "elit sed do.", "lang": "en"},
    ]
    assert texts(prepared(write_jsonl(tmp_path / "a.jsonl", rows))[0]) == [rows[1]["text"]]


def test_a_name_is_no_leak(prepared):
    rows, _ = prepared("decontaminate/docs.jsonl", flags=["--decontaminate", CASES / "decontaminate/eval.jsonl"])
    assert len(rows) == 2


def test_a_page_is_read_in_the_charset_that_it_declares(prepared):
    starts = [text[:12] for text in texts(prepared("charsets")[0])]
    assert starts == [
        "今年春天雨水偏多，县里的",
        "图书馆从下个月起延长开放",
        "这座石桥建于清代，桥面由",
        "The café by ",
    ]


def test_a_file_that_does_not_decode_is_skipped_and_listed(prepared):
    (row,), report = prepared("mixed_encodings")
    assert "café" in row["text"] and re.search(r"gbk.txt .*iconv -f gb18030", report)


def test_a_stray_quote_is_named(tmp_path):
    message = refused("prepare", "--input", CASES / "quote.tsv", "--data", tmp_path / "out")
    assert "line 2: broken quoting (a quote opens a cell" in message


def test_a_csv_blocklist_blocks(tmp_path):
    flags = ["--blocklist", CASES / "blocklist/words.csv", "--data", tmp_path / "out"]
    assert "1 by blocklisted" in refused("prepare", "--input", CASES / "blocklist/doc.txt", *flags)


def test_nested_fields_and_titles_are_named_and_can_be_read(prepared, tmp_path):
    assert "段落.内容" in refused("prepare", "--input", CASES / "nested.jsonl", "--data", tmp_path / "none")
    assert re.search(r"titled +\| datatype, id, score, title", prepared("titled.jsonl")[1])
    nested, titled = texts(
        prepared("nested.jsonl", "titled.jsonl", flags=["--text_field", "段落.内容", "title+content"])[0]
    )
    assert nested.endswith("台阶。\n孩子们便不再去河边放风筝了。") and titled.startswith("怎样泡一杯绿茶\n\n先把水烧开")


def test_each_reader_names_the_files_that_it_passes_over(prepared, trained, chats, tmp_path, capsys):
    (folder := tmp_path / "in").mkdir()
    (folder / "empty.jsonl.gz").write_bytes(gzip.compress(b""))
    (folder / "dangling.jsonl").symlink_to(folder / "none")
    (folder / "notes.docx").touch()
    write_jsonl(folder / "a.jsonl", [row | {"text": CHINESE[0]} for row in read_jsonl(chats)[:3]])
    shown = [prepared(folder)[1]]
    capsys.readouterr()
    for command in (
        ["tokenizer", "check", trained / "model", "--input", folder],
        ["eval", "ppl", trained, "--data", folder],
        ["finetune", "--base", trained, "--data", folder, "--out_dir", tmp_path / "run", "--preview", 1],
    ):
        run(*command)
        shown.append(capsys.readouterr().out)
    for text in shown:
        assert all(name in text for name in ("empty.jsonl.gz", "dangling.jsonl", "notes.docx"))


def test_a_page_nested_too_deeply_is_dropped_and_counted(prepared, tmp_path):
    rows, report = prepared(
        write_jsonl(tmp_path / "a.jsonl", [{"text": "<html>" + "<div>a" * 5000}, {"text": ENGLISH}])
    )
    assert len(rows) == 1 and re.search(r"html_too_complex +\| 1 ", report)


def test_the_report_shows_each_kind_of_edit_in_place_and_no_personal_value(prepared, tmp_path):
    text = (
        f"{ENGLISH} Write to ann&#64;corp.com, or ring 139\u200b12345678 or "
        "１３７１２３４５６７８!!!!!!!! It isn&#39;t far.\n"
        "See [the map](https://corp.com/map?to=bob@corp.com&key=aB3dE5fG7hJ9kL1mN2pQ), ID 11010519491231002X.\n"
        f"Share this article\n\n\n\n\nThe token is ghp_aB3dE5fG7hJ9kL1mN2pQ4rS6tU8vW0xY1zAb, and {ENGLISH.lower()}"
    )
    _, report = prepared(
        write_jsonl(tmp_path / "张三_13612345678 cy@corp.com.jsonl", [{"text": text}, {"text": "13512345678"}])
    )
    examples = report.partition("## Examples of edits")[2].partition("## ")[0]
    kinds = "adverts blank_lines email entities full_width id_number invisible key phone punctuation urls".split()
    assert [line.split("|")[1].strip() for line in examples.strip().split("\n")[2:]] == kinds
    assert "⟦Share this article⏎ → ⟧" in examples and examples.count(":1 ") == len(kinds)
    assert not re.search("2345678|２３４５|corp.com(?!/)|aB3dE5|1949", report)
