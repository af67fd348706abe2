"""A program that compiles the regular expression on its input to an automaton over bytes.

outlines-core can be neither interrupted nor given a limit, and a short expression may need
exponential time and memory. So it runs in a process of its own, which imports nothing of jaxbart.

The output is 257 numbers of 16 bits for each state: where each byte leads, and whether the text may
end there. State 0 is a dead end, and state 1 the start.
"""

import resource
import sys
from array import array
from contextlib import suppress

MOST_STATES, SECONDS, MEMORY = 2**15 - 1, 3, 2**30
TOO_LARGE, INVALID = 3, 4  # Exit statuses. A process that passes a limit is ended by a signal.
_BYTES = 256


def main() -> None:
    from outlines_core import Index, Vocabulary

    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: SECONDS, resource.RLIMIT_AS: MEMORY}
    for kind, limit in limits.items():
        with suppress(ValueError):  # There is a lower one already, or macOS has no such limit.
            resource.setrlimit(kind, (limit, limit))
    vocabulary = Vocabulary(_BYTES, {bytes([byte]): [byte] for byte in range(_BYTES)})
    try:
        # Without `\z`, `1|12` would end at its first match. `\z` may not be first, so `x` is.
        index = Index(rf"x(?:{sys.stdin.read()})\z", vocabulary)
        transitions = index.get_transitions()
    except ValueError:
        sys.exit(INVALID)
    except MemoryError:
        sys.exit(TOO_LARGE)
    start = transitions.pop(index.get_initial_state())[ord("x")]
    if len(transitions) > MOST_STATES:
        sys.exit(TOO_LARGE)
    in_order = sorted(transitions, key=lambda state: (state != start, state))
    numbers = {state: number for number, state in enumerate(in_order, 1)}
    table = array("h", [0]) * ((1 + len(numbers)) * (_BYTES + 1))
    for state, number in numbers.items():
        for byte, target in transitions[state].items():  # The last "byte" is the end.
            table[number * (_BYTES + 1) + byte] = numbers[target]
    sys.stdout.buffer.write(table.tobytes())


if __name__ == "__main__":
    main()
