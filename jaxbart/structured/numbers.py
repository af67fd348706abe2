"""Regular expressions for the JSON numbers between two bounds."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

MOST_DIGITS = 15  # A float tells all numbers of this many digits apart.
_MOST_DECIMALS = 6
_DIGIT = "[0-9]"


class Limit(NamedTuple):
    value: Fraction
    is_exclusive: bool


def numbers_between(lower: list[Limit], upper: list[Limit], *, whole: bool) -> Iterator[str]:
    """Alternatives, of which there are none if no number fits."""
    if not (lower or upper):
        rest = "" if whole else rf"(?:\.{_DIGIT}+)?(?:[eE][+-]?{_DIGIT}{{1,2}})?"
        yield f"-?(?:0|[1-9]{_DIGIT}*){rest}"
        return
    most = 10**MOST_DIGITS - 1
    for decimals in range(1 if whole else 1 + _MOST_DECIMALS):
        # Without its point, such a number is a whole one.
        scale = 10**decimals
        low = max([-most, *(_first_from(x.value * scale, x.is_exclusive) for x in lower)])
        high = min([most, *(-_first_from(-x.value * scale, x.is_exclusive) for x in upper)])
        yield from _unsigned(max(low, 0), high, decimals)
        yield from (f"-{digits}" for digits in _unsigned(max(-high, 1), -low, decimals))


def _first_from(bound: Fraction, is_exclusive: bool) -> int:
    return math.floor(bound) + 1 if is_exclusive else math.ceil(bound)


def _unsigned(low: int, high: int, decimals: int) -> Iterator[str]:
    for length in range(decimals + 1, MOST_DIGITS + 1):
        smallest = 0 if length == decimals + 1 else 10 ** (length - 1)
        if (first := max(low, smallest)) <= (last := min(high, 10**length - 1)):
            for digits in _digit_runs(str(first).zfill(length), str(last).zfill(length)):
                point = length - decimals
                yield "".join([*digits[:point], r"\." * bool(decimals), *digits[point:]])


def _digit_runs(low: str, high: str) -> Iterator[list[str]]:
    """A class for each place, for all the numbers between two of equal length.

    >>> ["".join(run) for run in _digit_runs("17", "42")]
    ['1[7-9]', '[2-3][0-9]', '4[0-2]']
    """
    rest, first, last = len(low) - 1, int(low[0]), int(high[0])
    if rest and first == last:
        yield from ([low[0], *run] for run in _digit_runs(low[1:], high[1:]))
        return
    begins_late, ends_early = low[1:] != "0" * rest, high[1:] != "9" * rest
    if begins_late:
        yield from _digit_runs(low, low[0] + "9" * rest)
    if first + begins_late <= last - ends_early:
        yield [f"[{first + begins_late}-{last - ends_early}]", *[_DIGIT] * rest]
    if ends_early:
        yield from _digit_runs(high[0] + "0" * rest, high)
