"""Greedy continuations by llama.cpp, one prompt at a time, each read from its beginning."""

from typing import Any

import llama_cpp
import numpy as np
import tokenizers

from benchmarks.workers.protocol import Output, Run, serve

WINDOW = 2304


def load(model: str, precision: str, threads: int, task: str, **settings: Any) -> Run:
    tokenizer: Any = tokenizers.Tokenizer.from_file(f"{model}/tokenizer.json")
    cores = {"n_threads": threads, "n_threads_batch": threads}
    network = llama_cpp.Llama(
        f"{model}/model.gguf", n_ctx=WINDOW, verbose=False, **cores, **settings
    )

    def continuation(text: str, options: dict[str, Any]) -> Output:
        network.reset()
        unread, tokens = tokenizer.encode(text).ids, list[int]()
        while len(tokens) < options["max_new_tokens"]:  # The rows allow no earlier end.
            network.eval(unread)
            last = llama_cpp.llama_get_logits_ith(network.ctx, -1)
            logits = np.ctypeslib.as_array(last, (network.n_vocab(),))
            logits[network.token_eos()] = -np.inf
            tokens += (unread := [int(logits.argmax())])
        return {"tokens": tokens, "text": tokenizer.decode(tokens)}

    return lambda texts, _, options: [continuation(text, options) for text in texts]


if __name__ == "__main__":
    serve(load)
