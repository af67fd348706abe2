"""Read a vocabulary, from any of its formats, as the `model` of a `tokenizer.json`."""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxbart.tokenize.splitters import Description

Piece = tuple[str, float]  # With its score.


class Vocabulary(NamedTuple):
    tokens: Any  # Ids by token, or for a unigram model each piece with its score, in order.
    merges: Sequence[Any] = ()
    rules: str | None = None  # SentencePiece's compiled rules for normalising text, in base 64.
    specials: Sequence[str] = ()  # SentencePiece's control symbols.

    def ids(self) -> dict[str, int]:
        if isinstance(self.tokens, dict):
            return self.tokens
        return {piece: id for id, (piece, _) in enumerate(self.tokens)}


def algorithm_of(description: Description) -> str:
    """Early versions of `tokenizer.json` leave it to be told from the model's other keys."""
    model = description["model"]
    implied = "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
    return model.get("type", implied)


def from_description(description: Description) -> Vocabulary:
    model, normalizer = description["model"], description.get("normalizer") or {}
    steps = normalizer.get("normalizers", [normalizer])
    rules = next((x["precompiled_charsmap"] for x in steps if x.get("type") == "Precompiled"), None)
    return Vocabulary(model["vocab"], model.get("merges", ()), rules)


def from_word_list(content: bytes) -> Vocabulary:
    return Vocabulary({token.rstrip(): id for id, token in enumerate(_lines(content))})


def from_merges(ids: bytes, merges: bytes) -> Vocabulary:
    lines = [line for line in _lines(merges) if line and not line.startswith("#version")]
    return Vocabulary(read_ids(ids), [line.split(" ") for line in lines])


def read_ids(content: bytes) -> dict[str, int]:
    ids = json.loads(content)
    if not (isinstance(ids, dict) and all(isinstance(id, int) for id in ids.values())):
        raise ValueError("vocab.json does not give each token a whole number")
    return ids


def from_sentencepiece(
    content: bytes, algorithm: str, arrange: Callable[[list[Piece]], list[Piece]] = list
) -> Vocabulary:
    """`arrange` puts the pieces in the order of their ids, adding the model's own tokens."""
    # Late, since few checkpoints need them.
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    try:
        model = sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]
    except DecodeError as error:
        raise ValueError(str(error)) from None
    spec = model.trainer_spec
    if not model.pieces or spec.model_type != (spec.BPE if algorithm == "BPE" else spec.UNIGRAM):
        raise ValueError(f"its SentencePiece model is not a {algorithm} model")
    vocabulary = Vocabulary(
        arrange([(piece.piece, piece.score) for piece in model.pieces]),
        rules=base64.b64encode(model.normalizer_spec.precompiled_charsmap).decode() or None,
        specials=[piece.piece for piece in model.pieces if piece.type == piece.CONTROL],
    )
    if algorithm != "BPE":
        return vocabulary
    ids = vocabulary.ids()
    return vocabulary._replace(tokens=ids, merges=_merges(ids))


def _merges(ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """SentencePiece stores no merges: any two pieces that make a third join, in order of its id."""
    return [
        (token[:cut], token[cut:])
        for token in ids
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]


def _lines(content: bytes) -> list[str]:
    return content.decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n").split("\n")
