"""Learn a SentencePiece vocabulary from the user's text."""

import io
import json
import random
import re
from collections.abc import Iterable

import sentencepiece

from jaxbart.config import Config
from jaxbart.errors import JaxbartError
from jaxbart.tokenize.tokenizer import Tokenizer
from jaxbart.tokenize.tokenizer_files import BART_SPECIALS, describe
from jaxbart.tokenize.unigram import piece_ids, unigram_parts

START, PAD, END, UNKNOWN = range(4)  # BART's order, which is not SentencePiece's own.
_MOST_LINES = 2_000_000
_LINE = re.compile(r".{1,500}(?!\S)|.{1,500}")  # SentencePiece would skip longer ones.


def learn_tokenizer(texts: Iterable[str], config: Config, seed: int) -> Tokenizer:
    """Up to `config.vocab_size` pieces: fewer if the text has no more."""
    model = _learn(_sample((line for text in texts for line in _LINE.findall(text)), seed), config)
    # Only a model that reads a text from its first token needs one that is always there.
    opening, closing = ["<s>"] * (len(config.sides) == 1), ["</s>"] * config.has_encoder
    single = [*opening, "A", *closing]
    pieces = piece_ids(model)
    description = describe(pieces, single, [*single, "B", *closing], **unigram_parts(model, pieces))
    roles = ("bos_token", "pad_token", "eos_token", "unk_token", "mask_token")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | dict(
        zip(roles, BART_SPECIALS, strict=True)
    )
    files = {
        "sentencepiece.model": model,
        "tokenizer.json": description.encode(),
        "tokenizer_config.json": json.dumps(settings, indent=2).encode(),
    }
    return Tokenizer(description, files)


def _sample(lines: Iterable[str], seed: int) -> list[str]:
    """A uniform sample, in one pass."""
    kept, draw = list[str](), random.Random(seed)
    for seen, line in enumerate(lines):
        if seen < _MOST_LINES:
            kept.append(line)
        elif (place := draw.randint(0, seen)) < _MOST_LINES:
            kept[place] = line
    return kept


def _learn(lines: list[str], config: Config) -> bytes:
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(line.encode(errors="ignore") for line in lines),
            model_writer=model,
            vocab_size=config.vocab_size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            bos_id=START,
            pad_id=PAD,
            eos_id=END,
            unk_id=UNKNOWN,
            control_symbols=["<mask>"],
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        cause = str(error).rpartition("] ")[2].partition(" Increase")[0].strip(" .")
        raise JaxbartError(
            f"SentencePiece could not learn {config.vocab_size:,} pieces ({cause}); give more "
            "text, or raise the size with --architecture vocab_size=N."
        ) from None
    return model.getvalue()
