"""The rows of the scoreboard: each kind of work, and the peers that it is raced against."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import speech
from benchmarks.articles import MODEL, read_field
from benchmarks.machine import THREADS

# What `jaxbart train` asks of glibc for itself.
REUSE_MEMORY = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
}


@dataclass(frozen=True)
class Entrant:
    """An engine with its settings. It races at the fastest of its `batch_sizes`."""

    title: str
    worker: str
    batch_sizes: tuple[int | None, ...] = (None,)
    settings: Mapping[str, Any] = field(default_factory=dict)
    is_on_each_core: bool = False


@dataclass(frozen=True)
class Workload:
    """`inputs` reads them from the data's folder. With `is_single`, each is a call of its own."""

    model: str
    task: str
    inputs: Callable[[Path], list[Any]]
    peers: tuple[Entrant, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    is_single: bool = False
    precisions: tuple[str, ...] = ("int8", "float32")


def _texts(
    file: str, name: str, count: int, longest: int | None = None
) -> Callable[[Path], list[str]]:
    return lambda folder: [x[:longest] for x in read_field(str(folder / file), name, count)]


def _sentences(count: int) -> Callable[[Path], list[str]]:
    return _texts("multi30k.test2016.jsonl", "en", count)


def _articles(count: int, longest: int | None = None) -> Callable[[Path], list[str]]:
    return _texts("cnn.jsonl", "article", count, longest)


def _prompts(count: int, tokens: int) -> Callable[[Path], list[str]]:
    """Stretches of articles, each that many of SmolLM2's tokens long."""

    def read(folder: Path) -> list[str]:
        tokenizer: Any = Tokenizer.from_file(hf_hub_download(_SMOLLM2, "tokenizer.json"))
        ids = tokenizer.encode("\n".join(_articles(32)(folder))).ids
        return [tokenizer.decode(ids[index * tokens :][:tokens]) for index in range(count)]

    return read


def _training_batches(_: Path) -> list[Any]:
    """Two of 8 sources of 256 random tokens, with targets of 64."""
    random = np.random.default_rng(0)
    return [[random.integers(4, 50000, (8, n)).tolist() for n in (256, 64)] for _ in range(2)]


def _ctranslate2(*batch_sizes: int) -> tuple[Entrant, ...]:
    """In batches, it is fastest with a replica on each core."""
    replicas = {"replicas": THREADS} if batch_sizes else {}
    return (Entrant("CTranslate2", "ctranslate2", batch_sizes or (1,), replicas),)


def _onnx(*batch_sizes: int) -> tuple[Entrant, ...]:
    return (Entrant("ONNX Runtime", "onnx", batch_sizes or (1,)),)


def _openvino(*batch_sizes: int) -> tuple[Entrant, ...]:
    return (
        Entrant("OpenVINO", "onnx", batch_sizes, {"runtime": "openvino", "precision": "float32"}),
    )


_T5, _MINILM = "google-t5/t5-small", "sentence-transformers/all-MiniLM-L6-v2"
_BASE, _SST2 = "facebook/bart-base", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_GPT2, _SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_WHISPER = "openai/whisper-base"
_BEAM, _GREEDY = {"num_beams": 4}, {"num_beams": 1}
_SAMPLED = _GREEDY | {"do_sample": True, "top_k": 50, "seed": 0}
_EXACTLY_64 = {"min_new_tokens": 64, "max_new_tokens": 64}
_ONE_TOKEN = _GREEDY | {"min_new_tokens": 1, "max_new_tokens": 1}
_FIRST_TOKEN = _GREEDY | {"min_length": 0, "max_new_tokens": 1}
_PYTORCH = (Entrant("PyTorch", "transformers", settings={"environment": REUSE_MEMORY}),)
_PYTORCH_BFLOAT16 = (
    Entrant("PyTorch, bfloat16", "transformers", settings={"precision": "bfloat16"}),
)
_OWN_ENGINE = (Entrant("generate, no drafts", "jaxbart", settings={"task": "generate"}),)
_LLAMA_CPP = tuple(
    Entrant(f"llama.cpp{title}", "llama", settings={"flash_attn": is_flash})
    for title, is_flash in (("", False), (", flash attention", True))
)
_SEPARATELY = (Entrant("a process on each core", "jaxbart", is_on_each_core=True),)

WORKLOADS = {
    "t5-one": Workload(_T5, "translate", _sentences(16), _ctranslate2(), _BEAM, is_single=True),
    "t5-beam": Workload(_T5, "translate", _sentences(192), _ctranslate2(16, 32), _BEAM),
    "t5-greedy": Workload(_T5, "translate", _sentences(384), _ctranslate2(32, 64), _GREEDY),
    **{
        f"{name}-{title}": Workload(
            model, "generate", _sentences(count), peers, _GREEDY | _EXACTLY_64, title == "one"
        )
        for name, model in (
            ("gpt2", _GPT2),
            ("smollm2", _SMOLLM2),
        )
        for title, count, peers in (("one", 2, _ctranslate2()), ("batch", 32, _ctranslate2(16)))
    },
    "gpt2-sampled": Workload(
        _GPT2, "generate", _sentences(32), _ctranslate2(16), _SAMPLED | _EXACTLY_64
    ),
    **{
        f"smollm2-{title}": Workload(
            _SMOLLM2, "generate", inputs, _LLAMA_CPP, options, True, ("int8",)
        )
        for title, inputs, options in (
            ("read-512", _prompts(4, 512), _ONE_TOKEN),
            ("read-2048", _prompts(1, 2048), _ONE_TOKEN),
            ("write", _sentences(2), _GREEDY | _EXACTLY_64),
        )
    },
    "smollm2-hi": Workload(_SMOLLM2, "chat", lambda _: ["Hi"], (), is_single=True),
    "minilm-one": Workload(_MINILM, "embed", _sentences(200), _onnx(), is_single=True),
    "minilm-sentences": Workload(_MINILM, "embed", _sentences(1000), _onnx(16, 32, 64)),
    "minilm-passages": Workload(_MINILM, "embed", _articles(64, 900), _onnx(2, 4, 16)),
    "sst2": Workload(_SST2, "classify", _texts("sst2.dev.jsonl", "sentence", 872), _onnx(16, 32)),
    "bart-beam": Workload(MODEL, "generate", _articles(4), _ctranslate2(), _BEAM, is_single=True),
    "bart-greedy": Workload(
        MODEL, "generate", _articles(4), _ctranslate2(), _GREEDY, is_single=True
    ),
    "bart-batch": Workload(MODEL, "generate", _articles(16), _ctranslate2(8), _BEAM),
    **{
        f"jit-{name}{title}": Workload(
            _BASE,
            f"jit with {weights}",
            _articles(4, 2000),
            _OWN_ENGINE,
            search | _EXACTLY_64 | {"drafts": False},
            is_single=True,
            precisions=("float32",) if title else ("int8", "float32"),
        )
        for name, search in (("greedy", _GREEDY), ("beam", _BEAM))
        for title, weights in (("", "inference_weights"), ("-params", "params"))
    },
    **{
        f"cores-{task}": Workload(
            model, task, _sentences(count), _SEPARATELY, options, precisions=("int8",)
        )
        for task, model, count, options in (
            ("translate", _T5, 256, _BEAM),
            ("generate", _SMOLLM2, 128, _GREEDY | _EXACTLY_64),
            ("embed", _MINILM, 1000, {}),
        )
    },
    "whisper-long": Workload(
        _WHISPER,
        "transcribe",
        partial(speech.recordings, 1, 48),
        (Entrant("faster-whisper", "faster_whisper", (None, 8)),),
        {"language": "en"},
    ),
    "whisper-clips": Workload(
        _WHISPER,
        "transcribe",
        partial(speech.recordings, 48, 1),
        (Entrant("faster-whisper", "faster_whisper", settings={"replicas": THREADS}),),
        {"language": "en"},
    ),
    "train": Workload(_BASE, "train", _training_batches, _PYTORCH, precisions=("float32",)),
}
# The peers of these are at their best only on a processor with AMX.
AMX_WORKLOADS = {
    "amx-first-token": Workload(
        MODEL,
        "generate",
        _articles(4, 3500),
        _PYTORCH_BFLOAT16,
        _FIRST_TOKEN,
        True,
        ("int8", "bfloat16"),
    ),
    "amx-sentences": Workload(
        _MINILM, "embed", _sentences(1000), _openvino(32, 64), precisions=("int8",)
    ),
    "amx-passages": Workload(
        _MINILM, "embed", _articles(64, 900), _openvino(4, 16), precisions=("int8",)
    ),
    "amx-train": Workload(_BASE, "train", _training_batches, _PYTORCH, precisions=("bfloat16",)),
}
