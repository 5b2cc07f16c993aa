"""Attributes that each process works out for itself, when it first needs them."""

import functools
from typing import Any, TypeVar

T = TypeVar("T")


class once(functools.cached_property[T]):
    """A cached property for which racing threads all get the first result.

    Compiled loops hold addresses into these values, so no thread may be left with one that is
    about to be freed.
    """

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(self.attrname, self.func(instance))


class Lean:
    """Pickles without its `once` attributes."""

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), once)
        }
