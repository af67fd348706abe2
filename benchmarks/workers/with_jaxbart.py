"""jaxbart through its public calls, with default settings."""

import sys
import warnings
from functools import partial
from typing import Any

from benchmarks.workers.protocol import SHOWN_FEATURES, Output, Run, serve


def load(model: str, precision: Any, threads: int, task: str, release: str | None = None) -> Run:
    """With a `release`, jaxbart is the one in that checkout."""
    del threads  # XLA takes every core that the process may use, which is what the peers get.
    sys.path[:0] = [release] if release else []
    import jaxbart

    if release:  # Up to 1992476, only the command line kept compiled programs.
        from jaxbart.cli.startup import keep_compiled_programs

        keep_compiled_programs()
    warnings.simplefilter("ignore", jaxbart.TruncationWarning)
    # Every turn has the same inputs, which are to be read every time.
    forgetful: Any = {} if release else {"prompt_cache_mb": 0}
    loaded = jaxbart.load(model, precision=precision, **forgetful)
    if task.startswith("jit with "):
        return _in_own_jit(loaded, getattr(loaded, task.removeprefix("jit with ")))
    embed = partial(loaded.embed, long="truncate")

    def run(texts: list[str], _: int | None, options: dict[str, Any]) -> list[Output]:
        if task == "embed":
            return [{"vector": x} for x in embed(texts)[:, :SHOWN_FEATURES].tolist()]
        if task == "classify":
            return [{"label": x.label} for x in loaded.classify(texts)]
        if task == "transcribe":  # Each is a file, and what is said in it.
            return [{"text": x.text} for x in loaded.transcribe([x[0] for x in texts], **options)]
        if task == "chat":
            results = [loaded.chat([{"role": "user", "content": x}], **options)[0] for x in texts]
        elif task == "translate":
            results = loaded.translate(texts, target_language="de", **options)
        else:
            results = loaded.generate(texts, long="truncate", **options)
        return [{"tokens": result.tokens, "text": result.text} for result in results]

    return run


def _in_own_jit(model: Any, params: Any) -> Run:
    import jax
    import numpy as np

    import jaxbart

    generate = jax.jit(
        partial(jaxbart.generate_tokens, config=model.config), static_argnames="options"
    )

    def run(texts: list[str], _: int | None, options: dict[str, Any]) -> list[Output]:
        [ids] = (model.tokenize(text, long="truncate") for text in texts)
        padded = np.pad([ids], ((0, 0), (0, -len(ids) % 128)), constant_values=-1)
        chosen = model.options(**{name: x for name, x in options.items() if name != "drafts"})
        found = generate(params, padded.clip(0), source_mask=padded >= 0, options=chosen)
        tokens = np.asarray(found.tokens)[0, 0, : np.asarray(found.lengths)[0, 0]].tolist()
        return [{"tokens": tokens, "text": model.tokenizer.decode(tokens)}]

    return run


if __name__ == "__main__":
    serve(load)
