"""Read a checkpoint's tokenizer, describing older formats as a `tokenizer.json` would."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxbart.errors import JaxbartError
from jaxbart.tokenize.tokenizer import Tokenizer
from jaxbart.tokenize.unigram import unigram_parts

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "source.spm",
    "target.spm",
    "sentencepiece.model",
)
BART_SPECIALS = ("<s>", "<pad>", "</s>", "<unk>", "<mask>")
_SPECIALS = (*BART_SPECIALS, "<|endoftext|>", "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def read_tokenizer(folder: Path) -> Tokenizer | None:
    try:
        files = {x: (folder / x).read_bytes() for x in TOKENIZER_FILES if (folder / x).exists()}
        if "tokenizer.json" in files:
            return Tokenizer(files["tokenizer.json"].decode("utf-8-sig"), files)
        if "source.spm" in files:
            return _marian(files)
        if "vocab.json" in files:
            return Tokenizer(_byte_level_bpe(files), files)
        if "vocab.txt" in files:
            return Tokenizer(_word_piece(files), files)
    except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:
        raise JaxbartError(
            f"The tokenizer in {folder} is damaged ({error}); download or save it again."
        ) from None
    return None


def describe(
    vocabulary: Mapping[str, int], single: Sequence[str], pair: Sequence[str], **parts: Any
) -> str:
    """A `tokenizer.json`. The templates list special tokens, and A and B for the texts."""

    def template(names: Sequence[str]) -> list[dict[str, Any]]:
        second_text = names.index("B") if "B" in names else len(names)
        return [
            {
                "Sequence" if x in "AB" else "SpecialToken": {
                    "id": x,
                    "type_id": int(i >= second_text),
                }
            }
            for i, x in enumerate(names)
        ]

    specials = {token: vocabulary[token] for token in _SPECIALS if token in vocabulary}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": id, "content": x, "special": True, **flags} for x, id in specials.items()]
    added += [  # Marian's multilingual models expect a language's code, such as >>fr<<, first.
        {"id": id, "content": x, "special": False, **flags}
        for x, id in vocabulary.items()
        if re.fullmatch(r">>\w+<<", x)
    ]
    processor = {
        "type": "TemplateProcessing",
        "single": template(single),
        "pair": template(pair),
        "special_tokens": {x: {"id": x, "ids": [id], "tokens": [x]} for x, id in specials.items()},
    }
    return json.dumps(
        {"version": "1.0", "added_tokens": added, "post_processor": processor} | parts
    )


def _lines(content: bytes) -> list[str]:
    return content.decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n").split("\n")


def _byte_level_bpe(files: Mapping[str, bytes]) -> str:
    vocabulary = json.loads(files["vocab.json"])
    lines = _lines(files["merges.txt"])
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    is_gpt2 = "<|endoftext|>" in vocabulary
    return describe(
        vocabulary,
        ["A"] if is_gpt2 else ["<s>", "A", "</s>"],
        ["A", "B"] if is_gpt2 else ["<s>", "A", "</s>", "</s>", "B", "</s>"],
        pre_tokenizer=byte_level,
        decoder=byte_level,
        model={"type": "BPE", "vocab": vocabulary, "merges": merges},
    )


def _word_piece(files: Mapping[str, bytes]) -> str:
    vocabulary = {token: id for id, token in enumerate(_lines(files["vocab.txt"]))}
    settings = json.loads(files.get("tokenizer_config.json", "{}"))
    return describe(
        vocabulary,
        ["[CLS]", "A", "[SEP]"],
        ["[CLS]", "A", "[SEP]", "B", "[SEP]"],
        normalizer={
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        },
        pre_tokenizer={"type": "BertPreTokenizer"},
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
        model={
            "type": "WordPiece",
            "vocab": vocabulary,
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    )


def _marian(files: Mapping[str, bytes]) -> Tokenizer:
    vocabulary = json.loads(files["vocab.json"])
    source, target = (
        describe(
            vocabulary, ["A", "</s>"], ["A", "B", "</s>"], **unigram_parts(files[x], vocabulary)
        )
        for x in ("source.spm", "target.spm")
    )
    return Tokenizer(source, files, Tokenizer(target, files))
