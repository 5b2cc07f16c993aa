"""Short reprs that still do for grain's `DataLoader`, whose states hold a source's repr.

A repr leaves out default arguments, and cuts what is long. After a cut it ends in a hash of the
full text, so it tells sources apart just as well. It also compares equal to that full text, which
is what the first release wrote into states.
"""

import contextvars
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TypeVar

from jaxlm_data.cache import digest

T = TypeVar("T")

_LONGEST_VALUE, _LONGEST_SOURCES = 60, 400
_in_full: contextvars.ContextVar[bool | None] = contextvars.ContextVar("in_full", default=None)


class _Short(str):
    full: Callable[[], str]

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other) is True or (type(other) is str and self.full() == other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str.__str__(self),)


def shortened(method: Callable[[T], str]) -> Callable[[T], str]:
    """Decorates a `__repr__` that uses this module, or that holds a repr which does."""

    def text(self: T, in_full: bool) -> str:
        token = _in_full.set(in_full)
        try:
            return method(self)
        finally:
            _in_full.reset(token)

    @functools.wraps(method)
    def decorated(self: T) -> str:
        if _in_full.get() is not None:  # it is a part of another repr
            return method(self)
        short = text(self, False)
        result = _Short(f"{short} #{digest(text(self, True))[:8]}" if "…" in short else short)
        result.full = functools.partial(text, self, True)
        return result

    return decorated


def is_in_full() -> bool:
    return bool(_in_full.get())


def brief(value: object) -> str:
    """Returns the repr of a setting, or its start."""
    text = repr(value)
    return text if is_in_full() or len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"


def brief_sources(sources: Mapping[str, object]) -> str:
    """Returns the repr of a dict of rows; or of a large one, their first names."""
    text = repr(sources)
    if is_in_full() or len(text) <= _LONGEST_SOURCES:
        return text
    return f"{len(sources):,} sources: {brief(list(sources)).removesuffix('…')}…"


def call_text(kind: type, *arguments: object, **settings: object) -> str:
    """Returns a call of a class, with the settings that are not its defaults."""
    return f"{kind.__name__}({', '.join([*map(repr, arguments), *keywords(kind, settings)])})"


def keywords(kind: type, settings: Mapping[str, object]) -> list[str]:
    usual = {} if is_in_full() else _defaults(kind)
    return [
        f"{name}={brief(value)}"
        for name, value in settings.items()
        if name not in usual or usual[name] != value
    ]


@functools.cache
def _defaults(kind: type) -> dict[str, object]:
    parameters = inspect.signature(kind).parameters.values()
    return {
        p.name: list(p.default) if isinstance(p.default, tuple) else p.default for p in parameters
    }
