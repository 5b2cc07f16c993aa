"""`Batches(exclude=…)`: which documents of which sources are blanked at each step.

Dropping a document from the corpus would move every row after it. An exclusion moves none: the
document's slots become padding, from some step on. So it can be added in the middle of a run, and a
state holds only the exclusions that began before its step.
"""

import functools
import hashlib
from collections.abc import Container, Iterable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data.arrays import Ints
from jaxlm_data.checks import as_int64, integer
from jaxlm_data.digests import digest
from jaxlm_data.order.steps import Piecewise
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.base import Rows, has_own_take
from jaxlm_data.rows.holes import DocumentList, Documents, Excluded, Sources, bounds_in_whole
from jaxlm_data.rows.span_rows import SpanRows
from jaxlm_data.rows.tree import Node, ends

Exclude = Mapping[int, Mapping[str, ArrayLike] | ArrayLike]
Entry = tuple[int, str | None, Ints]  # a step, a source and its documents


class NamedSources:
    """The sources that read a corpus, by their names. It walks the rows once for all of them."""

    def __init__(self, rows: Rows) -> None:
        self.nodes: dict[Path, list[Node]] = {}  # several, in a `Zip`
        for node in ends(rows):
            self.nodes.setdefault(node.path, []).append(node)
        self._paths = {"/".join(path): path for path in self.nodes}

    def find(self, source: str | int | None) -> tuple[Path, list[SpanRows]]:
        """Returns a source's path and its rows."""
        paths = self._paths
        if source is None and len(paths) == 1:
            (path,) = self.nodes
        elif source is not None and str(source) in paths:
            path = paths[str(source)]
        elif list(paths) == [""]:
            raise ValueError(f"These rows are no mixture, so leave out the source {source!r}.")
        else:
            raise ValueError(f"The source must be one of {list(paths)!s:.400}, but is {source!r}.")
        leaves = [node.rows for node in self.nodes[path]]
        kinds = [leaf for leaf in leaves if isinstance(leaf, SpanRows)]
        if len(kinds) < len(leaves):
            raise ValueError(
                f"{leaves[0]!r:.80} does not say which tokens its rows hold. Write it as SpanRows."
            )
        return path, kinds


def _sorted_numbers(given: ArrayLike) -> Ints:
    listed = list(given) if isinstance(given, set | frozenset) else given
    if np.asarray(listed).dtype == bool:
        raise TypeError("Documents are given by number. For a mask, give np.flatnonzero(mask).")
    numbers = np.sort(as_int64("Documents", listed).ravel())
    return numbers[np.diff(numbers, prepend=numbers[:1] - 1) != 0]


class Listed(NamedTuple):
    """What a list of documents' numbers is known by, from one phase to the next."""

    digest: str
    last: int  # its highest number

    @classmethod
    def of(cls, numbers: Ints) -> Self:
        digest = hashlib.sha256(numbers.astype("<i8").data).hexdigest()[:16]
        return cls(digest, int(numbers.max(initial=-1)))


def document_numbers(given: ArrayLike, kinds: list[SpanRows]) -> Ints:
    """Returns documents of a source, sorted and each once."""
    return _checked_numbers(_sorted_numbers(given), kinds)


def _checked_numbers(numbers: Ints, kinds: list[SpanRows]) -> Ints:
    if any(kind.stores_padding for kind in kinds):
        raise ValueError("Ready-made rows have no documents. Make the rows from a corpus.")
    wholes = [corpus.whole for kind in kinds for corpus in kind.corpora]
    largest = max(wholes, key=lambda whole: whole.num_documents or 0)
    largest.require_documents("Naming a document", with_ends=False)
    count = largest.num_documents or 0
    if len(outside := numbers[(numbers < 0) | (numbers >= count)]):
        raise ValueError(
            f"There is no document {outside[0]}: {largest!r} has {count:,}, from 0 on."
        )
    return numbers


