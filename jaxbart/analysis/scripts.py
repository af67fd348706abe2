"""How to find the words of a text for ROUGE, BLEU and F1, whatever script it is written in."""

import unicodedata
from collections.abc import Iterable

import regex

_KANA = r"\p{Hiragana}\p{Katakana}"
_SOUTHEAST_ASIAN = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_UNSPACED = rf"[\p{{Han}}{_KANA}{_SOUTHEAST_ASIAN}]"  # Written without spaces between words.


def spaced(text: str) -> str:
    """The text with spaces around each character of a script that is written without them."""
    return regex.sub(rf"{_UNSPACED}\p{{M}}*", r" \g<0> ", text)


class UnicodeWords:
    """A tokenizer for `rouge_score`, whose own drops every letter but a to z."""

    def tokenize(self, text: str) -> list[str]:
        folded = unicodedata.normalize("NFKC", text).casefold()
        return regex.findall(r"[\p{L}\p{M}\p{N}]+", spaced(folded))


def is_mostly_ascii(text: str) -> bool:
    """Whether dropping the letters outside a to z leaves the text much as it is."""
    return _share([text], r"[^\x00-\x7f]") <= 0.2


def bleu_tokenizer(references: list[str]) -> str:
    """The name of sacreBLEU's tokenizer that fits."""
    if _share(references, f"[{_KANA}{_SOUTHEAST_ASIAN}]") > 0.1:
        return "char"
    return "zh" if _share(references, r"\p{Han}") > 0.1 else "13a"


def _share(texts: Iterable[str], letter: str) -> float:
    """The share of the texts' letters that match a pattern."""
    letters = regex.sub(r"\P{L}+", "", "".join(texts))
    return len(regex.findall(letter, letters)) / max(len(letters), 1)
