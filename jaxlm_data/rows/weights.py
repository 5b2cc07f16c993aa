"""Weights that follow from the sources themselves: by temperature, by UniMax, and by tokens.

They decide the order of rows, so every host must get the same ones to the last bit. Each result is
therefore rounded to fewer digits than machines could differ in.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from fractions import Fraction

from jaxlm_data.checks import integer, one_of, positive
from jaxlm_data.order.blend import Even
from jaxlm_data.rows.base import Rows, as_rows
from jaxlm_data.rows.measures import real_share
from jaxlm_data.rows.tree import Node, epoch_sizes, is_staged, unwrap

Sources = Mapping[str, object] | Sequence[object]

_UNEVENNESS = 2  # rows by which an even blend may pass a source's share


def temperature_weights(
    sources: Sources, temperature: float, *, weights_by: str = "rows"
) -> dict[str, float] | list[float]:
    """Returns mixture weights by temperature sampling: each source's share is proportional to `size
    ** (1 / temperature)`. The result is a dict or a list, like `sources`.

    >>> jd.temperature_weights({"en": 900, "de": 100}, 2)
    {'en': 0.75, 'de': 0.25}

    Args:
        sources: Rows, or their sizes, as a dict or a list. The size of infinite rows is that of
            what they repeat.
        temperature: 1 follows the sizes, and a higher one evens them out.
        weights_by: Whether a size counts "rows", or "tokens" that are not padding. Give the mixture
            the same.

    Raises:
        TypeError: A source is neither rows nor a number, or `temperature` is not a number.
        ValueError: There is no source, a size or `temperature` is not positive, or a source's size
            or (with "tokens") its padding is unknown.
    """
    exponent, sizes = 1 / positive("temperature", temperature), sizes_of(sources, weights_by)
    largest = max(sizes.values())
    return _shares(sources, {name: (size / largest) ** exponent for name, size in sizes.items()})


def unimax_weights(
    sources: Sources, rows: int, max_epochs: float, *, weights_by: str = "rows"
) -> dict[str, float] | list[float]:
    """Returns UniMax's mixture weights: the most even shares that repeat no source more than
    `max_epochs` times in a run. The result is a dict or a list, like `sources`.

    >>> jd.unimax_weights({"en": 9000, "de": 800, "sw": 50}, 1000, max_epochs=4)
    {'en': 0.4, 'de': 0.4, 'sw': 0.2}

    Args:
        sources: Rows, or their sizes in rows, as a dict or a list. The size of infinite rows is
            that of what they repeat.
        rows: How many rows the run draws from these sources.
        max_epochs: The most epochs of any source.
        weights_by: Whether to even out "rows", or "tokens" that are not padding. Give the mixture
            the same.

    Raises:
        TypeError: A source is neither rows nor a number, or a number has the wrong type.
        ValueError: The sources together are too small for so many rows; there is no source; a
            number is not positive; or a source's size or (with "tokens") its padding is unknown.
    """
    budget, max_epochs = integer("rows", rows, 1), positive("max_epochs", max_epochs)
    caps = {name: max_epochs * size for name, size in sizes_of(sources, weights_by).items()}
    needed = budget / math.fsum(sizes_of(sources, "rows").values())
    if needed > max_epochs:
        raise ValueError(
            f"UniMax cannot hold {list(caps)!s:.200} to {max_epochs:g} epochs: {budget:,} rows are "
            f"{needed:.4g} epochs of them all. Shorten the run, or raise the limit to "
            f"{math.ceil(needed * 100) / 100:g}. The weights of temperature 1 repeat all alike."
        )
    if sum(caps.values()) < budget:  # by tokens, where the rest of the rows is padding
        return _shares(sources, caps)
    given = _spread(budget, caps)
    labels = list(caps) if isinstance(sources, Mapping) else range(len(caps))
    drawn = Even([Fraction(rows) for rows in given.values()], labels).counts(budget)
    if (drawn > list(caps.values())).any():  # by rounding, which would break a `max_epochs`
        lower = {name: max(math.floor(cap) - _UNEVENNESS, cap / 2) for name, cap in caps.items()}
        given = _spread(budget, lower) if sum(lower.values()) >= budget else given
    return _shares(sources, given)


def _spread(budget: float, caps: dict[str, float]) -> dict[str, float]:
    """From the smallest up, each source gets its cap, or an equal part of what is left."""
    given = dict(caps)
    by_size = sorted(caps, key=caps.__getitem__)
    for done, name in enumerate(by_size):
        part = budget / (len(caps) - done)
        if part <= caps[name]:
            return given | dict.fromkeys(by_size[done:], part)
        budget -= caps[name]
    return given


def _shares(sources: Sources, weights: dict[str, float]) -> dict[str, float] | list[float]:
    total = math.fsum(weights.values())
    shares = {name: float(f"{weight / total:.12g}") for name, weight in weights.items()}
    return shares if isinstance(sources, Mapping) else list(shares.values())


def sizes_of(sources: Sources, weights_by: str) -> dict[str, float]:
    """Returns sizes in rows. By tokens, those are rows without any padding."""
    by_tokens = one_of("weights_by", weights_by, "rows", "tokens") == "tokens"
    if not isinstance(sources, Mapping | Sequence) or isinstance(sources, str) or not sources:
        raise ValueError(f"sources must be a dict or a list of some, but is {sources!r:.60}.")
    named = sources if isinstance(sources, Mapping) else {str(i): s for i, s in enumerate(sources)}
    sizes = {}
    for name, source in named.items():
        if not isinstance(source, numbers.Real):
            source = _size(name, as_rows(f"Source {name!r}", source), by_tokens)
        sizes[name] = positive(f"The size of source {name!r}", source)
    return sizes


def _size(name: str, rows: Rows, by_tokens: bool) -> float:
    total = 0.0
    for node, size in epoch_sizes(Node(rows, path=(name,))):
        if size is None:
            raise ValueError(
                f"Source {node.name!r} is infinite, so it has no size. Give a number for it."
            )
        total += size * known_real_share(node.name, node.rows) if by_tokens and size else size
    return total


def known_real_share(name: str, source: Rows) -> float:
    """Returns the share of a source's slots that is not padding, or says why it has none."""
    if real := real_share(source):
        return real
    if real is not None:
        raise ValueError(f"Source {name!r} is all padding, so it has no tokens. Give it weight 0.")
    if is_staged(unwrap(source)):
        raise ValueError(
            f"The padding of source {name!r} changes with its stages, so it has no one weight by "
            f"tokens. Move those stages to the outer mixture, with paths such as '{name}/…'."
        )
    raise ValueError(
        f"The padding of source {name!r} is unknown, as it is for ready-made rows and for your own "
        "take. Use weights_by='rows', and divide each source's weight by the share of its slots "
        "that is not padding. Or make its rows from a corpus, with Windows or Packed."
    )
