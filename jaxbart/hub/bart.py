"""Where each of our parameters is in a BART checkpoint."""

from dataclasses import dataclass
from typing import Any

from jaxbart.config import Config

# BART numbers its positions from 2, so its tables begin with rows that are never read.
_POSITION_OFFSET = 2

PREFIX = "model."  # Present or not, depending on the class that saved the checkpoint.
IGNORED = frozenset({"encoder.version", "decoder.version"})


@dataclass(frozen=True)
class Stored:
    """A parameter as the tensors `names`, each of `shape`, joined along their first axis."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    is_weight: bool = False  # Only these take the precision that was asked for.
    is_tied: bool = False  # The names are copies of one tensor, and any of them will do.
    zero_if_absent: bool = False
    skipped_rows: int = 0

    @property
    def joined_shape(self) -> tuple[int, ...]:
        parts = 1 if self.is_tied else len(self.names)
        return (parts * (self.shape[0] - self.skipped_rows), *self.shape[1:])


def bart_layout(config: Config) -> dict[str, Any]:
    """The tree of `functional.transformer.Params`, with a `Stored` at each leaf."""
    vocab, width = config.vocab_size, config.d_model
    tied = ("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head")
    return {
        "embedding": {
            "weight": Stored(
                tuple(f"{name}.weight" for name in tied),
                (vocab, width),
                is_weight=True,
                is_tied=True,
            ),
            "bias": Stored(("final_logits_bias",), (vocab,), zero_if_absent=True),
        },
        "encoder": _stack(config, "encoder", config.encoder_layers, config.encoder_ffn_dim),
        "decoder": _stack(config, "decoder", config.decoder_layers, config.decoder_ffn_dim),
    }


def _stack(config: Config, side: str, depth: int, hidden: int) -> dict[str, Any]:
    width = config.d_model
    table = (config.max_position_embeddings + _POSITION_OFFSET, width)
    return {
        "positions": Stored(
            (f"{side}.embed_positions.weight",), table, skipped_rows=_POSITION_OFFSET
        ),
        "embedding_norm": _norm(f"{side}.layernorm_embedding", width),
        "layers": [
            _block(f"{side}.layers.{index}", width, hidden, reads_source=side == "decoder")
            for index in range(depth)
        ],
    }


def _block(layer: str, width: int, hidden: int, reads_source: bool) -> dict[str, Any]:
    def projections(attention: str, *parts: str) -> dict[str, Stored]:
        return _linear([f"{layer}.{attention}.{part}_proj" for part in parts], width, width)

    block = {
        "self_attention": {
            "query_key_value": projections("self_attn", "q", "k", "v"),
            "output": projections("self_attn", "out"),
        },
        "self_attention_norm": _norm(f"{layer}.self_attn_layer_norm", width),
        "feed_forward": {
            "expand": _linear([f"{layer}.fc1"], width, hidden),
            "contract": _linear([f"{layer}.fc2"], hidden, width),
        },
        "feed_forward_norm": _norm(f"{layer}.final_layer_norm", width),
    }
    if reads_source:
        block["cross_attention"] = {
            "query": projections("encoder_attn", "q"),
            "key_value": projections("encoder_attn", "k", "v"),
            "output": projections("encoder_attn", "out"),
        }
        block["cross_attention_norm"] = _norm(f"{layer}.encoder_attn_layer_norm", width)
    return block


def _linear(names: list[str], inputs: int, outputs: int) -> dict[str, Stored]:
    return {
        "weight": Stored(tuple(f"{x}.weight" for x in names), (outputs, inputs), is_weight=True),
        "bias": Stored(tuple(f"{x}.bias" for x in names), (outputs,)),
    }


def _norm(name: str, width: int) -> dict[str, Stored]:
    return {
        "scale": Stored((f"{name}.weight",), (width,)),
        "bias": Stored((f"{name}.bias",), (width,)),
    }
