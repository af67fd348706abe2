"""How well outputs match what people wrote. Each row may have several references."""

import re
import statistics
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxbart.analysis import scripts
from jaxbart.errors import JaxbartError, blamed_on, require_choice
from jaxbart.files.classes import NamedClass, find_label
from jaxbart.files.records import ReadOptions, Record, label_name, read_records
from jaxbart.files.rows import Field
from jaxbart.files.text import require_readable
from jaxbart.tokenize.sentences import split_sentences
from jaxbart.tokenize.spans import gold_answers

References = Sequence[Sequence[str]]
_ROUGES = ["rouge1", "rouge2", "rougeL", "rougeLsum"]
METRICS = ("rouge", "bleu", "perplexity", "accuracy", "squad", "retrieval", "wer")
_SCORES_AT_ONCE = 2**24


def check_request(names: Sequence[str], has_model: bool, prediction_field: str | None) -> None:
    for name in names:
        require_choice("--metric", name, METRICS)
    needs_model = {"perplexity", "retrieval"} & set(names)
    if has_model == (prediction_field is not None) or (prediction_field and needs_model):
        raise JaxbartError(
            "Give --model NAME or, to measure outputs that you have by any metric but perplexity "
            "and retrieval, --prediction-field NAME."
        )


def read_all(files: Sequence[str], fields: Sequence[Field], options: ReadOptions) -> list[Record]:
    for path in files:
        require_readable(path)
    return [record for path in files for record in read_records(path, *fields, options=options)]


def measure_predictions(
    files: Sequence[str],
    options: ReadOptions,
    names: Sequence[str],
    prediction_field: str,
    target_field: str | None,
) -> dict[str, Any]:
    """Of outputs that the files hold beside their references."""
    predicted = Field(prediction_field, "--prediction-field", is_text=False)
    wanted = Field(target_field or "target", "--target-field", is_text=False)
    records = read_all(files, [predicted, wanted], options)
    outputs = references_of((x._replace(values=x.values[:1]) for x in records), False)
    references = references_of(records, "squad" in names)
    spelt = [_as_spelt_in(x[0], golds) for x, golds in zip(outputs, references, strict=True)]
    return {"rows": len(records)} | compare(names or ["rouge", "bleu"], spelt, references)


def _as_spelt_in(prediction: str, references: list[str]) -> str:
    """A class that the file names may be predicted by its number, or by its name in any case."""
    classes = [x for x in references if isinstance(x, NamedClass)]
    if classes and prediction.isdecimal() and not isinstance(prediction, NamedClass):
        return next((x for x in classes if str(x.number) == prediction), f"LABEL_{prediction}")
    return find_label(prediction, classes) or prediction


def compare(names: Iterable[str], outputs: Sequence[str], references: References) -> dict[str, Any]:
    known = {"rouge": rouge, "bleu": bleu, "accuracy": accuracy, "squad": squad, "wer": wer}
    return {key: value for name in names for key, value in known[name](outputs, references).items()}


def references_of(records: Iterable[Record], are_answers: bool) -> list[list[str]]:
    """Each record's last value as a list of texts."""
    references = []
    for record in records:
        with blamed_on(record.place):
            value = record.values[-1]
            if are_answers:
                references.append([text for text, _ in gold_answers(value)] or [""])
            else:
                references.append(
                    list(map(label_name, value if isinstance(value, list) and value else [value]))
                )
    return references


def known_label(label: str, labels: Sequence[str]) -> str:
    """The model's label with that name, in any case, or with that number."""
    by_number = {str(number): name for number, name in enumerate(labels)}
    found = (by_number | {name.casefold(): name for name in labels}).get(label.casefold())
    if found is None:
        raise JaxbartError(f"the label {label!r} is none of {', '.join(labels)[:200]}; fix it.")
    return label if label in labels else found


def rouge(outputs: Sequence[str], references: References) -> dict[str, Any]:
    """F-measures against the best reference. rougeLsum is the papers' ROUGE-L.

    Words are the usual stemmed ones of a to z, unless that would lose much of some reference.
    """
    from rouge_score.rouge_scorer import RougeScorer

    def by_line(text: str) -> str:
        return "\n".join(sentence.strip() for sentence in split_sentences(text))

    is_usual = all(scripts.is_mostly_ascii(gold) for golds in references for gold in golds)
    tokenizer = None if is_usual else scripts.UnicodeWords()
    scorer = RougeScorer(_ROUGES, use_stemmer=True, tokenizer=tokenizer)
    pairs = zip(outputs, references, strict=True)
    scores = [scorer.score_multi(list(map(by_line, golds)), by_line(x)) for x, golds in pairs]
    means = {name: 100 * statistics.fmean(x[name].fmeasure for x in scores) for name in _ROUGES}
    return means if is_usual else means | {"rouge_tokenizer": "unicode"}


