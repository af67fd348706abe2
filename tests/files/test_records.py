import csv
import gzip
import io
import json
import sys
import zipfile

import openpyxl
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather, ipc, parquet

from jaxbart import JaxbartError
from jaxbart.files import tables
from jaxbart.files.records import ReadOptions, content_digest, read_records, scan_records
from jaxbart.files.rows import Field
from jaxbart.files.text import verbatim

pytestmark = pytest.mark.filterwarnings("error")

ROWS = [("a", 'Café prices rose; "sharply", they say.'), ("b", "Two\nlines")]
JSONL = "".join(json.dumps({"id": i, "text": t}, ensure_ascii=False) + "\n" for i, t in ROWS)


def table(separator, header=("id", "text"), rows=ROWS):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows([header, *rows])
    return out.getvalue()


def read(folder, name, content, *fields, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    records = read_records(str(folder / name), *fields, options=ReadOptions(**options))
    return [(record.id, record.text) for record in records]


FORMS = {
    "rows.jsonl": JSONL,
    "blank-lines.JSONL": "\n" + JSONL.replace("\n", "\n \n"),
    "no-suffix": JSONL,
    "array.json": json.dumps([{"ID": i, "Text": t} for i, t in ROWS], indent=1),
    "wrapped.json": json.dumps({"v": 1, "data": [{"id": i, "text": t} for i, t in ROWS]}).replace(
        "[", "[\n"
    ),
    "comma.csv": table(","),
    "semicolon.csv": table(";"),
    "tab.tsv": table("\t"),
    "title.csv": "Articles, 2026\n\n" + table(",", (" ID", "Text ")) + ",\n\n",
    "title-with-the-column.csv": "Export: id, text\n" + table(","),
    "title-with-another-separator.csv": "Reviews,text,2026\n" + table(";"),
    "titles-of-one-word.tsv": "Text\nExport: id,text\n\n" + table("\t"),
    "table-with-no-suffix": table(","),
    "titled-table-with-no-suffix": "Articles\n" + table("\t"),
    "array-with-no-suffix": json.dumps([{"id": i, "text": t} for i, t in ROWS], indent=1),
    # What pandas' `to_json` writes: by default, with an index of names, and in two more ways.
    "columns.json": json.dumps({"id": {0: "a", 7: "b"}, "text": {0: ROWS[0][1], 7: ROWS[1][1]}}),
    "named-index.json": json.dumps({"id": {"a": "a", "b": "b"}, "text": dict(ROWS)}),
    "split.json": json.dumps({"columns": ["id", "text"], "index": [0, 1], "data": ROWS}),
    "index.json": json.dumps({n: {"id": i, "text": t} for n, (i, t) in enumerate(ROWS)}),
}
SAVINGS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-be"),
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
    for name in ("b.txt", "a.md", ".hidden.txt", "output.jsonl", ".output.jsonl.job"):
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
        ("a.csv", "Rain today\nSun tomorrow", "no column 'text'.*--lines"),
        ("a.csv", "id,text,stars\n1,Warm,5\n2,Dry, and late", "line 3: 'text' seems to run on"),
        ("a.jsonl", '{"text": {"en": "a"}}', "--field text.en"),
        ("a.jsonl", '{"pair": {"en": "a"}}', "pair.en"),
        ("a.parquet", "text", "not a whole Parquet file"),
        ("a.csv", "text,text\n1,a", "two columns"),
        ("a.csv", "id,text\n1,a\n2,one, two", "line 3 has more cells"),
        ("a.csv", 'id,text\n1,"open\n2,b', "line 2 has a misplaced quote"),
        ("a.txt", b"%PDF-1.7", "not plain text"),
        ("a.txt", "Да нет".encode("utf-16-le"), "not plain text.*--encoding"),
        ("a.docx", b"PK\x03\x04 and more", "not plain text, nor a whole .xlsx"),
        ("a.csv", "kind,text\nid,text\n1,a", "line 1 and line 2 could each be the header"),
        ("a.tsv", 'text\n"Sharp screen\nGet the 13"\n', "quotes enclose lines 2 to 3"),
        ("a.txt", table(","), "looks like CSV.*--input-format text"),
        ("a.txt", JSONL, "looks like JSON"),
        ("piped", "id;review\n1;Warm", "looks like CSV.*--field"),
        ("piped", "text\nWarm\nDry", "looks like CSV"),
        ("a.txt", "é\n".encode() + b"caf\xe9 noir", "not utf-8 text.*caf.*--encoding"),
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


@pytest.mark.filterwarnings("ignore")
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


REVIEW = Field("review", is_given=True)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Паром отправляется утром, если на реке нет тумана."),
        ("shift_jis", "川に霧がなければ、船は朝に出発します。"),
        ("gbk", "如果河上没有雾，渡船就在早上出发，我们可以一起过去。"),  # noqa: RUF001
        ("cp1252", "„Großer Spaß“ auf der Fähre"),
        ("cp1251", "Да"),
        ("mac_roman", "naïve"),
    ],
)
def test_an_encoding_other_than_unicode_must_be_named(tmp_path, encoding, text):
    content = table(",", rows=[("1", text)]).encode(encoding)
    with pytest.raises(JaxbartError, match=r"is not utf-8 text.*--encoding"):
        read(tmp_path, "a.csv", content)
    assert read(tmp_path, "a.csv", content, encoding=encoding) == [("1", text)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_no_guess_however_late_its_first_accent(tmp_path, encoding):
    text = "a +AOk- \x1b[1m\n" * 90_000 + "é"
    assert read(tmp_path, "a.txt", text.encode(encoding)) == [(None, text)]


@pytest.mark.parametrize(("encoding", "message"), [("utf-8", "not utf-8"), ("hex", "no encoding")])
def test_a_wrong_encoding_is_refused(tmp_path, encoding, message):
    with pytest.raises(JaxbartError, match=message):
        read(tmp_path, "a.txt", b"caf\xe9", encoding=encoding)


@pytest.mark.parametrize(
    "content",
    [
        "id,review\na,Warm\nb,Dry",
        "id\treview\na\tWarm\nb\tDry",
        '{"review":"Warm"}\n{"review":"Dry"}',
    ],
)
def test_a_named_field_is_found_in_a_pipe_and_in_a_txt(tmp_path, monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    assert [x.text for x in read_records("-", REVIEW)] == ["Warm", "Dry"]
    assert [text for _, text in read(tmp_path, "a.txt", content, REVIEW)] == ["Warm", "Dry"]


@pytest.mark.parametrize(
    "text",
    [
        "Well, then\nSo, long",
        "10,000 came\n20,000 left",
        "\tThe mill\n\tThe tide",
        "From:\tAnn\nTo:\tBo\nAbout:\tTea",
        "Formats: audio, text, video\nAll of them are kept.",
    ],
)
def test_prose_is_not_taken_for_a_table(tmp_path, text):
    assert read(tmp_path, "piped", text) == [(None, text.strip())]


@pytest.mark.parametrize("first_id", ["1", "a"])
def test_a_row_that_holds_the_columns_name_is_no_header(tmp_path, first_id):
    content = f"id,kind,text\n{first_id},text,Warm\nb,image,Dry"
    assert read(tmp_path, "a.csv", content) == [(first_id, "Warm"), ("b", "Dry")]


def test_a_cell_over_the_limit_is_named_as_the_cause(tmp_path):
    limit = tables._parser().field_size_limit(20)
    try:
        with pytest.raises(JaxbartError, match="line 2 has a cell of over"):
            read(tmp_path, "a.csv", table(",", rows=[("a", "Tide\n" * 5)]))
    finally:
        tables._parser().field_size_limit(limit)


def workbook(**sheets):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(content)
    return content.getvalue()


@pytest.mark.parametrize("name", ["a.xlsx", "piped"])
def test_a_workbook_reads_like_its_csv(tmp_path, name):
    rows = [["Text"], [], [None, "ID", "Text"], *([None, *x] for x in ROWS), [], [None, 3, 1984]]
    rows[4][2] = "Two_x000D_\nlines"  # As Excel stores a Windows line end.
    content = workbook(notes=[["Exported today"]], rows=rows)
    assert read(tmp_path, name, content) == [*ROWS, ("3", "1984")]
    with pytest.raises(JaxbartError, match=r"no column 'review'.*--field"):
        read(tmp_path, name, content, REVIEW)
    with pytest.raises(JaxbartError, match="sheets 'train', 'test' each have"):
        read(tmp_path, name, workbook(train=rows, test=rows))


def test_a_format_that_is_given_wins_and_a_field_is_never_ignored(tmp_path):
    with pytest.raises(JaxbartError, match="no field 'review'; leave out --field"):
        read(tmp_path, "a.txt", "Warm", REVIEW)
    assert read(tmp_path, "a.txt", table(","), input_format="csv") == ROWS
    assert read(tmp_path, "a.jsonl", JSONL, input_format="text") == [(None, JSONL.strip())]


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_lines_are_inputs_on_request(tmp_path, name):
    found = read(tmp_path, name, 'Warm, crisp\r\n\r\n"Dry\r\n', lines=True)
    assert found == [(None, "Warm, crisp"), (None, '"Dry')]


def test_quotes_that_happen_to_pair_up_merge_no_rows(tmp_path):
    found = read(tmp_path, "a.tsv", 'id\ttext\n1\t"Sharp screen\n2\tHeavy\n3\tGet the 13"\n')
    assert found == [("1", '"Sharp screen'), ("2", "Heavy"), ("3", 'Get the 13"')]


def test_no_row_of_a_single_column_vanishes(tmp_path):
    (tmp_path / "a.csv").write_text('text\nphone\n""\n\ntext\n')
    found = list(scan_records(str(tmp_path / "a.csv")))
    assert [x.values for x in found] == [["phone"], (), ["text"]]
    assert "line 3 is empty" in found[1].fault


@pytest.mark.parametrize("header", ["text,label", "text, label"])
def test_a_space_after_every_comma_is_only_a_habit(tmp_path, header):
    found = read(tmp_path, "a.csv", f"{header}\nWarm, good\nDry, bad\n")
    assert found == [(None, "Warm"), (None, "Dry")]


def test_a_padded_cell_is_not_the_rest_of_a_text(tmp_path):
    assert read(tmp_path, "a.csv", "text,label\nWarm, good \n") == [(None, "Warm")]


def test_wide_headers_and_long_cells_leave_the_csv_module_alone(tmp_path):
    limit, text = csv.field_size_limit(), "word " * 50_000 + "end"
    header = [*(f"question_{x}" for x in range(900)), "text"]
    assert read(tmp_path, "a.csv", table(",", header, [[""] * 900 + [text]])) == [(None, text)]
    assert csv.field_size_limit() == limit < len(text)


@pytest.mark.parametrize("label", ["NaN", "-Infinity", '"NaN"'])
def test_a_missing_label_is_refused_by_line(tmp_path, label):
    content = f'{{"text": "a", "label": 1.0}}\n{{"text": "b", "label": {label}}}'
    with pytest.raises(JaxbartError, match="line 2: 'label' is"):
        read(tmp_path, "a.jsonl", content, Field("text"), Field("label", is_text=False))


def test_squads_own_layout_gives_a_row_for_each_question(tmp_path):
    asked = [{"id": x, "question": f"{x}?", "answers": []} for x in ("Who", "When")]
    document = {"data": [{"title": "Ferry", "paragraphs": [{"context": "At dawn.", "qas": asked}]}]}
    (tmp_path / "a.json").write_text(json.dumps(document))
    fields = Field("question"), Field("context"), Field("answers", is_text=False)
    assert [(x.id, *x.values) for x in read_records(str(tmp_path / "a.json"), *fields)] == [
        ("Who", "Who?", "At dawn.", []),
        ("When", "When?", "At dawn.", []),
    ]


NESTED = [{"id": x, "pair": {"en": [f"row {x}"], "de": ["-"]}, "more": b"\xff"} for x in range(300)]


def write_stream(rows, path):
    with ipc.new_stream(path, rows.schema) as stream:
        stream.write_table(rows, 100)


WRITERS = [parquet.write_table, feather.write_feather, write_stream]


@pytest.mark.parametrize("write", WRITERS)
def test_columnar_files_are_known_by_content_and_have_dotted_fields(tmp_path, write):
    write(pyarrow.Table.from_pylist(NESTED), path := str(tmp_path / "unnamed"))
    found = [(x.id, x.text) for x in read_records(path, Field("pair.en.0"))]
    assert found == [(x, f"row {x}") for x in range(300)]
    with pytest.raises(JaxbartError, match=r"no column 'text'.*pair.*--field"):
        next(read_records(path))
    with pytest.raises(JaxbartError, match="row 1: 'more' must be text"):
        next(read_records(path, Field("more")))


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=100)
@given(st.sampled_from(WRITERS), st.floats(0, 0.999), st.binary(max_size=3))
def test_a_damaged_columnar_file_gives_rows_or_a_clear_error(tmp_path_factory, write, at, patch):
    path = tmp_path_factory.mktemp("columns") / "a"
    write(pyarrow.table({"text": ["one", "two"]}), str(path))
    content, start = path.read_bytes(), int(at * path.stat().st_size)
    damaged = content[:start] + (patch and patch + content[start + len(patch) :])
    try:
        rows = read(path.parent, "a", damaged)
    except JaxbartError:
        return
    assert all(isinstance(text, str) for _, text in rows)


def test_a_key_with_a_dot_wins_over_a_path(tmp_path):
    content = '{"a": {"b": "inner"}}\n{"a.b": "whole", "a": {"b": "inner"}}'
    assert read(tmp_path, "a.jsonl", content, Field("a.b")) == [(None, "inner"), (None, "whole")]


def test_a_data_sets_folder_gives_its_rows_or_names_the_choice(tmp_path):
    (tmp_path / "README.md").write_text("About")
    for shard in "01":
        (tmp_path / f"train-0000{shard}-of-00002.jsonl").write_text(JSONL)
    assert [(x.id, x.text) for x in read_records(str(tmp_path))] == ROWS * 2
    (tmp_path / "test.csv").write_text(table(","))
    with pytest.raises(JaxbartError, match=r"holds test.csv, train.*name the files"):
        next(read_records(str(tmp_path)))
    (tmp_path / "a.txt").write_text("Words")
    with pytest.raises(JaxbartError, match=r"holds texts and also test.csv"):
        next(read_records(str(tmp_path)))
    texts = read_records(str(tmp_path), options=ReadOptions(input_format="text"))
    assert [x.text for x in texts] == ["About", "Words"]


def test_a_digest_depends_on_the_text_alone(tmp_path):
    for name, save in SAVINGS.items():
        (tmp_path / name).write_bytes(save(JSONL))
    (tmp_path / "other").write_text(JSONL.upper())
    assert len({content_digest([str(path)]) for path in tmp_path.iterdir()}) == 2


def with_sheet_changed(content, old, new):
    changed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as before, zipfile.ZipFile(changed, "w", 8) as after:
        for name in before.namelist():
            after.writestr(name, before.read(name).replace(old, new))
    return changed.getvalue()


def test_a_workbook_loses_no_row(tmp_path):
    rows = [["id", "text"], [1, "=A1"], [2, "#N/A"], ["id", "text"], [3, "a_xD83D__xDE00_"]]
    content = workbook(rows=[*rows, ["=1/0", "b"], [None, "=B5"]], old=[["text"], ["c"]])
    content = with_sheet_changed(
        content, b'sheetId="3" state="visible"', b'sheetId="3" state="hidden"'
    )
    (path := tmp_path / "a.xlsx").write_bytes(content)
    found = [
        x.fault.removeprefix(f"{path}, ")[:22] if x.fault else x.text
        for x in scan_records(str(path))
    ]
    assert found == [
        "row 2 has a formula wi",
        "row 3 has the error #N",
        "a😀",
        "b",
        "row 7 has a formula wi",
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [(b"tide", b"a" * 2**26, "unpacks to"), (b'<row r="2"', b'<row r="2000000000"', "row past")],
    ids=["cell", "row"],
)
def test_a_small_workbook_that_would_take_for_ever_is_refused(tmp_path, old, new, message):
    with pytest.raises(JaxbartError, match=message):
        read(tmp_path, "a.xlsx", with_sheet_changed(workbook(rows=[["text"], ["tide"]]), old, new))


@given(st.text("ab \t\r\n", max_size=12).filter(str.strip))
def test_a_text_is_tidied_and_can_be_had_verbatim(tmp_path_factory, text):
    folder, clean = tmp_path_factory.mktemp("text"), text.replace("\r\n", "\n").replace("\r", "\n")
    for name, content in (("a.txt", f"\ufeff{text}"), ("a.csv", f'id,text\r\n1,"{text}"\r\n')):
        [(_, found)] = read(folder, name, content, input_format="csv" if "csv" in name else "text")
        assert (found, verbatim(found)) == (clean.strip(), text)
    lines = read_records(
        str(folder / "a.txt"), options=ReadOptions(input_format="text"), by_line=True
    )
    assert "".join(x.running_text for x in lines) == clean
