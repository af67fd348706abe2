"""How well outputs match what people wrote. Each row may have several references."""

import re
import statistics
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from jaxbart.analysis import scripts
from jaxbart.errors import JaxbartError, blamed_on
from jaxbart.files.records import Record, label_name
from jaxbart.tokenize.sentences import split_sentences
from jaxbart.tokenize.spans import gold_answers

References = Sequence[Sequence[str]]
_ROUGES = ["rouge1", "rouge2", "rougeL", "rougeLsum"]


def compare(names: Iterable[str], outputs: Sequence[str], references: References) -> dict[str, Any]:
    known = {"rouge": rouge, "bleu": bleu, "accuracy": accuracy, "squad": squad}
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


def accuracy(outputs: Sequence[str], references: References) -> dict[str, Any]:
    pairs = zip(outputs, references, strict=True)
    return {"accuracy": 100 * statistics.fmean(output in golds for output, golds in pairs)}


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
