"""Keeps grain's read-ahead small for datasets whose elements are whole batches.

grain's default is to hold 500 elements, which for batches is gigabytes. `Batches` has an iterator
of its own, but `batches.map(fn)` and the like return grain's classes. Wrapping those would change
results, since grain derives a default seed from the depth of each dataset in the chain. So each is
given a subclass of its own class instead, which differs only in how it iterates.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import grain

from jaxlm_data.checks import integer
from jaxlm_data.feed.prefetch import Depth, Group, StepIterator

_PREFETCH, _THREADS = 4, 2


def _deriving(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(grain.MapDataset, name))
    def method(self: BatchDataset, *arguments: Any, **options: Any) -> Any:
        dataset = getattr(super(BatchDataset, self), name)(*arguments, **options)
        if not isinstance(dataset, BatchDataset):
            kind: type = type(dataset)
            dataset.__class__ = _derived_kind(kind)
        return dataset

    return method


class BatchDataset(grain.MapDataset):
    """Reads a few elements ahead, as does each dataset that its methods derive from it."""

    apply = _deriving("apply")
    batch = _deriving("batch")
    filter = _deriving("filter")
    map = _deriving("map")
    map_with_index = _deriving("map_with_index")
    random_map = _deriving("random_map")
    repeat = _deriving("repeat")
    seed = _deriving("seed")
    shuffle = _deriving("shuffle")
    slice = _deriving("slice")

    def to_iter_dataset(self, read_options: Any = None, **options: Any) -> Any:
        """As grain's, with a smaller default."""
        few = grain.ReadOptions(num_threads=_THREADS, prefetch_buffer_size=_PREFETCH)
        return super().to_iter_dataset(read_options or few, **options)


class _Derived(BatchDataset):
    """Comes before one of grain's own kinds, as its first base."""

    def __getitem__(self, index: Any) -> Any:
        return self.slice(index) if isinstance(index, slice) else super().__getitem__(index)

    def __iter__(self) -> _DerivedIterator:
        return _DerivedIterator(lambda: _Singly(self), 0, len(self), Depth(_THREADS, _PREFETCH))

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[1],), self.__getstate__()


@functools.cache
def _derived_kind(kind: type) -> type:
    return type(kind.__name__, (_Derived, kind), {"__module__": kind.__module__})


def _blank(kind: type) -> object:
    return object.__new__(_derived_kind(kind))


class _Singly(NamedTuple):
    """Groups of one element each."""

    dataset: grain.MapDataset

    def next_group(self, start: int) -> Group:
        steps = range(start, start + 1)
        return Group(steps, 1, lambda group: group.batches.append(self.dataset[start]))


class _DerivedIterator(StepIterator):
    """Its state is that of grain's own iterator."""

    def get_state(self) -> dict[str, int]:
        return {"next_index": self.step}

    def set_state(self, state: Mapping[str, int]) -> None:
        self._set_next_index(state["next_index"])

    # grain's `get_next_index` and `set_next_index` call these two.
    def _get_next_index(self) -> int:
        return self.step

    def _set_next_index(self, index: int) -> None:
        self.move_to(integer("next_index", index, 0, self.stop))
