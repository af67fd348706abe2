"""Greedy decoding, sampling and beam search for any model that has a step function.

Nothing here imports Flax or a tokenizer.
"""

from jaxbart.decoding.loop import Rows
from jaxbart.decoding.options import Options
from jaxbart.decoding.processors import History
from jaxbart.decoding.sequences import Sequences, generate

__all__ = ["History", "Options", "Rows", "Sequences", "generate"]
