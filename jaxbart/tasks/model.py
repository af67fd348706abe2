"""A loaded checkpoint: text in, text out."""

import os
import secrets
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, get_args

import jax

from jaxbart.config import Config, Precision
from jaxbart.decoding import Options, Sequences
from jaxbart.decoding.defaults import resolve_options
from jaxbart.decoding.options import as_ids
from jaxbart.errors import JaxbartError, require, require_choice, require_integer
from jaxbart.functional.linear import widen
from jaxbart.functional.transformer import Params
from jaxbart.hub.locate import locate
from jaxbart.hub.settings import Settings, read_settings
from jaxbart.hub.weights import load_params
from jaxbart.kernels import fastest_ops
from jaxbart.kernels.cpu import NativeOps
from jaxbart.tasks.batch import Job, Replica
from jaxbart.tasks.results import Result, read_result
from jaxbart.tasks.scheduler import decode_all, open_batch
from jaxbart.tasks.sources import Long, Source, source_ids
from jaxbart.tasks.step import precision_of
from jaxbart.text.tokenizer import Tokenizer, read_tokenizer

if TYPE_CHECKING:
    from jaxbart.nn import Bart

LARGEST_BATCH = 4096


def load(
    model: str | os.PathLike[str], *, precision: Precision = "float32", revision: str | None = None
) -> "Model":
    """Load a BART checkpoint from the Hugging Face Hub, by name, or from a folder.

    Args:
        model: such as "facebook/bart-large-cnn". The Hub's cache and offline mode apply.
        precision: "float32" gives the tokens of `transformers`; "bfloat16" and "int8" are smaller
            and faster.
        revision: a branch, tag or commit on the Hub.
    """
    require_choice("precision", precision, get_args(Precision))
    folder = locate(model, revision)
    settings, tokenizer = read_settings(folder), read_tokenizer(folder)
    # Only the CPU kernels read float16 faster than float32.
    compact = isinstance(fastest_ops(jax.default_backend(), settings.config, precision), NativeOps)
    params = load_params(folder, settings.config, precision, compact=compact)
    return Model(params, settings, tokenizer)


