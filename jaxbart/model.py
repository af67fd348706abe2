"""A loaded checkpoint: text in; text, labels or numbers out."""

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxbart.analysis.trace import Trace, trace
from jaxbart.config import Config
from jaxbart.decoding import Options
from jaxbart.errors import JaxbartError, is_integer, require, require_choice, require_integer
from jaxbart.functional import init
from jaxbart.functional.params import Params
from jaxbart.hub.checkpoint import Checkpoint
from jaxbart.hub.modules import save_model
from jaxbart.hub.settings import Settings
from jaxbart.tasks.answer import Answer, Answerer
from jaxbart.tasks.base import arguments
from jaxbart.tasks.base.arguments import Long
from jaxbart.tasks.base.arrivals import in_bursts
from jaxbart.tasks.base.runtime import SUMMARIES, Runtime
from jaxbart.tasks.base.sources import CUT_OR_REFUSE, Source, prompt_ids, source_parts
from jaxbart.tasks.base.task import prepared, run_all
from jaxbart.tasks.chat import Conversation, chat_prompt, replies, reply_limit
from jaxbart.tasks.classify import Classification, Classifier
from jaxbart.tasks.embed import Embedder
from jaxbart.tasks.fill_mask import Filling, MaskFiller
from jaxbart.tasks.generating.dispatch import (
    check_one_for_each,
    generation_task,
    streaming_task,
    translation_task,
)
from jaxbart.tasks.generating.options import options_for
from jaxbart.tasks.generating.results import Result
from jaxbart.tasks.score import Likelihood, Scorer
from jaxbart.tasks.speech.transcripts import Transcript
from jaxbart.tasks.tag import Tagger, Tagging
from jaxbart.tokenize.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jaxbart.files.audio import Sound
    from jaxbart.nn.models import Transformer

Pair = tuple[Source, Source]


def from_module(module: "Transformer", *, like: "Model | None" = None) -> "Model":
    """A `Model` that runs a module of `jaxbart.nn`, with whatever children you replaced.

    Args:
        module: an `EncoderDecoder`, `EncoderOnly` or `DecoderOnly`.
        like: a model whose tokenizer and default options to use. Without one, the new model takes
            token ids and not text.

    Examples:
        >>> module = jaxbart.nn.EncoderDecoder(tiny, rngs=nnx.Rngs(0))
        >>> [result] = from_module(module).generate([[5, 6, 7]], max_new_tokens=4)
        >>> len(result.tokens)
        4
    """
    from jaxbart.nn.models import check_model  # Late, since Flax is slow to import.

    check_model(module)
    if like is None:
        return _without_tokenizer(module, module.config)
    require(isinstance(like, Model), "like", like, "a Model")
    if module.config.vocab_size < like.config.vocab_size:
        raise JaxbartError(
            f"The module has {module.config.vocab_size:,} token ids, and `like` has "
            f"{like.config.vocab_size:,}; build it with that vocab_size."
        )
    weights: Any = module
    settings = replace(like._runtime.settings, config=module.config)
    return Model(Runtime(Checkpoint(weights, settings, like._runtime.optional_tokenizer)))


def from_config(config: Config, *, seed: int = 0) -> "Model":
    """A `Model` with random weights. It takes token ids, starts from id 0, and has no EOS.

    Args:
        config: the architecture.
        seed: for the weights.

    Examples:
        >>> [result] = from_config(tiny).generate([[5, 6, 7]], max_new_tokens=4)
        >>> len(result.tokens), result.finish_reason
        (4, 'length')
    """
    require(isinstance(config, Config), "config", config, "a jaxbart.Config")
    require_integer("seed", seed, 0, 2**32 - 1)
    return _without_tokenizer(init(config, jax.random.key(seed)), config)


def _without_tokenizer(weights: Any, config: Config) -> "Model":
    settings = Settings(config, options={"decoder_start_token_id": 0})
    return Model(Runtime(Checkpoint(weights, settings, None)))


