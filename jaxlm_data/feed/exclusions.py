"""`Batches(exclude=…)`: which documents of which sources are blanked at each step.

Dropping a document from the corpus would move every row after it. An exclusion moves none: the
document's slots become padding, from some step on. So it can be added in the middle of a run, and a
state holds only the exclusions that began before its step.
"""

import hashlib
import itertools
from collections.abc import Container, Iterable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data.arrays import NO_INTS, Ints
from jaxlm_data.cache import digest
from jaxlm_data.checks import as_int64, integer
from jaxlm_data.order.steps import Piecewise
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.base import Rows, has_own_take
from jaxlm_data.rows.holes import Documents, Excluded
from jaxlm_data.rows.span_rows import SpanRows
from jaxlm_data.rows.tree import ends

Exclude = Mapping[int, Mapping[str, ArrayLike] | ArrayLike]
Entry = tuple[int, str | None, Ints]  # a step, a source and its documents


def source_named(rows: Rows, source: str | int | None) -> tuple[Path, list[SpanRows]]:
    """Returns the path of a source that reads a corpus, and its rows: several, in a `Zip`."""
    found: dict[Path, list[Rows]] = {}
    for node in ends(rows):
        found.setdefault(node.path, []).append(node.rows)
    paths = {"/".join(path): path for path in found}
    if source is None and len(paths) == 1:
        (path,) = found
    elif source is not None and str(source) in paths:
        path = paths[str(source)]
    elif list(paths) == [""]:
        raise ValueError(f"These rows are no mixture, so leave out the source {source!r}.")
    else:
        raise ValueError(f"The source must be one of {list(paths)!s:.400}, but is {source!r}.")
    kinds = [leaf for leaf in found[path] if isinstance(leaf, SpanRows)]
    if len(kinds) < len(found[path]):
        raise ValueError(
            f"{found[path][0]!r:.80} does not say which tokens its rows hold. Write it as SpanRows."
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
    numbers = _sorted_numbers(given)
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
        by_source: All that is excluded from each step on.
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
        entries = list(carried)
        for step, value in (exclude or {}).items():
            step = integer("each step of exclude", step)
            for source, given in (value if isinstance(value, Mapping) else {None: value}).items():
                numbers = _sorted_numbers(given)
                listed = Listed.of(numbers)
                name = digest([step, str(source), listed.digest])
                self.entries[name] = step
                if name not in earlier:
                    entries.append((step, source, numbers))
                    self.lists.append((step, source_named(rows, source)[0], listed))
        so_far: dict[Path, Documents] = {}
        by_step = {0: dict(so_far)}
        self._added: dict[int, dict[str, dict[str, Any]]] = {}
        for step, group in itertools.groupby(sorted(entries, key=itemgetter(0)), itemgetter(0)):
            named: dict[Path, tuple[Ints, list[SpanRows]]] = {}
            for _, source, documents in group:
                path, kinds = source_named(rows, source)
                others = named[path][0] if path in named else NO_INTS
                named[path] = document_numbers(np.append(others, documents), kinds), kinds
            for path, (numbers, kinds) in named.items():
                before = so_far[path].numbers if path in so_far else NO_INTS
                new = numbers[~np.isin(numbers, before, assume_unique=True)]
                if len(new):
                    _refuse_own_take(rows, path)
                    so_far[path] = Documents(np.sort(np.concatenate([before, new])))
                    added = self._added.setdefault(step, {})
                    added["/".join(path)] = {"documents": len(new), "digest": _digest(new, kinds)}
            by_step[step] = dict(so_far)
        self.by_source = Piecewise(by_step)
        self._nested = Piecewise({step: _nest(each) for step, each in by_step.items()})
        self.starts = sorted({0, *self._added})

    def at(self, step: int) -> Excluded:
        return self._nested.at(step)

    def describe(self, stop: int) -> dict[str, Any]:
        """Returns a count and a hash of what each step before `stop` adds."""
        return {str(step): added for step, added in self._added.items() if step < stop}


def _digest(numbers: Ints, kinds: list[SpanRows]) -> str:
    """Hashes where the documents lie too, since another eos_id gives the numbers other tokens."""
    total = hashlib.sha256(numbers.astype("<i8").data)
    for corpus in (corpus for kind in kinds for corpus in kind.corpora):
        for edges in Documents(numbers).bounds(corpus):
            total.update(edges.astype("<i8").data)
    return total.hexdigest()[:16]


def _refuse_own_take(rows: Rows, path: Path) -> None:
    for node in ends(rows):
        above = (each.rows for each in node.upwards())
        if node.path == path and (own := next(filter(has_own_take, above), None)) is not None:
            raise ValueError(
                f"exclude cannot reach within the take of {type(own).__name__}. Write it as a "
                "Transform."
            )


def _nest(by_path: Mapping[Path, Documents]) -> Excluded:
    """Arranges the documents as the mixtures are, for the reader to follow down."""
    if not by_path or () in by_path:
        return by_path.get(())
    names = dict.fromkeys(path[0] for path in by_path)
    return {
        name: _nest({path[1:]: each for path, each in by_path.items() if path[0] == name})
        for name in names
    }
