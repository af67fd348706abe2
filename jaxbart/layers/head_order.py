"""The order of rows that lets tensor sharding cut a fused attention weight by head.

A fused weight is stored as all queries, then all keys, then all values. A device holds one
contiguous share of the rows, and needs the query, key and value of its own heads. So on the
devices the rows are interleaved; with two devices, `Q1 Q2 K1 K2 V1 V2` becomes `Q1 K1 V1 Q2 K2 V2`.
Checkpoints and `model.params` always have the stored order.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxbart.layers.attention import CrossAttention, SelfAttention, split_fused
from jaxbart.layers.basic import Linear
from jaxbart.layers.transformer import Transformer
from jaxbart.sharding import TENSOR, Layout, put

_STOCK_PLACE = re.compile(r"(en|de)coder\.layers\.\d+\.(self|cross)_attention")
# The path may follow a prefix such as Adam's `0.mu.`. Of LoRA's matrices, only `up` has the rows.
_FUSED_ARRAY = re.compile(rf"\b({_STOCK_PLACE.pattern}\.\w*key_value)\.(weight|bias|up)\b")
_dotted = partial(jax.tree_util.keystr, simple=True, separator=".")


@dataclass(frozen=True)
class HeadOrder:
    """Which weights are interleaved, and how.

    Attributes:
        shards: how many devices share each layer.
        weights: for each fused linear layer, its dotted path and the rows in each of its parts.
    """

    shards: int = 1
    weights: tuple[tuple[str, tuple[int, ...]], ...] = ()

    @staticmethod
    def of(model: Transformer, shards: int) -> "HeadOrder":
        weights = []
        for path, layer, linear in _fused_layers(model.as_layers(), shards):
            heads, rows = layer.fused_heads, len(jax.tree.leaves(linear.params["weight"])[0])
            weights.append((path, tuple(rows * count // sum(heads) for count in heads)))
        return HeadOrder(shards, tuple(weights))

    def interleave[Tree](self, tree: Tree) -> Tree:
        """Reorder the rows of a model, or of its adapters, gradients or optimiser's state."""
        return self._reorder(tree, undo=False)

    def restore[Tree](self, tree: Tree) -> Tree:
        """The inverse of `interleave`."""
        return self._reorder(tree, undo=True)

    def mark(self, model: Transformer) -> Transformer:
        """Tell the layers of an interleaved model how to read it. This changes `model`."""
        for path, _ in self.weights:
            side, _, index, name, _ = path.split(".")
            getattr(getattr(model, side).layers[int(index)], name).shards = self.shards
        return model

    def _reorder[Tree](self, tree: Tree, *, undo: bool) -> Tree:
        parts_by_path = dict(self.weights)

        def reorder(key_path: Any, array: Any) -> Any:
            found = _FUSED_ARRAY.search(_dotted(key_path).replace("-", "."))
            parts = found and parts_by_path.get(found[1])
            if not parts or np.shape(array)[:1] != (sum(parts),):
                return array
            if isinstance(array, jax.Array) and len(array.devices()) > 1:
                move = jax.jit(_take_rows, static_argnums=(1, 2, 3), out_shardings=array.sharding)
                return move(array, parts, self.shards, undo)
            return _take_rows(np.asarray(array), parts, self.shards, undo)

        return jax.tree.map_with_path(reorder, tree) if self.weights else tree


def place(model: Transformer, layout: Layout) -> Transformer:
    """A copy of a model on the devices of `layout`, ready to be called."""
    order = HeadOrder.of(model, layout.mesh.shape[TENSOR])
    return order.mark(jax.tree.map(put, order.interleave(model), layout.shardings(model)))


def _take_rows(array: Any, parts: tuple[int, ...], shards: int, undo: bool) -> Any:
    places = np.concatenate(split_fused(np.arange(sum(parts)), parts, shards))
    return array[places if undo else np.argsort(places)]


def _fused_layers(model: Transformer, shards: int) -> Iterator[tuple[str, Any, Linear]]:
    """The fused layers whose rows no user's code reads, and whose heads divide among devices."""

    def is_attention(node: Any) -> bool:
        return isinstance(node, SelfAttention | CrossAttention)

    for key_path, layer in jax.tree.leaves_with_path(model, is_attention) if shards > 1 else ():
        if is_attention(layer) and layer.key_value_heads % shards == 0:
            name = "query_key_value" if isinstance(layer, SelfAttention) else "key_value"
            linear, path = getattr(layer, name), _dotted(key_path)
            if isinstance(linear, Linear) and _STOCK_PLACE.fullmatch(path):
                yield f"{path}.{name}", layer, linear
