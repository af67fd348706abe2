"""The tokenizer classes of `transformers` that jaxbart implements, as a table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jaxbart.tokenize import languages, pipelines
from jaxbart.tokenize.added_tokens import AddedToken, extra_tokens
from jaxbart.tokenize.pipelines import Settings
from jaxbart.tokenize.splitters import Description
from jaxbart.tokenize.vocabularies import Piece, Vocabulary


@dataclass(frozen=True, kw_only=True)
class TokenizerClass:
    files: tuple[str, ...]  # The vocabulary's, which a `tokenizer.json` replaces.
    algorithm: str | None = None  # The model in that `tokenizer.json`.
    pipeline: Callable[[Vocabulary, Settings], Description] | None = None
    # For one text and for two; see `parse_template`. None leaves it to the `tokenizer.json`.
    templates: tuple[str, str] | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)  # For `tokenizer_config.json`.
    # The special tokens that the class adds, and the order of a SentencePiece model's pieces.
    own_tokens: Callable[[Settings], list[str]] = lambda settings: []
    arrange: Callable[[list[Piece], Settings], list[Piece]] = lambda pieces, settings: pieces
    mask_takes_space: bool = False
    language_token: str | None = None  # A pattern whose group is the language's code.
    language_option: str | None = None


def _scored(*tokens: Any, score: float = 0.0) -> list[Piece]:
    return [(AddedToken.of(token).content, score) for token in tokens if token]


def _sentinels(settings: Settings) -> list[str]:
    return [f"<extra_id_{number}>" for number in range(settings["extra_ids"])]


def _t5_tokens(settings: Settings) -> list[str]:
    are_listed = any("<extra_id_" in token.content for token in extra_tokens(settings))
    return [] if are_listed else _sentinels(settings)


def _reserved(settings: Settings) -> list[str]:
    return [f"<unk_{number}>" for number in range(2, settings["offset"])]


def _pegasus_order(pieces: list[Piece], settings: Settings) -> list[Piece]:
    first = _scored(*(settings[x] for x in ("pad_token", "eos_token", "mask_token_sent")))
    masks = _scored(settings["mask_token"])
    return [*first, *masks, *_scored(*_reserved(settings), score=-100.0), *pieces[2:]]


def _fairseq_order(codes: str = "", *, mask: bool = True) -> Callable[..., list[Piece]]:
    """Fairseq has four special tokens first where SentencePiece has three."""

    def arrange(pieces: list[Piece], settings: Settings) -> list[Piece]:
        first = _scored(*(settings[f"{x}_token"] for x in ("bos", "pad", "eos", "unk")))
        return [*first, *pieces[3:], *_scored(*codes.split(), mask and settings["mask_token"])]

    return arrange


def _roles(**tokens: str) -> dict[str, Any]:
    return {f"{role}_token": token for role, token in tokens.items()}


END_OF_TEXT = "<|endoftext|>"
_T5_ROLES = _roles(eos="</s>", unk="<unk>", pad="<pad>")
_FAIRSEQ_ROLES = _T5_ROLES | _roles(bos="<s>", sep="</s>", cls="<s>", mask="<mask>")
_LANGUAGE_FIRST = ("language A eos", "language A B eos")
LANGUAGE_LAST = ("A eos language", "A B eos language")

GENERIC = TokenizerClass(files=("tokenizer.json",))
ROBERTA = TokenizerClass(
    files=("vocab.json", "merges.txt"),
    algorithm="BPE",
    pipeline=pipelines.byte_level,
    templates=("cls A sep", "cls A sep sep B sep"),
    defaults=_FAIRSEQ_ROLES,
)
GPT2 = replace(
    ROBERTA,
    templates=None,
    defaults=_roles(**dict.fromkeys(("bos", "eos", "unk"), END_OF_TEXT)),
)
QWEN2 = replace(
    GPT2,
    pipeline=pipelines.qwen2,
    defaults=_roles(**dict.fromkeys(("eos", "unk", "pad"), END_OF_TEXT)),
)
LLAMA = TokenizerClass(
    files=("tokenizer.model",),
    algorithm="BPE",
    pipeline=pipelines.llama,
    defaults=_roles(bos="<s>", eos="</s>", unk="<unk>"),
)
GEMMA = TokenizerClass(
    files=("tokenizer.json",),
    algorithm="BPE",
    pipeline=pipelines.gemma,
    defaults=_roles(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>"),
)
DISTILBERT = TokenizerClass(
    files=("vocab.txt",),
    algorithm="WordPiece",
    pipeline=pipelines.word_piece,
    templates=("cls A sep", "cls A sep B:1 sep:1"),
    defaults=_roles(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]"),
)
WITH_TYPES = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
BERT = replace(DISTILBERT, defaults={**DISTILBERT.defaults, **WITH_TYPES})
MPNET = replace(
    DISTILBERT,
    templates=ROBERTA.templates,
    defaults=_FAIRSEQ_ROLES | _roles(unk="[UNK]"),
    mask_takes_space=True,
)
T5 = TokenizerClass(
    files=("spiece.model",),
    algorithm="Unigram",
    pipeline=pipelines.t5,
    templates=("A eos", "A eos B eos"),
    defaults=_T5_ROLES | {"extra_ids": 100},
    own_tokens=_t5_tokens,
    arrange=lambda pieces, settings: [*pieces, *_scored(*reversed(_sentinels(settings)))],
)
PEGASUS = replace(
    T5,
    pipeline=pipelines.pegasus,
    templates=("A eos", "A B eos"),
    defaults=_T5_ROLES | {"mask_token": "<mask_2>", "mask_token_sent": "<mask_1>", "offset": 103},
    own_tokens=lambda settings: [
        *filter(None, [settings["mask_token_sent"]]),
        *_reserved(settings),
    ],
    arrange=_pegasus_order,
)
XLM_ROBERTA = TokenizerClass(
    files=("sentencepiece.bpe.model",),
    algorithm="Unigram",
    pipeline=pipelines.xlm_roberta,
    templates=("bos A eos", "bos A eos eos B eos"),
    defaults=_FAIRSEQ_ROLES,
    arrange=_fairseq_order(),
)
MBART = replace(
    XLM_ROBERTA,
    pipeline=pipelines.mbart,
    templates=LANGUAGE_LAST,
    defaults=_FAIRSEQ_ROLES | {"src_lang": "en_XX"},
    own_tokens=lambda settings: languages.MBART.split(),
    arrange=_fairseq_order(languages.MBART),
    mask_takes_space=True,
    language_token=r"([a-z]{2}_[A-Z]{2})",
    language_option="decoder_start_token_id",
)
MBART_50 = replace(
    MBART,
    pipeline=pipelines.mbart_50,
    templates=_LANGUAGE_FIRST,
    own_tokens=lambda settings: languages.MBART_50.split(),
    arrange=_fairseq_order(languages.MBART_50),
    language_option="forced_bos_token_id",
)
NLLB = replace(
    MBART_50,
    algorithm="BPE",
    pipeline=pipelines.nllb,
    defaults=_FAIRSEQ_ROLES | {"src_lang": "eng_Latn"},
    own_tokens=lambda settings: [],
    arrange=_fairseq_order(mask=False),
    language_token=r"([a-z]{3}_[A-Z][a-z]{3})",
)
M2M100 = TokenizerClass(
    files=("vocab.json", "sentencepiece.bpe.model"),
    templates=_LANGUAGE_FIRST,
    defaults=_T5_ROLES | _roles(bos="<s>", sep="</s>") | {"src_lang": "en"},
    own_tokens=lambda settings: [
        f"__{code}__" for code in languages.M2M100[settings.get("language_codes", "m2m100")].split()
    ],
    language_token=r"__([a-z]{2,3})__",
    language_option="forced_bos_token_id",
)
MARIAN = TokenizerClass(
    files=("vocab.json", "source.spm", "target.spm"),
    templates=_LANGUAGE_FIRST,
    defaults=_T5_ROLES,
    language_token=r">>(.+)<<",
)

# By name, which may also end in "Fast".
CLASSES = {
    "BartTokenizer": ROBERTA,
    "BertTokenizer": BERT,
    "DistilBertTokenizer": DISTILBERT,
    "GemmaTokenizer": GEMMA,
    "GPT2Tokenizer": GPT2,
    "LlamaTokenizer": LLAMA,
    "M2M100Tokenizer": M2M100,
    "MarianTokenizer": MARIAN,
    "MBart50Tokenizer": MBART_50,
    "MBartTokenizer": MBART,
    "MPNetTokenizer": MPNET,
    "MT5Tokenizer": T5,
    "NllbTokenizer": NLLB,
    "PegasusTokenizer": PEGASUS,
    "PreTrainedTokenizer": GENERIC,
    "Qwen2Tokenizer": QWEN2,
    "RobertaTokenizer": ROBERTA,
    "T5Tokenizer": T5,
    "TokenizersBackend": GENERIC,
    "WhisperTokenizer": GPT2,
    "XLMRobertaTokenizer": XLM_ROBERTA,
}
BY_MODEL_TYPE = {
    "bart": "BartTokenizer",
    "bert": "BertTokenizer",
    "distilbert": "DistilBertTokenizer",
    "gpt2": "GPT2Tokenizer",
    "m2m_100": "M2M100Tokenizer",
    "marian": "MarianTokenizer",
    "mbart": "MBartTokenizer",
    "mpnet": "MPNetTokenizer",
    "mt5": "T5Tokenizer",
    "pegasus": "PegasusTokenizer",
    "qwen3": "Qwen2Tokenizer",
    "roberta": "RobertaTokenizer",
    "t5": "T5Tokenizer",
    "t5gemma": "GemmaTokenizer",
    "whisper": "WhisperTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
