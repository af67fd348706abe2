"""A family of checkpoints as two reversible tables: its settings' names, and its tensors'."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import jax
import numpy as np

from jaxbart.config import CONVOLUTION_WIDTH, MOST_LABELS, Config, Head, Precision
from jaxbart.errors import JaxbartError, require, require_integer
from jaxbart.functional.params import parameter_shapes

# Our module or parameter, with {n} for a layer's number -> their module, or several to be joined.
Names = Mapping[str, str | tuple[str, ...]]

_SAME_ACTIVATION = {"gelu_python": "gelu", "gelu_fast": "gelu_new", "gelu_pytorch_tanh": "gelu_new"}
# The second key is ours. `transformers` sees for itself that two embeddings differ.
_TYING_KEYS = ("tie_word_embeddings", "share_embeddings")
# The end of a class's name, which tells its head.
_CLASS_ENDING = re.compile(r"(For[A-Z]\w*|(LMHead|Encoder|Decoder)?Model)$")


@dataclass(frozen=True)
class Stored:
    """How a file holds one parameter of `shape`.

    Attributes:
        names: the tensors that are joined along their first axis.
        shares: their relative numbers of rows, if those differ, as with grouped queries.
        half: 0 or 1, if the parameter is only that half of its tensor.
        is_weight: whether it takes the precision that was asked for.
        skipped_rows: those at the start of the tensor that are never read.
        offset: is added to the tensor.
        is_convolution: the tensor is `[out, in, frame]`, where we have the frames side by side.
        unstored: those of `names` that no file has, and which are zeros.
    """

    names: tuple[str, ...]
    shape: tuple[int, ...]
    shares: tuple[int, ...] = ()
    half: int | None = None
    is_weight: bool = False
    is_transposed: bool = False
    zero_if_absent: bool = False
    skipped_rows: int = 0
    offset: float = 0.0
    is_convolution: bool = False
    unstored: tuple[str, ...] = ()

    def file_shape(self, name: str) -> tuple[int, ...]:
        if self.is_convolution:
            return self.shape[0], self.shape[1] // CONVOLUTION_WIDTH, CONVOLUTION_WIDTH
        rows = self._rows(name) * (1 if self.half is None else 2) + self.skipped_rows
        shape = (rows, *self.shape[1:])
        return shape[::-1] if self.is_transposed else shape

    def bytes_in(self, precision: Precision) -> int:
        width = {"int8": 1, "bfloat16": 2}.get(precision, 4) if self.is_weight else 4
        return math.prod(self.shape) * width + (4 * self.shape[0] if width == 1 else 0)

    def from_file(self, name: str, tensor: np.ndarray) -> np.ndarray:
        part = self._view(name, tensor)
        part = part.swapaxes(1, 2).reshape(self.shape) if self.is_convolution else part
        return part + np.float32(self.offset) if self.offset else part

    def to_file(self, parameter: np.ndarray, tensors: dict[str, np.ndarray]) -> None:
        """Put `parameter` into `tensors`, which may already hold the other half of its tensor."""
        ends = np.cumsum([self._rows(name) for name in self.names])
        parameter = parameter - self.offset if self.offset else parameter
        for name, part in zip(self.names, np.split(parameter, ends[:-1]), strict=True):
            if name in self.unstored:
                continue
            if self.is_convolution:
                part = part.reshape(len(part), CONVOLUTION_WIDTH, -1).swapaxes(1, 2)
            if self.half is None and not self.skipped_rows:  # Large tensors are not copied.
                part = part[None] if self.zero_if_absent else part  # BART's has a batch axis.
                tensors[name] = np.ascontiguousarray(part.T if self.is_transposed else part)
            else:
                whole = tensors.setdefault(name, np.zeros(self.file_shape(name), part.dtype))
                self._view(name, whole)[:] = part

    def _rows(self, name: str) -> int:
        shares = self.shares or (1,) * len(self.names)
        return self.shape[0] * shares[self.names.index(name)] // sum(shares)

    def _view(self, name: str, tensor: np.ndarray) -> np.ndarray:
        """The rows of a file's tensor that belong to the parameter."""
        tensor, rows = tensor.reshape(self.file_shape(name)), self._rows(name)
        start = self.skipped_rows + rows * (self.half or 0)
        return (tensor.T if self.is_transposed else tensor)[start : start + rows]


@dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    """How one `model_type` of `transformers` stores a model.

    Attributes:
        architectures: each class that loads, and its head. The first with a head is written.
        traits: the config fields that the family fixes.
        settings: config field -> (the key in config.json, its default there).
        assumed: keys of config.json that may hold no other value.
        token_ids: the decoding options that the family's config class defaults to.
        prefix: what classes with a head put before the names of `body`.
        body, heads: where the tensors are. A name that ends in ! is whole; others are modules.
        halves: two of our linear layers, which are the first and second half of one of theirs.
        side_embeddings: the encoder's and the decoder's own names for the embedding.
        output: the name of the matrix that scores tokens, which may be tied to the embedding.
        bias_copies: the name of that matrix's bias -> its second name, if it has two.
        always_ties: whether `transformers` ties what a file lacks, whatever config.json says.
        ignored: a pattern for tensors that may be left unused, such as the pretraining head's.
        unstored: a pattern for tensors that we have and `transformers` lacks.
        speech_keys: those of generation_config.json that are for transcribing, and not options.
        position_offset: rows at the start of the position table that are never read.
        default_labels: how many a classifier has if config.json does not say.
        transposed: whether the layers' weights are stored [in, out].
        norm_offset: what `transformers` adds to a norm's stored scale, as in Gemma's 1 + w.
    """

    model_type: str
    architectures: Mapping[str, Head]
    traits: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, tuple[str, Any]] = field(default_factory=dict)
    assumed: Mapping[str, Any] = field(default_factory=dict)
    token_ids: Mapping[str, int] = field(default_factory=dict)
    prefix: str = ""
    body: Names = field(default_factory=dict)
    heads: Mapping[Head, Names] = field(default_factory=dict)
    halves: tuple[str, ...] = ()
    side_embeddings: tuple[str, ...] = ()
    output: str = "lm_head.weight"
    bias_copies: Mapping[str, str] = field(default_factory=dict)
    always_ties: bool = False
    ignored: str = ""
    unstored: str = ""
    speech_keys: tuple[str, ...] = ()
    position_offset: int = 0
    default_labels: int = 2
    transposed: bool = False
    norm_offset: float = 0.0

    @property
    def embedding(self) -> str:
        return f"{self.body['embedding']}.weight"

    @property
    def tied_groups(self) -> list[tuple[str, ...]]:
        """The names of each tensor that has several. A file needs only one of them."""
        return [(self.embedding, *self.side_embeddings, self.output), *self.bias_copies.items()]

    def untied_copies(self, config: Config, prefix: str) -> dict[str, str]:
        """Name -> original, for the copies that `transformers` needs if it is told not to tie."""
        if config.tie_word_embeddings or self.always_ties:
            return {}
        sharing = self.side_embeddings if config.share_embeddings else self.side_embeddings[1:]
        copies = {prefix + name: prefix + self.embedding for name in sharing}
        biases = self.bias_copies.items() if config.scores_tokens else ()
        return copies | {copy: original for original, copy in biases}

    def read_config(self, stored: Mapping[str, Any]) -> Config:
        for key, value in self.assumed.items():
            require(stored.get(key, value) == value, key, stored.get(key), repr(value))
        head, labels = self.head_of(stored), tuple[str, ...]()
        if head in ("classifier", "tokens"):
            labels = _labels(stored, self.default_labels)
        settings = {**self.traits, **self.read_settings(stored)}
        if (activation := str(settings["activation_function"])) in _SAME_ACTIVATION:
            settings["activation_function"] = _SAME_ACTIVATION[activation]
        if head == "none" and settings.get("encoder_layers") != 0:
            settings["decoder_layers"] = 0
        return Config(**settings, head=head, labels=labels)

    def read_settings(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        settings = {ours: stored.get(*theirs) for ours, theirs in self.settings.items()}
        heads = next((name for name in settings if name.endswith("attention_heads")), None)
        if heads and "num_attention_heads" in stored:  # Each family prefers this name for them.
            key, _ = self.settings[heads]
            same = [ours for ours, (theirs, _) in self.settings.items() if theirs == key]
            settings |= dict.fromkeys(same, stored["num_attention_heads"])
        return {key: stored.get(key, True) for key in _TYING_KEYS} | settings

    def check_head(self, stored: Mapping[str, Any], config: Config) -> None:
        """Refuse keys that only a head reads. Only the tensors show whether there is one."""

    def write_config(self, config: Config) -> dict[str, Any]:
        """The nearest config.json. Only reading it back tells whether the family fits."""
        stored = {
            "model_type": self.model_type,
            "architectures": self.classes_with(config.head)[:1],
        }
        # Reversed, so that the first of the fields that share a key is the one written.
        settings = {
            key: getattr(config, ours) for ours, (key, _) in reversed([*self.settings.items()])
        }
        settings |= {key: False for key in _TYING_KEYS if not getattr(config, key)}
        if config.labels:
            settings["id2label"] = {str(index): label for index, label in enumerate(config.labels)}
            settings["label2id"] = {label: index for index, label in enumerate(config.labels)}
        return stored | dict(sorted(settings.items()))

    def further_files(self, config: Config) -> dict[str, dict[str, Any]]:
        """JSON files by name, which only `transformers` reads."""
        return {}

    def with_token_ids(self, stored: dict[str, Any], ids: Mapping[str, Any]) -> dict[str, Any]:
        """A config.json that also names the start, end and padding tokens."""
        return {**stored, **ids}

    def classes_with(self, head: Head) -> list[str]:
        return [name for name, found in self.architectures.items() if found == head]

    def stored_names(self, config: Config) -> set[str]:
        return {name for stored in jax.tree.leaves(self.layout(config)) for name in stored.names}

    def layout(self, config: Config, prefix: str = "") -> dict[str, Any]:
        """The tree of `functional.params.Params`, with a `Stored` at each leaf."""

        def place(key_path: Any, leaf: jax.ShapeDtypeStruct) -> Stored:
            path = jax.tree_util.keystr(key_path, simple=True, separator=".")
            names = self.tensor_names(path, config, prefix)
            is_matrix = path.endswith(".weight") and not path.startswith("head.")
            module, shares = path.split(".")[-2], tuple[int, ...]()
            if module == "query_key_value" and len(names) == 3:
                stack = config.stack(key_path[0].key)
                shares = (stack.heads, stack.key_value_heads, stack.key_value_heads)
            return Stored(
                names,
                leaf.shape,
                shares=shares,
                half=self.halves.index(module) if module in self.halves else None,
                is_weight=is_matrix,
                is_transposed=self.transposed and is_matrix and ".layers." in path,
                zero_if_absent=names == ("final_logits_bias",),
                skipped_rows=self.position_offset if path.endswith(".positions") else 0,
                offset=self.norm_offset if path.endswith("norm.scale") else 0.0,
                is_convolution=is_matrix and path.startswith("front_end.conv"),
                unstored=tuple(name for name in names if re.fullmatch(self.unstored, name)),
            )

        return jax.tree.map_with_path(place, parameter_shapes(config))

    def tensor_names(self, path: str, config: Config, prefix: str) -> tuple[str, ...]:
        if path == "source_embedding.weight":
            return (prefix + self.side_embeddings[0],)
        if path == "output.weight":
            return (self.output,)
        number = re.search(r"\d+", path)
        path = "embedding.bias" if path == "output.bias" else re.sub(r"\d+", "{n}", path)
        module, _, leaf = path.rpartition(".")
        ending = ".bias" if leaf == "bias" else ".weight"
        places = [(self.heads.get(config.head, {}), ""), (self.body, prefix)]
        found, start = next((t[key], s) for key in (path, module) for t, s in places if key in t)
        names = (start + name.format(n=number and number[0]) for name in _as_tuple(found))
        return tuple(name[:-1] if name.endswith("!") else name + ending for name in names)

    def head_of(self, stored: Mapping[str, Any]) -> Head:
        """Checkpoints often name another family's class, as Google's mT5 does with T5's."""
        classes = stored.get("architectures") or list(self.architectures)
        name = str(classes[0] if isinstance(classes, list) else classes)
        heads = {_class_ending(known): head for known, head in self.architectures.items()}
        if _class_ending(name) not in heads:
            raise JaxbartError(
                f"jaxbart has no head for {name}. Of this family it loads "
                f"{', '.join(self.architectures)}; if one of those fits, put it in architectures."
            )
        return heads[_class_ending(name)]


class _Native(Family):
    """Our own names, for a model that no class of `transformers` can hold."""

    @property
    def tied_groups(self) -> list[tuple[str, ...]]:
        return []

    def read_config(self, stored: Mapping[str, Any]) -> Config:
        return Config(**{x.name: stored[x.name] for x in fields(Config) if x.name in stored})

    def write_config(self, config: Config) -> dict[str, Any]:
        return {"model_type": self.model_type} | asdict(config)

    def tensor_names(self, path: str, config: Config, prefix: str) -> tuple[str, ...]:
        return (path,)


NATIVE = _Native(model_type="jaxbart", architectures={})


def in_layer(ours: str, theirs: str, names: Names) -> Names:
    """`names`, which are relative to a layer, for each layer of one stack."""
    return {
        f"{ours}.layers.{{n}}.{part}": tuple(f"{theirs}.{{n}}.{name}" for name in _as_tuple(found))
        for part, found in names.items()
    }


def _class_ending(name: str) -> str:
    return found[0] if (found := _CLASS_ENDING.search(name)) else name


def _as_tuple(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


def _labels(stored: Mapping[str, Any], default_count: int) -> tuple[str, ...]:
    if not (named := stored.get("id2label")):
        count = stored.get("num_labels", default_count)
        require_integer("num_labels", count, 1, MOST_LABELS)
        return tuple(f"LABEL_{index}" for index in range(count))
    is_table = isinstance(named, dict) and set(named) == set(map(str, range(len(named))))
    require(is_table, "id2label", named, "an object whose keys count from 0")
    return tuple(str(named[str(index)]) for index in range(len(named)))