class Model:
    """A checkpoint's weights, tokenizer and default options. Get one from `jaxbart.load`.

    Each task gives one result for each input, in order, and checks all inputs before any runs.
    Threads may share a model, and then share its batches. The tasks have
    [some settings in common](../api.md#settings-of-every-task).

    Examples:
        >>> model = jaxbart.load("google-t5/t5-small")
        >>> [x.text for x in model.translate(["The house is small."], target_language="de")]
        ['Das Haus ist klein.']
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @property
    def config(self) -> Config:
        """The architecture.

        Examples:
            >>> jaxbart.load("google-t5/t5-small").config.norm_type
            'rms'
        """
        return self._runtime.config

    @property
    def params(self) -> Params:
        """The weights, for the pure functions of `jaxbart.functional` and `jaxbart.training`.

        They are a dictionary of arrays. If layers were replaced, they are a copy of the module,
        since a dictionary cannot hold layers. In int8, a weight stands for its `values * scale`.

        Examples:
            >>> jaxbart.from_config(tiny).params["embedding"]["weight"].shape
            (16, 8)
        """
        return self._runtime.params

    @property
    def inference_weights(self) -> Any:
        """The weights as `generate` reads them, to pass to `generate_tokens` in place of `params`.

        On a CPU, float32 weights that float16 holds exactly are stored so, which makes decoding
        faster and changes no result. To train or to change weights, use `params` or `module`.

        Examples:
            >>> model = jaxbart.from_config(tiny)
            >>> ids, options = jnp.array([[5, 6, 7]]), model.options(max_new_tokens=4)
            >>> generate_tokens(model.inference_weights, ids, options=options).lengths.tolist()
            [[4]]
        """
        return self._runtime.weights.current()

    @property
    def module(self) -> "Transformer":
        """The Flax module. Changes to its weights and layers show in every task, and in `save`.

        Examples:
            >>> jaxbart.from_config(tiny).module.decoder.layers[0].self_attention.heads
            2
        """
        return self._runtime.weights.module

    @property
    def tokenizer(self) -> Tokenizer:
        """The checkpoint's tokenizer.

        It has `encode(text, add_special_tokens=True)`, `decode(ids)`, `chat_ids(messages)`,
        `with_special_tokens()` and `languages`.

        Examples:
            >>> tokenizer = jaxbart.load("google-t5/t5-small").tokenizer
            >>> tokenizer.decode(tokenizer.encode("The house is small."))
            'The house is small.'
        """
        return self._runtime.tokenizer

    def tokenize(
        self,
        text: Source,
        *,
        long: Long = "error",
        name: str = "The text",
        special_tokens: bool = False,
    ) -> list[int]:
        """The token ids of an input, with its special tokens, checked against the model.

        Args:
            text: a text, or a list of ids.
            long: for an input over the maximum length: "error" or "truncate".
            name: what errors and warnings call the input.
            special_tokens: read a literal `</s>` or the like as that token, and not as text.

        Examples:
            >>> jaxbart.load("google-t5/t5-small").tokenize("The house is small.")
            [37, 629, 19, 422, 5, 1]
        """
        require_choice("long", long, CUT_OR_REFUSE)
        runtime, _ = self._split({"special_tokens": special_tokens})
        if self.config.has_encoder:
            return source_parts(runtime, text, name, long)[0]
        return prompt_ids(runtime, text, name, long, runtime.window)

    def tokenize_batch(
        self, texts: Iterable[Source], *, length: int | None = None, **settings: Any
    ) -> tuple[Int[np.ndarray, "text token"], Bool[np.ndarray, "text token"]]:
        """Rows of ids, padded on the right, and the mask that is false at their padding.

        Args:
            texts: texts, or lists of ids.
            length: of each row; by default the longest input's. Each length compiles anew.
            **settings: `long` and `special_tokens`, as for `tokenize`.

        Examples:
            >>> ids, mask = jaxbart.from_config(tiny).tokenize_batch([[5, 6], [7]], length=3)
            >>> ids.tolist(), mask.sum(-1).tolist()
            ([[5, 6, 0], [7, 0, 0]], [2, 1])
        """
        texts = [texts] if isinstance(texts, str) else texts
        rows = [self.tokenize(x, name=f"texts[{i}]", **settings) for i, x in enumerate(texts)]
        longest = max(map(len, rows), default=0)
        length = longest if length is None else length
        require_integer("length", length, longest, self._runtime.window)
        mask = np.arange(length) < np.array(list(map(len, rows)))[:, None]
        pad_id = self._runtime.settings.options.get("pad_token_id") or 0
        ids = np.full(mask.shape, max(pad_id, 0), np.int32)
        ids[mask] = list(itertools.chain(*rows))
        return ids, mask

    def options(
        self, *, task: str | None = None, **options: Unpack[arguments.DecodingArguments]
    ) -> Options:
        """The `decoding.Options` that `generate` would use with these arguments.

        Args:
            task: an entry of the checkpoint's `task_specific_params`, which overrides its defaults.
            **options: [decoding options](../decoding.md), which override both.

        Examples:
            >>> jaxbart.load("google-t5/t5-small").options(task="summarization").num_beams
            4
        """
        return options_for(self._runtime, task, options)

    def generate(
        self, texts: str | Iterable[Source], **options: Unpack[arguments.GenerateArguments]
    ) -> list[Result]:
        """Generate an output for each input. A decoder-only model continues its input.

        Args:
            texts: one text, or several inputs, each of which is a text or a list of token ids.
            **options: [decoding options](../decoding.md) such as `num_beams`, and the
                [settings for generation](../api.md#settings-for-generation).

        Examples:
            >>> model = jaxbart.load("google-t5/t5-small")
            >>> [result] = model.generate(["The house is small."], task="translation_en_to_de")
            >>> result.text, result.finish_reason
            ('Das Haus ist klein.', 'eos')
        """
        check_one_for_each(texts, options.get("per_input"))
        runtime, settings = self._split(options)
        return run_all(generation_task(runtime, **settings), texts)

    def summarize(
        self, texts: str | Iterable[Source], **options: Unpack[arguments.SummarizeArguments]
    ) -> list[Result]:
        """`generate`, with `task="summarization"` and `long="chunk"` as defaults.

        Args:
            texts: one text, or several inputs. They may be [of any length](../documents.md).
            **options: those of `generate`, and `merge`. By default the summaries of a long text's
                parts are joined. With a maximum length, or with `merge="summary"`, they are
                summarised in turn into one.

        Examples:
            >>> model = jaxbart.load("google-t5/t5-small")
            >>> text = "The old mill reopens in April. Volunteers spent years repairing it."
            >>> model.summarize(text, min_length=0, max_new_tokens=12)[0].text
            'the old mill reopens in April. volunteers'
        """
        settings: Any = {"task": SUMMARIES, "long": "chunk", **options}
        return self.generate(texts, **settings)

    def translate(
        self, texts: str | Iterable[str], **options: Unpack[arguments.TranslateArguments]
    ) -> list[Result]:
        """Translate each text sentence by sentence, and keep its layout, markup and placeholders.

        Args:
            texts: one text or several. A blank text comes back as it is.
            **options: those of `generate` but `task` and `long`, and the ones below.

        Other Parameters:
            source_language (str): a code such as "en", needed only if the model knows several.
            target_language (str): the same for the output.
            glossary (Mapping[str, str]): terms, and the translations that they must have.
            protect (bool): copy placeholders, addresses and markup unchanged; true by default.

        Examples:
            >>> model = jaxbart.load("google-t5/t5-small")
            >>> model.translate("The house is small.", target_language="de")[0].text
            'Das Haus ist klein.'
        """
        check_one_for_each(texts, options.get("per_input"))
        runtime, settings = self._split(options)
        return run_all(translation_task(runtime, **settings), texts)

    @arguments.documents_settings
    def transcribe(
        self, audio: "Sound | Iterable[Sound]", **settings: Unpack[arguments.TranscribeArguments]
    ) -> list[Transcript]:
        """Write down [speech](../speech.md), of any length.

        Args:
            audio: one recording or several. Each is an audio or video file, an array of samples at
                16 kHz, or a pair of samples and their rate.
            **settings: the ones below.

        Examples:
            >>> import numpy as np
            >>> whisper = jaxbart.load("openai/whisper-tiny")
            >>> [silence] = whisper.transcribe([np.zeros(32_000)])
            >>> silence.text, silence.duration
            ('', 2.0)
        """
        from jaxbart.tasks.transcribe import Transcriber  # Late, since few models hear.

        has_rate = isinstance(audio, tuple) and len(audio) == 2 and is_integer(audio[1])
        is_one = has_rate or any(hasattr(audio, x) for x in ("__fspath__", "__array__", "seek"))
        return run_all(
            Transcriber(self._runtime, **settings), [audio] if is_one else audio, "audio"
        )

    def iter_generate(
        self, texts: str | Iterable[Source], **options: Unpack[arguments.GenerateArguments]
    ) -> Iterator[Result]:
        """`generate`, giving results as they become ready and reading only a few batches ahead.

        Args:
            texts: any iterable of inputs. An iterator is read by another thread, so that waiting
                for it holds back no result. Make any SQLite connection inside the iterator.
            **options: those of `generate`.

        Examples:
            >>> model, texts = jaxbart.load("google-t5/t5-small"), iter(["The house is small."])
            >>> next(model.iter_generate(texts, task="translation_en_to_de")).text
            'Das Haus ist klein.'
        """
        check_one_for_each(texts, options.get("per_input"))
        runtime, settings = self._split(options)
        task = generation_task(runtime, **settings)
        if isinstance(texts, Collection) or not isinstance(texts, Iterable):
            return task.run(prepared(task, texts))
        return itertools.chain.from_iterable(
            task.run(task.prepare(text, f"texts[{index}]") for index, text in burst)
            for burst in in_bursts(enumerate(texts))
        )

    def stream(self, text: Source, **options: Unpack[arguments.GenerateArguments]) -> Iterator[str]:
        """Yield the pieces of one output as they are generated, greedily or by sampling.

        Args:
            text: one text or list of token ids.
            **options: those of `generate`.

        Examples:
            >>> model = jaxbart.load("google-t5/t5-small")
            >>> "".join(model.stream("translate English to German: The house is small."))
            'Das Haus ist klein.'
        """
        runtime, settings = self._split(options)
        generation: Any = streaming_task(runtime, **settings)
        return generation.stream(generation.prepare(text, "The text"))

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        *,
        template_variables: Mapping[str, Any] | None = None,
        **options: Unpack[arguments.GenerateArguments],
    ) -> list[Result]:
        """The assistant's reply to each conversation, through the checkpoint's chat template.

        Args:
            messages: one conversation, which is a list of messages, or several conversations.
            template_variables: further values that the template reads, such as `enable_thinking`.
            **options: those of `generate`. With no maximum length, a reply may have 512 tokens.

        Examples:
            >>> model = jaxbart.load("HuggingFaceTB/SmolLM2-135M-Instruct")
            >>> messages = [{"role": "user", "content": "What is the capital of France?"}]
            >>> model.chat(messages, max_new_tokens=7)[0].text
            'The capital of France is Paris.'
        """
        runtime, settings = self._split(options)
        return replies(runtime, messages, template_variables, settings)

    def stream_chat(
        self,
        messages: Conversation,
        *,
        template_variables: Mapping[str, Any] | None = None,
        **options: Unpack[arguments.GenerateArguments],
    ) -> Iterator[str]:
        """Yield the pieces of the reply to one conversation as they are generated.

        Args:
            messages: the conversation.
            template_variables: as for `chat`.
            **options: as for `chat`.

        Examples:
            >>> model = jaxbart.load("HuggingFaceTB/SmolLM2-135M-Instruct")
            >>> messages = [{"role": "user", "content": "What is the capital of France?"}]
            >>> "".join(model.stream_chat(messages, max_new_tokens=7))
            'The capital of France is Paris.'
        """
        runtime, settings = self._split(options)
        prompt = chat_prompt(runtime, messages, "messages", template_variables)
        limited: Any = {**options, **reply_limit(runtime, prompt, settings)}
        return self.stream(prompt, **limited)

    @arguments.documents_settings
    def fill_mask(
        self, texts: str | Iterable[str], **settings: Unpack[arguments.FillMaskArguments]
    ) -> list[Filling]:
        """Fill each `<mask>`: with a token if the model is an encoder, and with a span by BART.

        Args:
            texts: one text or several, each with at least one `<mask>` or `[MASK]`.
            **settings: the ones below.

        Examples:
            >>> model = jaxbart.load("distilbert/distilbert-base-uncased")
            >>> model.fill_mask("Paris is the <mask> of France.")[0].text
            'Paris is the capital of France.'
        """
        return run_all(self._task(MaskFiller, settings), texts)

    @arguments.documents_settings
    def classify(
        self, texts: str | Iterable[Source | Pair], **settings: Unpack[arguments.ClassifyArguments]
    ) -> list[Classification]:
        """Label each text or pair of texts, with the model's own labels or with yours.

        Args:
            texts: one text, or several inputs: texts, lists of token ids, or pairs of texts.
            **settings: the ones below.

        Examples:
            >>> model = jaxbart.load("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
            >>> [result.label for result in model.classify(["A fine film.", "Dull."])]
            ['POSITIVE', 'NEGATIVE']
        """
        return run_all(self._task(Classifier, settings), texts)

    @arguments.documents_settings
    def answer(
        self, pairs: Iterable[tuple[str, str]], **settings: Unpack[arguments.AnswerArguments]
    ) -> list[Answer]:
        """For each question, find the span of its context that answers it.

        Args:
            pairs: each is `(question, context)`. A long context is read in overlapping windows.
            **settings: the ones below.

        Examples:
            >>> model = jaxbart.load("distilbert/distilbert-base-cased-distilled-squad")
            >>> [found] = model.answer([("When does it open?", "The mill opens in April.")])
            >>> found.answer, found.start, found.end
            ('April', 18, 23)
        """
        return run_all(self._task(Answerer, settings), pairs, "pairs")

    @arguments.documents_settings
    def tag(
        self, texts: str | Iterable[str], **settings: Unpack[arguments.TagArguments]
    ) -> list[Tagging]:
        """Find the entities in each text, with their labels and character offsets.

        Args:
            texts: one text or several. A long text is read in overlapping windows.
            **settings: the ones below.

        Examples:
            >>> [found] = jaxbart.load("dslim/bert-base-NER").tag("Ada Smith lives in Paris.")
            >>> [(entity.text, entity.label) for entity in found.entities]
            [('Ada Smith', 'PER'), ('Paris', 'LOC')]
        """
        return run_all(self._task(Tagger, settings), texts)

    @arguments.documents_settings
    def embed(
        self, texts: str | Iterable[Source], **settings: Unpack[arguments.EmbedArguments]
    ) -> Float[np.ndarray, "text width"]:
        """A vector for each text, pooled from its final hidden states.

        If sentence-transformers saved the checkpoint, its own settings are the defaults.

        Args:
            texts: one text, or several inputs, each of which is a text or a list of token ids.
            **settings: the ones below.

        Examples:
            >>> model = jaxbart.load("sentence-transformers/all-MiniLM-L6-v2")
            >>> model.embed(["The mill opens.", "Flour is sold."]).shape
            (2, 384)
        """
        embedder = self._task(Embedder, settings)
        return np.array(run_all(embedder, texts), np.float32).reshape(-1, embedder.width)

    @arguments.documents_settings
    def score(
        self, texts: str | Iterable[Source | Pair], **settings: Unpack[arguments.ScoreArguments]
    ) -> list[Likelihood]:
        """The log-likelihood of each text, or of the target in each `(source, target)`.

        Args:
            texts: texts or pairs. A list of token ids may stand for any text.
            **settings: the ones below, and the languages as for `translate`.

        Examples:
            >>> model = jaxbart.load("google-t5/t5-small")
            >>> pairs = [("Thank you.", "Danke."), ("Thank you.", "Haus.")]
            >>> right, wrong = model.score(pairs, task="translation_en_to_de")
            >>> right.score > wrong.score
            True
        """
        return run_all(self._task(Scorer, settings), texts)

    def trace(
        self,
        text: str,
        target: str | None = None,
        *,
        candidates: int = 5,
        **options: Unpack[arguments.GenerateArguments],
    ) -> Trace:
        """Record the attention weights, the hidden states and each step's likeliest tokens.

        Args:
            text: the input.
            target: the output to follow. Without one, the model generates it.
            candidates: how many of the likeliest tokens to keep at each step.
            **options: those of `generate`. With a target, only `task`.

        Examples:
            >>> found = jaxbart.load("google-t5/t5-small").trace("Thank you.", "Danke.")
            >>> found.attention["encoder"].shape  # Layers, heads, queries, keys.
            (6, 8, 4, 4)
        """
        runtime, settings = self._split(options)
        return trace(runtime, text, target, candidates, settings)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a checkpoint for `load`, and for `transformers` if it has the architecture.

        It has the float32 weights, with any changes made through `module`. If layers were replaced,
        `load` needs a `module` that has them.

        Args:
            folder: a new folder.

        Examples:
            >>> jaxbart.from_config(tiny).save("tiny-model")
            >>> jaxbart.load("tiny-model").config.d_model
            8
        """
        model = self._runtime.weights.current()
        if model.precision == "int8" or (model.has_stock_layers and model.precision != "float32"):
            raise JaxbartError("Only float32 weights are saved; load the model in float32.")
        save_model(Path(folder), self._runtime.checkpoint)

    def _split(self, given: Mapping[str, Any]) -> tuple[Runtime, dict[str, Any]]:
        """The runtime that `special_tokens` asks for, and the other settings."""
        settings = dict(given)
        wanted = settings.pop("special_tokens", False)
        require(isinstance(wanted, bool), "special_tokens", wanted, "true or false")
        return self._runtime.with_special_tokens() if wanted else self._runtime, settings

    def _task[T](self, kind: Callable[..., T], settings: Mapping[str, Any]) -> T:
        runtime, own = self._split(settings)
        return kind(runtime, **own)
