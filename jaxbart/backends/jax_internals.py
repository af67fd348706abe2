"""The private names of JAX that jaxbart uses, to be checked whenever JAX's upper bound is raised.

`jax.extend` has three of them, but importing it imports Pallas, which would slow every start.
"""

from jax._src.config import persistent_cache_min_compile_time_secs, trace_context  # isort: skip
from jax._src.compiler import get_compile_options
from jax._src.core import Primitive
from jax._src.interpreters.partial_eval import partial_eval_jaxpr_custom_rules as checkpoint_rules
from jax._src.util import register_cache
from jaxlib.xla_client import execution_stream_id

__all__ = [
    "Primitive",
    "checkpoint_rules",
    "execution_stream_id",
    "get_compile_options",
    "persistent_cache_min_compile_time_secs",
    "register_cache",
    "trace_context",
]
