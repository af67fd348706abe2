"""Compiled programs stay few, and no request waits for another's to compile."""

import json

from jaxbart.serving import programs
from jaxbart.serving.limits import Limits
from tests.serving.servers import answer_on, held, serve, wait_until

PATH, USUAL = "/v1/completions", {"prompt": "Tide", "max_tokens": 6}


def test_new_options_evict_old_programs_and_hold_up_no_one(tiny, compilations):
    kinds = [{"no_repeat_ngram_size": 1}, {"num_beams": 2}]
    with serve(tiny, limits=Limits(programs=1)) as server:
        assert server.ask(PATH, USUAL)[0] == 200
        with held(programs, "_rehearse") as (resumed, compiling):
            waiting = [server.send(PATH, USUAL | options) for options in kinds]
            wait_until(lambda: compiling and server.metric("open_requests") == 2)
            assert server.ask(PATH, USUAL)[0] == 200
            resumed.set()
            texts = [json.loads(answer_on(x)[1])["choices"][0]["text"] for x in waiting]
        compilations.clear()
        assert (server.ask(PATH, USUAL)[0], compilations) == (200, [])
        assert server.metric("programs") == 2
        assert [server.ask(PATH, USUAL | options)[0] for options in kinds] == [200, 200]
        assert "jit(advance)" in compilations  # At least one of them had been evicted.
    assert texts == [tiny.generate("Tide", max_new_tokens=6, **x)[0].text for x in kinds]
