import pytest
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.metrics.bleu import BLEU

from jaxbart.analysis import metrics

PAIRS = {
    "13a": ("Паром уходит рано утром в город", "Паром уходит рано утром в деревню"),
    "zh": ("渡船早上从河边出发", "渡船早上从码头出发"),
    "char": ("船はあさ出発します", "船はよる出発します"),
}


@pytest.mark.parametrize(
    "text", [*(x for x, _ in PAIRS.values()), "नाव सुबह चलती है", "เรือออกตอนเช้า"]
)
def test_a_text_in_any_script_matches_itself(text):
    found = metrics.compare(["rouge", "bleu", "squad"], [text], [[text]])
    assert [found[x] for x in ("rouge1", "rouge2", "rougeLsum", "bleu", "f1")] == pytest.approx(
        [100] * 5
    )
    assert found["rouge_tokenizer"] == "unicode"


def test_words_are_counted_where_spaces_part_them_and_otherwise_characters():
    for name, share in {"13a": 5 / 6, "zh": 7 / 9}.items():
        output, reference = PAIRS[name]
        found = metrics.compare(["rouge", "squad"], [output], [[reference]])
        assert (found["rouge1"], found["f1"]) == pytest.approx((100 * share, 100 * share))


@pytest.mark.parametrize("tokenizer", PAIRS)
def test_bleu_takes_and_names_the_tokenizer_that_fits(tokenizer):
    output, reference = PAIRS[tokenizer]
    found = metrics.bleu([output], [[reference]])
    assert 0 < found["bleu"] == BLEU(tokenize=tokenizer).corpus_score([output], [[reference]]).score
    assert f"tok:{tokenizer}|" in found["bleu_signature"]


def test_english_with_an_accent_keeps_the_published_rouge():
    output, reference = "The cafes opened", "A café opens on the pier"
    usual = RougeScorer(["rouge1"], use_stemmer=True).score(reference, output)["rouge1"].fmeasure
    found = metrics.rouge([output], [[reference]])
    assert (found["rouge1"], "rouge_tokenizer" in found) == (100 * usual, False)
