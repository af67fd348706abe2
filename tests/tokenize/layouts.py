"""Tokenizer folders of every class, made from published vocabularies.

This also runs under `transformers` 4, for fixtures/make_tokenizer_layouts.py, without jaxbart.
"""

import functools
import io
import json
import re
from pathlib import Path

import sentencepiece
import transformers
from huggingface_hub import hf_hub_download
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES

ARTICLE = (Path(__file__).parents[2] / "examples" / "article.txt").read_text()
PROBE = "the<mask_1>mill{tide}"
BYTE_LEVEL = {"add_prefix_space": True}
WORD_PIECE = [
    {"do_lower_case": False, "clean_up_tokenization_spaces": True},
    {"do_lower_case": True, "strip_accents": False, "tokenize_chinese_chars": False},
]
# Each class's model type, and the settings to try with it.
CLASSES = {
    "BartTokenizer": ("bart", [{**BYTE_LEVEL, "clean_up_tokenization_spaces": True}]),
    "GPT2Tokenizer": ("gpt2", [{**BYTE_LEVEL, "add_bos_token": True, "add_eos_token": True}]),
    "BertTokenizer": ("bert", WORD_PIECE),
    "DistilBertTokenizer": ("distilbert", WORD_PIECE[1:]),
    "MPNetTokenizer": ("mpnet", WORD_PIECE[:1]),
    "T5Tokenizer": ("t5", [{"clean_up_tokenization_spaces": True, "legacy": False}]),
    "MT5Tokenizer": ("mt5", [{"extra_ids": 0}]),
    "PegasusTokenizer": ("pegasus", [{}]),
    "XLMRobertaTokenizer": ("xlm-roberta", [{"add_prefix_space": False}]),
    "MBartTokenizer": ("mbart", [{"src_lang": "de_DE", "tgt_lang": "ro_RO"}]),
    "MBart50Tokenizer": ("mbart", [{"src_lang": "sl_SI", "tgt_lang": "de_DE"}]),
    "NllbTokenizer": ("m2m_100", [{"tgt_lang": "deu_Latn"}, {"legacy_behaviour": True}]),
    "M2M100Tokenizer": ("m2m_100", [{"src_lang": "zu", "tgt_lang": "de"}]),
    "MarianTokenizer": ("marian", [{}]),
}


@functools.cache
def published(model, name):
    return Path(hf_hub_download(model, name)).read_bytes()


@functools.cache
def commonest_pieces():
    """Part of T5's model, in place of XLM-RoBERTa's and the like, which take seconds to load."""
    model = ModelProto.FromString(published("google-t5/t5-small", "spiece.model"))
    del model.pieces[3000:]
    return model.SerializeToString()


@functools.cache
def learnt(algorithm):
    """For the classes whose published vocabularies the tests do not download."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(ARTICLE.split(". ")),
        model_writer=model,
        model_type=algorithm,
        vocab_size=300,
        hard_vocab_limit=False,
        character_coverage=1.0,
        minloglevel=2,
    )
    return model.getvalue()


def numbering(first, *models):
    """A `vocab.json` that lacks some of the models' pieces, as published ones do."""
    processors = [sentencepiece.SentencePieceProcessor(model_proto=model) for model in models]
    pieces = {x.id_to_piece(id) for x in processors for id in range(3, len(x))}
    tokens = [*first, *sorted(pieces - {"▁the", "ing"})]
    # The recorded ids of added tokens must not depend on how many pieces were learnt.
    tokens += [f"unused{number}" for number in range(-len(tokens) % 1000)]
    return json.dumps({token: id for id, token in enumerate(tokens)}).encode()


def listing(codes):
    return {"tokenizer_config.json": json.dumps({"additional_special_tokens": codes}).encode()}


def vocabulary_files(name):
    pieces = commonest_pieces()
    if name in ("BartTokenizer", "GPT2Tokenizer"):
        model = "openai-community/gpt2" if name == "GPT2Tokenizer" else "facebook/bart-base"
        return {x: published(model, x) for x in ("vocab.json", "merges.txt")}
    if name in ("BertTokenizer", "DistilBertTokenizer"):
        return {"vocab.txt": published("dslim/bert-base-NER", "vocab.txt")}
    if name == "MPNetTokenizer":
        return {"vocab.txt": published("sentence-transformers/all-mpnet-base-v2", "vocab.txt")}
    if name == "T5Tokenizer":
        return {"spiece.model": published("google-t5/t5-small", "spiece.model")}
    if name in ("MT5Tokenizer", "PegasusTokenizer"):
        return {"spiece.model": pieces}
    if name == "NllbTokenizer":
        codes = ["deu_Latn", "eng_Latn", "fra_Latn"]
        return {"sentencepiece.bpe.model": learnt("bpe"), **listing(codes)}
    if name == "M2M100Tokenizer":
        ids = numbering(["<s>", "<pad>", "</s>", "<unk>"], learnt("bpe"))
        codes = [f"__{code}__" for code in FAIRSEQ_LANGUAGE_CODES["m2m100"]]
        return {"sentencepiece.bpe.model": learnt("bpe"), "vocab.json": ids, **listing(codes)}
    if name == "MarianTokenizer":
        ids = numbering(["</s>", "<unk>", "<pad>", ">>de<<", ">>fr<<"], pieces, learnt("unigram"))
        return {"source.spm": pieces, "target.spm": learnt("unigram"), "vocab.json": ids}
    return {"sentencepiece.bpe.model": pieces}


def write_vocabulary(folder, name):
    """A folder with nothing but a class's vocabulary and a model's config."""
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in vocabulary_files(name).items():
        (folder / file).write_bytes(content)
    config = {"model_type": CLASSES[name][0], "tokenizer_class": name}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def fine_tuned(tokenizer):
    """With what fine-tunes add: special and ordinary tokens in turn, and a padding token."""
    others = [x for x in tokenizer.all_special_tokens if re.search(r"extra_id|__|_[A-Z]", x)]
    tokenizer.add_special_tokens({"additional_special_tokens": [*others, "<hl>"]})
    tokenizer.add_tokens(["{", "}", "Millrace", "tide mill"])
    tokenizer.add_tokens([transformers.AddedToken("<gap>", lstrip=True, rstrip=True)])
    if tokenizer.pad_token is None:
        tokenizer.add_special_tokens({"pad_token": "[FILL]"})
    return tokenizer