class Model:
    """Weights, tokenizer and default options. Get one from `jaxbart.load`."""

    def __init__(self, params: Params, settings: Settings, tokenizer: Tokenizer | None) -> None:
        self._loaded = params
        self._copies: dict[jax.Device, Params] = {}
        self._module: Bart | None = None
        self._settings = settings
        self._optional_tokenizer = tokenizer

    @property
    def config(self) -> Config:
        return self._settings.config

    @property
    def params(self) -> Params:
        """The weights, for `jaxbart.functional` and `jaxbart.generate_tokens`."""
        return self._module.params if self._module else jax.tree.map(widen, self._loaded)

    @property
    def module(self) -> "Bart":
        """The Flax module. Changes to its weights show in `generate`."""
        if self._module is None:
            from jaxbart.nn import Bart  # Decoding does without Flax, which is slow to import.

            # The first use may be inside a caller's jit, whose tracers must not be kept.
            with jax.core.eval_context():
                self._loaded, self._copies = self.params, {}  # Compact copies would go stale.
                self._module = Bart.from_params(self.config, self._loaded)
        return self._module

    def tokenize(self, text: Source, *, long: Long = "error", name: str = "The text") -> list[int]:
        """A source's ids, checked against the model. Messages call the source `name`."""
        return source_ids(text, name, self._tokenizer, self.config, long)

    def options(self, *, task: str | None = None, **options: Any) -> Options:
        """The checkpoint's defaults, then its `task_specific_params[task]`, then `options`."""
        by_task = self._settings.options_by_task
        if task is not None:
            require_choice("task", task, sorted({"summarization", *by_task}))
        inherited = self._settings.options | by_task.get(task or "", {})
        if isinstance(prefix := options.get("decoder_prefix"), str):
            opening = as_ids((inherited | options).get("forced_bos_token_id"))
            words = self._tokenizer.encode(prefix, add_special_tokens=False)
            options["decoder_prefix"] = [*opening, *words] if words else []
        resolved = resolve_options(inherited, options)
        resolved.check_fits(self.config.vocab_size, self.config.max_position_embeddings)
        return resolved

    def generate(
        self, texts: str | Iterable[Source], *, long: Long = "error", **options: Any
    ) -> list[Result]:
        """One result for each text or list of ids, in order. All are checked before any runs.

        Takes the arguments of `iter_generate`.
        """
        return list(self.iter_generate(list(self._sources(texts, long)), **options))

    def summarize(self, texts: str | Iterable[Source], **options: Any) -> list[Result]:
        """`generate`, with the checkpoint's settings for summaries."""
        return self.generate(texts, **{"task": "summarization", **options})

    def iter_generate(
        self,
        texts: str | Iterable[Source],
        *,
        batch_size: int = 8,
        long: Long = "error",
        seed: int | None = None,
        drafts: bool | None = None,
        **options: Any,
    ) -> Iterator[Result]:
        """Results in input order as they become ready, in constant memory.

        Args:
            texts: texts or lists of token ids; read only a few batches ahead.
            batch_size: how many inputs each device decodes at once.
            long: "error" refuses an input longer than the model's window; "truncate" keeps its
                beginning and warns.
            seed: makes sampling repeatable.
            drafts: check tokens copied from the source several at a time. Affects only speed,
                and by default is on where it helps.
            options: a `task`, and the decoding options of docs/decoding.md.
        """
        require_integer("batch_size", batch_size, 1, LARGEST_BATCH)
        resolved = self.options(**options)
        found = decode_all(
            self._replicas(jax.local_devices()),
            resolved,
            self._sources(texts, long),
            batch_size=batch_size,
            seed=_checked_seed(seed),
            drafts=_checked_drafts(drafts),
        )
        return (self._result(sequences, resolved) for sequences in found)

    def stream(
        self,
        text: Source,
        *,
        long: Long = "error",
        seed: int | None = None,
        drafts: bool | None = None,
        **options: Any,
    ) -> Iterator[str]:
        """Pieces of one greedy or sampled text as they are generated."""
        for name in ("num_beams", "num_return_sequences"):
            if options.get(name) not in (None, 1):
                raise JaxbartError(f"Streaming follows one sequence; leave out {name}.")
            options[name] = 1
        resolved, job = self.options(**options), Job(0, self.tokenize(text, long=long))
        [replica] = self._replicas(jax.local_devices()[:1])
        batch = open_batch(
            replica, resolved, [job], 1, _checked_seed(seed), _checked_drafts(drafts)
        )

        def pieces() -> Iterator[str]:
            batch.admit(job)
            tokens: list[int] = []
            shown = 0
            while not (finished := batch.advance(len(resolved.prompt) + len(tokens) + 1)):
                tokens = batch.first_lane()
                # A character's bytes can span tokens, so a broken one at the end may yet mend.
                whole = self._tokenizer.decode(tokens).rstrip("\ufffd")
                yield whole[shown:]
                shown = len(whole)
            yield self._result(finished[0], resolved).text[shown:]

        return filter(None, pieces())

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._optional_tokenizer is None:
            raise JaxbartError(
                "The checkpoint has no tokenizer; put its tokenizer.json beside its config.json."
            )
        return self._optional_tokenizer

    def _sources(self, texts: str | Iterable[Source], long: Long) -> Iterator[list[int]]:
        require(isinstance(texts, Iterable), "texts", texts, "a list of texts")
        for index, text in enumerate([texts] if isinstance(texts, str) else texts):
            yield self.tokenize(text, long=long, name=f"texts[{index}]")

    def _replicas(self, devices: list[jax.Device]) -> list[Replica]:
        params = self._module.params if self._module else self._loaded
        ops = fastest_ops(devices[0].platform, self.config, precision_of(params))
        copies = {} if self._module else self._copies  # A module's weights may have changed.
        for device in set(devices) - copies.keys():
            copies[device] = jax.device_put(params, device)
        return [Replica(copies[device], self.config, ops, device) for device in devices]

    def _result(self, sequences: Sequences, options: Options) -> Result:
        forced_end = options.longest - len(options.prompt) if options.forced_eos_token_id else None
        return read_result(sequences, self._tokenizer, forced_end)


def _checked_seed(seed: int | None) -> int:
    if seed is None:
        return secrets.randbits(32)
    require_integer("seed", seed, 0, 2**32 - 1)
    return seed


def _checked_drafts(drafts: bool | None) -> bool | None:
    require(drafts is None or isinstance(drafts, bool), "drafts", drafts, "true, false or None")
    return drafts
