"""A SentencePiece model in the terms of `tokenizers`, so that one tokenizer serves all families."""

import base64
from collections.abc import Mapping
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2

_UNUSED_SCORE = -1e4


def _parse(model: bytes) -> Any:
    try:
        return sentencepiece_model_pb2.ModelProto.FromString(model)  # type: ignore[attr-defined]
    except DecodeError as error:
        raise ValueError(str(error)) from None


def piece_ids(model: bytes) -> dict[str, int]:
    return {piece.piece: id for id, piece in enumerate(_parse(model).pieces)}


def unigram_parts(model: bytes, vocabulary: Mapping[str, int]) -> dict[str, Any]:
    """The parts of a `tokenizer.json` that split text as `model` does, into `vocabulary`'s ids."""
    parsed = _parse(model)
    if parsed.trainer_spec.model_type != parsed.trainer_spec.UNIGRAM:
        raise ValueError("its SentencePiece model is not a unigram model")
    scores = {piece.piece: piece.score for piece in parsed.pieces}
    pieces = [
        [x, scores.get(x, _UNUSED_SCORE)] for x in sorted(vocabulary, key=vocabulary.__getitem__)
    ]
    rules = base64.b64encode(parsed.normalizer_spec.precompiled_charsmap).decode()
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    return {
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": rules} if rules else None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, spaces],
        },
        "decoder": spaces,
        "model": {"type": "Unigram", "unk_id": vocabulary["<unk>"], "vocab": pieces},
    }