class Exclusions:
    """Each step's documents add to those of the steps before.

    Args:
        earlier: In a later phase, the `entries` of the earlier ones, which are passed over. Their
            sources may have gone, or their documents have other numbers.
        carried: What stands in for those: each one's step, source and documents.

    Attributes:
        starts: Step 0, and each later step at which `at` changes, in order.
        entries: The step of each entry of `exclude`, by a hash of that entry.
        lists: The step, the source and the list of each that was not passed over.
    """

    def __init__(
        self,
        rows: Rows,
        exclude: Exclude | None,
        earlier: Container[str] = (),
        carried: Iterable[Entry] = (),
    ) -> None:
        if exclude is not None and not isinstance(exclude, Mapping):
            raise TypeError("exclude must say from which step on, as in exclude={0: documents}.")
        self.entries: dict[str, int] = {}
        self.lists: list[tuple[int, Path, Listed]] = []
        sources = functools.cache(lambda: NamedSources(rows))  # most runs exclude nothing
        lists: dict[Path, dict[int, Ints]] = {}
        named: list[tuple[int, Path]] = []  # in the order given, which a state keeps
        kinds: dict[Path, list[SpanRows]] = {}

        def add(step: int, source: str | None, numbers: Ints) -> Path:
            path, kinds[path] = sources().find(source)
            by_step, numbers = lists.setdefault(path, {}), _checked_numbers(numbers, kinds[path])
            by_step[step] = np.union1d(by_step[step], numbers) if step in by_step else numbers
            named.append((step, path))
            return path

        for step, source, documents in carried:
            add(step, source, _sorted_numbers(documents))
        for step, value in (exclude or {}).items():
            step = integer("each step of exclude", step)
            for source, given in (value if isinstance(value, Mapping) else {None: value}).items():
                numbers = _sorted_numbers(given)
                listed = Listed.of(numbers)
                name = digest([step, str(source), listed.digest])
                self.entries[name] = step
                if name not in earlier:
                    self.lists.append((step, add(step, source, numbers), listed))

        whole = {path: DocumentList(by_step) for path, by_step in lists.items()}
        self._added: dict[int, dict[str, dict[str, Any]]] = {}
        changes: dict[Path, dict[int, Excluded]] = {}
        for step, path in sorted(named, key=itemgetter(0)):
            numbers = lists[path][step]
            if len(new := numbers[whole[path].steps_of(numbers) == step]):
                if path not in changes:
                    _refuse_own_take(sources().nodes[path])
                changes.setdefault(path, {0: None})[step] = Documents(whole[path], step)
                added = {"documents": len(new), "digest": _digest(new, kinds[path])}
                self._added.setdefault(step, {})["/".join(path)] = added
        self._by_path = {path: Piecewise(by_step) for path, by_step in changes.items()}
        self._nested = _nest(self._by_path)
        self.starts = self._nested.starts

    def at(self, step: int) -> Excluded:
        return self._nested.at(step)

    def by_source(self, step: int) -> dict[Path, Documents]:
        """Returns the same as `at`, for each source that has any document excluded."""
        found = {path: by_step.at(step) for path, by_step in self._by_path.items()}
        return {path: each for path, each in found.items() if isinstance(each, Documents)}

    def describe(self, stop: int) -> dict[str, Any]:
        """Returns a count and a hash of what each step before `stop` adds."""
        return {str(step): added for step, added in self._added.items() if step < stop}


def _digest(numbers: Ints, kinds: list[SpanRows]) -> str:
    """Hashes where the documents lie too, since another eos_id gives the numbers other tokens."""
    total = hashlib.sha256(numbers.astype("<i8").data)
    for corpus in (corpus for kind in kinds for corpus in kind.corpora):
        for edges in bounds_in_whole(corpus, numbers):
            total.update(edges.astype("<i8").data)
    return total.hexdigest()[:16]


def _refuse_own_take(nodes: Iterable[Node]) -> None:
    above = (each.rows for node in nodes for each in node.upwards())
    if (own := next(filter(has_own_take, above), None)) is not None:
        raise ValueError(
            f"exclude cannot reach within the take of {type(own).__name__}. Write it as a "
            "Transform."
        )


def _nest(by_path: Mapping[Path, Piecewise[Excluded]]) -> Piecewise[Excluded]:
    """Arranges the sources as the mixtures are, for the reader to follow down."""
    if () in by_path:
        return by_path[()]
    inner: dict[str, dict[Path, Piecewise[Excluded]]] = {}
    for path, each in by_path.items():
        inner.setdefault(path[0], {})[path[1:]] = each
    by_name = {name: _nest(some) for name, some in inner.items()}
    steps = {step for each in by_name.values() for step in each.starts if each.at(step) is not None}
    return Piecewise({0: None} | {step: Sources(by_name, step) for step in steps})