def bleu(outputs: Sequence[str], references: References) -> dict[str, Any]:
    from sacrebleu.metrics.bleu import BLEU

    tokenizer = scripts.bleu_tokenizer([gold for golds in references for gold in golds])
    metric, most = BLEU(force=True, tokenize=tokenizer), max(map(len, references))
    streams: Any = [[x[i] if i < len(x) else None for x in references] for i in range(most)]
    score = metric.corpus_score(outputs, streams).score
    return {"bleu": score, "bleu_signature": str(metric.get_signature())}


def mean_rouge(scores: Mapping[str, Any]) -> float:
    return statistics.fmean(scores[name] for name in ("rouge1", "rouge2", "rougeLsum"))


def rouge_of_one(output: str, references: list[str]) -> float:
    """From 0 to 1, as a reward."""
    return mean_rouge(rouge([output], [references])) / 100


def bleu_of_one(output: str, references: list[str]) -> float:
    """From 0 to 1. It is smoothed, since one sentence often has no four words in common."""
    from sacrebleu import sentence_bleu

    return (
        sentence_bleu(output, references, tokenize=scripts.bleu_tokenizer(references)).score / 100
    )


def wer(outputs: Sequence[str], references: References) -> dict[str, Any]:
    """Word errors for 100 words of the nearest references, whatever the case and punctuation."""
    from rapidfuzz.distance import Levenshtein

    errors = words = 0
    for output, golds in zip(outputs, references, strict=True):
        heard, said = _spoken_words(output), map(_spoken_words, golds)
        distance, length = min((Levenshtein.distance(heard, x), len(x)) for x in said)
        errors, words = errors + distance, words + length
    return {"wer": 100 * errors / max(words, 1)}


def _spoken_words(text: str) -> list[str]:
    """In scripts that have no spaces, each character counts as a word."""
    import regex

    text = regex.sub(r"['\u2019]", "", unicodedata.normalize("NFKC", text).casefold())
    unspaced = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
    return regex.findall(rf"(?V1)[{unspaced}]|[\w--[{unspaced}]]+", text)


def accuracy(outputs: Sequence[str], references: References) -> dict[str, Any]:
    pairs = zip(outputs, references, strict=True)
    return {"accuracy": 100 * statistics.fmean(output in golds for output, golds in pairs)}


def retrieval(
    queries: np.ndarray, documents: np.ndarray, relevant: Sequence[Sequence[int]]
) -> dict[str, float]:
    """Out of 100: the mean reciprocal rank of each query's best `relevant` document, and recall.

    Documents are ranked by dot product, and a tie counts against the relevant one.

    >>> retrieval(np.eye(2), np.array([[1.0, 0.5], [0.0, 0.2]]), [[0], [1]])
    {'mrr': 75.0, 'recall_at_1': 50.0, 'recall_at_10': 100.0}
    """
    ranks, rows = [], max(_SCORES_AT_ONCE // len(documents), 1)
    for start in range(0, len(queries), rows):
        for scores, wanted in zip(
            queries[start : start + rows] @ documents.T, relevant[start:], strict=False
        ):
            ranks.append(1 + int((~(np.delete(scores, wanted) < scores[wanted].max())).sum()))
    recalls = {f"recall_at_{k}": 100 * statistics.fmean(x <= k for x in ranks) for k in (1, 10)}
    return {"mrr": 100 * statistics.fmean(1 / x for x in ranks)} | recalls


def squad(outputs: Sequence[str], references: References) -> dict[str, Any]:
    """Exact match and F1 of words, less case, punctuation and articles (Rajpurkar et al. 2016)."""
    rows = [
        [(_words(output), _words(gold)) for gold in golds]
        for output, golds in zip(outputs, references, strict=True)
    ]
    return {
        "exact_match": 100 * statistics.fmean(any(a == b for a, b in row) for row in rows),
        "f1": 100 * statistics.fmean(max(_f1(a, b) for a, b in row) for row in rows),
    }


def _words(text: str) -> list[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(an?|the)\b", " ", scripts.spaced(bare)).split()


def _f1(found: list[str], wanted: list[str]) -> float:
    shared = (Counter(found) & Counter(wanted)).total()
    return 2 * shared / (len(found) + len(wanted)) if found or wanted else 1.0
