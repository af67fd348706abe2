import pytest

from jaxbart import JaxbartError
from jaxbart.files.glossaries import read_glossary
from tests.files.test_records import workbook


def read(folder, content, languages=("en", "de")):
    (folder / "terms").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_glossary(str(folder / "terms"), languages=languages)


@pytest.mark.parametrize(
    "content",
    [
        "car\tKraftwagen\nmill, old\tMühle\n",
        '\ufeffSource,Target\r\ncar, Kraftwagen\r\n,\r\n"mill, old",Mühle,\r\n',
        'Our terms\nTarget,Source,Note\nKraftwagen,car,"One,\nor two"\nMühle,"mill, old",rare',
        "de\tfr\ten\nKraftwagen\tvoiture\tcar\nMühle\tmoulin\tmill, old",
        "sep=;\nen;de\n\ncar;Kraftwagen\nen;de\nmill, old;Mühle",
        "Deutsch;English (US)\nKraftwagen;car\nMühle;mill, old",
        "term_de-DE|term_eng\nKraftwagen|car\nMühle|mill, old",
        "Term ID\tTerm\tTranslation\n\tcar\tKraftwagen\n2\tmill, old\tMühle",
        "Source language;Target language;Source;Target\nen;de;car;Kraftwagen\n;;mill, old;Mühle",
        "car => Kraftwagen\nmill, old = Mühle",
        '{\n"car": "Kraftwagen", "mill, old": "Mühle"}',
        pytest.param(
            workbook(terms=[[], [None, "car", "Kraftwagen"], [None, "mill, old", "Mühle"]]),
            id="xlsx",
        ),
    ],
)
def test_a_glossary_is_read_as_people_save_it(tmp_path, content):
    assert read(tmp_path, content) == {"car": "Kraftwagen", "mill, old": "Mühle"}


@pytest.mark.parametrize("languages", [(None, "de"), ("eng_Latn", None), ("en_XX", "de_DE")])
def test_one_language_is_enough_to_tell_two_columns_apart(tmp_path, languages):
    assert read(tmp_path, "de,en\nWagen,car", languages) == {"car": "Wagen"}


@pytest.mark.parametrize("pair", [("red, white, blue", "Trikolore"), ("English", "Englisch")])
def test_a_first_row_is_no_header_for_its_commas_or_for_naming_one_language(tmp_path, pair):
    assert read(tmp_path, ";".join(pair)) == dict([pair])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tb\nc\n", "line 2 must have"),
        ("a\tb\n\tc\n", "line 2 must have"),
        ("source,target\na,b,c", "line 2 must have"),
        ("a,b\na,c", "line 2 translates"),
        ('{"a": "b", "a": "c"}', "translates 'a' again"),
        ("English,French\ncar,voiture", "line 1 looks like a header"),
        ("Term,Source,Translation\ncar,a book,Wagen", "line 1 looks like a header"),
        ("car,Wagen\nsource,target\nmill,Mühle", "line 1 stands above the header"),
        ("Source,Target,Target language\na,b,de\nc,d,fr", "line 3 is for fr"),
        pytest.param(workbook(terms=[["car", "#N/A"]]), "row 1 has the error #N/A", id="xlsx"),
        ("\n", "empty"),
        ("{", "JSON"),
    ],
)
def test_a_broken_or_ambiguous_glossary_is_refused(tmp_path, content, message):
    with pytest.raises(JaxbartError, match=message):
        read(tmp_path, content)
