import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxbart import JaxbartError
from jaxbart.files.records import read_records

ROWS = [("a", 'Café prices rose; "sharply", they say.'), ("b", "Two\nlines")]
JSONL = "".join(json.dumps({"id": i, "text": t}, ensure_ascii=False) + "\n" for i, t in ROWS)


def table(separator, header=("id", "text"), rows=ROWS):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows([header, *rows])
    return out.getvalue()


def read(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [(record.id, record.text) for record in read_records(str(folder / name))]


FORMS = {
    "rows.jsonl": JSONL,
    "blank-lines.JSONL": "\n" + JSONL.replace("\n", "\n \n"),
    "no-suffix": JSONL,
    "array.json": json.dumps([{"ID": i, "Text": t} for i, t in ROWS], indent=1),
    "comma.csv": table(","),
    "semicolon.csv": table(";"),
    "tab.tsv": table("\t"),
    "title.csv": "Articles, 2026\n\n" + table(",", (" ID", "Text ")) + ",\n\n",
}
SAVINGS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-be"),
    "windows": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", FORMS)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, name, saving):
    assert read(tmp_path, name, SAVINGS[saving](FORMS[name])) == ROWS


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_text_file_is_one_input(tmp_path, saving):
    text = '{"Café"} said\n\nmore'
    assert read(tmp_path, "a.txt", SAVINGS[saving](text + "\n")) == [(None, text)]


def test_a_folder_gives_its_texts_by_name(tmp_path):
    for name in ("b.txt", "a.md", ".hidden.txt"):
        (tmp_path / name).write_text(name)
    assert [(x.id, x.text) for x in read_records(str(tmp_path))] == [("a.md",) * 2, ("b.txt",) * 2]


def test_in_plain_tsv_a_quote_is_a_character(tmp_path):
    assert read(tmp_path, "a.tsv", 'id\ttext\n1\t"No," she said\n') == [("1", '"No," she said')]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "a.txt is empty"),
        ("a.jsonl", "\n", "no rows"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "line 3 is not valid JSON"),
        ("a.jsonl", '{"body": "a"}', r"line 1 has no field 'text'.*body.*--field"),
        ("a.jsonl", '{"text": 5}', "must be text"),
        ("a.jsonl", '{"text": null}', "line 1 is empty"),
        ("a.jsonl", "7", "must be an object"),
        ("a.csv", "id,body\n1,a", "no column 'text'"),
        ("a.csv", "text,text\n1,a", "two columns"),
        ("a.csv", "id,text\n1,a\n2,one, two", "line 3 has more cells"),
        ("a.csv", 'id,text\n1,"open\n2,b', "line 2 has a misplaced quote"),
        ("a.txt", b"%PDF-1.7", "not plain text"),
        ("a.txt", "é\n".encode() + b"caf\xe9", "line 2 is not UTF-8.*--encoding"),
        ("a.txt.gz", gzip.compress(b"words" * 50, mtime=0)[:-9], "Cannot read"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, content, message):
    with pytest.raises(JaxbartError, match=message):
        read(tmp_path, name, content)


printable = st.characters(categories=["L", "N", "P", "S"]) | st.sampled_from(' \n\t",;')


@given(st.lists(st.text(printable).map(lambda x: f"<{x}>"), min_size=1), st.sampled_from(",;\t"))
def test_any_text_survives_a_table(tmp_path_factory, texts, separator):
    rows = [(str(index), text) for index, text in enumerate(texts)]
    assert read(tmp_path_factory.mktemp("table"), "a.csv", table(separator, rows=rows)) == rows


@settings(max_examples=200)
@given(
    st.sampled_from(["a.txt", "a.csv", "a.jsonl"]), st.sampled_from([b"", b"text\n"]), st.binary()
)
def test_any_bytes_give_text_or_a_clear_error(tmp_path_factory, name, start, content):
    try:
        rows = read(tmp_path_factory.mktemp("bytes"), name, start + content)
    except JaxbartError:
        return
    assert all(text.strip() for _, text in rows)
