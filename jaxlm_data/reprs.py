"""Reprs that are short enough to read, and still tell two pipelines apart.

grain's `DataLoader` restores a state only if the repr of its source is the one in the state. So a
repr may leave out an argument that has its default, but whatever it cuts, it replaces by a hash.
"""

import functools
import inspect
from collections.abc import Mapping

from jaxlm_data.digests import digest

_LONGEST_VALUE = 60


def brief(value: object) -> str:
    """Returns the repr of a value. If that is long, returns its start and a hash of the whole."""
    text = repr(value)
    return text if len(text) <= _LONGEST_VALUE else abridge(text, text[:_LONGEST_VALUE])


def abridge(text: str, summary: str) -> str:
    return f"{summary}… #{digest(text)[:8]}"


def call_text(kind: type, *inputs: str, **options: object) -> str:
    """Returns the text of a call of a class, without the options that have their defaults."""
    keywords = [f"{name}={brief(value)}" for name, value in non_default(kind, options).items()]
    return f"{kind.__name__}({', '.join([*inputs, *keywords])})"


def non_default(kind: type, options: Mapping[str, object]) -> dict[str, object]:
    defaults = _defaults(kind)
    return {
        name: value
        for name, value in options.items()
        if name not in defaults or defaults[name] != value
    }


@functools.cache
def _defaults(kind: type) -> dict[str, object]:
    parameters = inspect.signature(kind).parameters.values()
    return {
        p.name: list(p.default) if isinstance(p.default, tuple) else p.default for p in parameters
    }
