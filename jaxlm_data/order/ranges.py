"""Parts of a sequence: `subset` strings, `split` points, and lists of ranges."""

import itertools
import re
from collections.abc import Iterable, Sequence

from jaxlm_data.order.weights import exact_weight

Ranges = tuple[tuple[int, int], ...]

_NUMBER = r"\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*"


def subset_ranges(spec: str, n: int, unit: str) -> Ranges:
    """Returns [int(n * a), int(n * b)) for each range of a string like "0.0-0.2,0.5-0.7"."""
    if not isinstance(spec, str):
        raise TypeError(f"A subset is a string such as '0.0-0.2,0.5-0.7', not {spec!r}.")
    shares = []
    for part in spec.split(","):
        found = re.fullmatch(f"{_NUMBER}-{_NUMBER}", part)
        if not found or not float(found[1]) < float(found[2]) <= 1:
            raise ValueError(
                f"Each range of a subset is 'a-b' with 0 <= a < b <= 1, but {spec!r} has {part!r}."
            )
        shares.append((float(found[1]), float(found[2])))
    if any(a[1] > b[0] for a, b in itertools.pairwise(sorted(shares))):
        raise ValueError(f"The ranges of subset {spec!r} overlap. Merge them, or use repeat().")
    ranges = tuple((int(n * a), int(n * b)) for a, b in shares if int(n * a) < int(n * b))
    if not ranges:
        raise ValueError(f"Subset {spec!r} of {n} {unit} is empty. Widen it.")
    return ranges


def split_points(weights: Sequence[float], n: int) -> list[int]:
    """Returns where each part of a split ends."""
    exact = [exact_weight(f"part {i}", weight) for i, weight in enumerate(weights)]
    if not exact or not all(exact):
        given = f"({', '.join(map(str, weights))})"
        raise ValueError(f"split needs a positive weight for each part, but got {given}.")
    if len(exact) == 1:
        example = f"{weights[0]}, {float(1 - exact[0])}" if exact[0] < 1 else "9, 1"
        raise ValueError(
            f"split needs a weight for each of two or more parts, but got only {weights[0]}, and "
            f"that part would be everything. Give them all, as in split({example})."
        )
    return [n * upto // sum(exact) for upto in itertools.accumulate(exact)]


def parts_between(points: Sequence[int], whole: str) -> list[Ranges]:
    """Returns the parts that end at `points`, none of which may be empty."""
    parts = list(itertools.pairwise([0, *points]))
    for i, (start, stop) in enumerate(parts):
        if start >= stop:
            raise ValueError(f"Part {i} of the split of {whole} is empty. Raise its weight.")
    return [(part,) for part in parts]


def within(outer: Ranges, inner: Iterable[tuple[int, int]]) -> Ranges:
    """Turns ranges of the joined `outer` into ranges of what `outer` was cut from."""
    result = []
    for start, stop in inner:
        at = 0
        for first, last in outer:
            low, high = max(start, at), min(stop, at + last - first)
            if low < high:
                result.append((first + low - at, first + high - at))
            at += last - first
    return tuple(result)
