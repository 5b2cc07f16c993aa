"""A mixture's sources, and those within them. A *leaf* is a source that holds no mixture."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.vocabularies import check_same_meaning
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.base import Rows, as_rows, require_rows
from jaxlm_data.rows.columns import Column, without_labels
from jaxlm_data.rows.index_rows import IndexRows
from jaxlm_data.rows.lineage import lineage, parents_of
from jaxlm_data.rows.span_rows import SpanRows
from jaxlm_data.rows.transform import Transform

Sources = Mapping[str, object] | Sequence[object]

UNMIXED = "rows"  # the name of the one leaf of rows that are no mixture


def named_sources(sources: Sources) -> dict[str, Rows]:
    if not isinstance(sources, Mapping | Sequence) or isinstance(sources, str):
        raise TypeError(f"sources must be a dict or a list, not {type(sources).__name__}.")
    if not sources:
        raise ValueError("A mixture needs at least one source, but sources is empty.")
    if not isinstance(sources, Mapping):
        sources = {str(i): source for i, source in enumerate(sources)}
    if not all(isinstance(name, str) for name in sources):
        raise TypeError(f"Sources must be named by strings, but the names are {list(sources)}.")
    named = {name: as_rows(f"Source {name!r}", source) for name, source in sources.items()}
    for name, source in named.items():
        require_rows(source, f"Source {name!r} is empty. A mixture")
    return named


def checked_labels(sources: dict[str, Rows], leaf: bool) -> tuple[str, ...]:
    """Returns the columns that a mixture sets. Its sources must agree in all the others."""
    from jaxlm_data.rows.reading import columns_of

    columns = {name: columns_of(source) for name, source in sources.items()}
    labels = ["source"]
    if any(each.get("index") == Column(()) for each in columns.values()):
        labels.insert(0, "index")
    with_leaf = (sources[name] for name, each in columns.items() if "leaf" in each)
    mixtures = (part for source in with_leaf for part in lineage(source) if is_mixture(part))
    if leaf or any("leaf" in getattr(mixture, "labels", ()) for mixture in mixtures):
        labels.append("leaf")
    first, expected = next(iter(columns.items()))
    for name, each in columns.items():
        if without_labels(each, labels) != without_labels(expected, labels):
            raise ValueError(
                f"Sources must agree in their columns, but {name!r} has {each} and {first!r} "
                f"has {expected}. Use one length and type, and segments=True to mix Windows with "
                "Packed."
            )
    return tuple(labels)


class TokenColumn(NamedTuple):
    name: str
    source: str  # as a message calls it
    corpus: Corpus


def token_columns(sources: Mapping[str, Rows]) -> list[TokenColumn]:
    return [
        TokenColumn(column, source, corpus)
        for source, rows in sources.items()
        for column, corpus in _token_columns(rows)
    ]


def check_tokenizers(columns: Iterable[TokenColumn]) -> None:
    """Refuses rows in whose ids one column has two meanings.

    Columns are compared one by one, since an encoder and a decoder may have a vocabulary each.
    """
    by_name: dict[str, list[tuple[str, Corpus]]] = {}
    for name, source, corpus in columns:
        by_name.setdefault(name, []).append((source, corpus))
    for corpora in by_name.values():
        check_same_meaning(corpora)


def _token_columns(rows: Rows) -> Iterator[tuple[str, Corpus]]:
    if isinstance(rows, SpanRows):
        yield from ((layout.names[0] or "", layout.corpus) for layout in rows.layouts)
    elif isinstance(rows, Transform):
        for side, parent in rows.sides.items():
            for column, corpus in _token_columns(parent):
                yield f"{side}_{column}" if side else column, corpus
    else:
        for _, parent, _ in parents_of(rows, 0):
            yield from _token_columns(parent)


def is_mixture(rows: Rows) -> bool:
    return any(parent.name is not None for parent in parents_of(rows, 0))


def holds_mixture(rows: Rows) -> bool:
    return any(map(is_mixture, lineage(rows)))


def sources_in(rows: Rows, path: Path = ()) -> Iterator[tuple[Path, Rows]]:
    """Yields each source at any depth, before those within it."""
    for name, parent, _ in parents_of(rows, 0):
        inner = path if name is None else (*path, name)
        if name is not None:
            yield inner, parent
        yield from sources_in(parent, inner)


def paths_drawn(rows: Rows, draws: int, path: Path = ()) -> Iterator[Path]:
    """Yields the path of each source, at any depth, that the first `draws` draws reach."""
    for name, parent, count in parents_of(rows, draws):
        if count:
            inner = path if name is None else (*path, name)
            if name is not None:
                yield inner
            yield from paths_drawn(parent, count, inner)


def leaves_of(rows: Rows) -> dict[str, Rows]:
    """Returns the leaves in order, by paths such as "web/de"."""
    leaves = {"/".join(path): each for path, each in sources_in(rows) if not holds_mixture(each)}
    return leaves or {UNMIXED: rows}


def passes_draws_on(rows: Rows) -> bool:
    """Whether each draw of these rows is the same draw of one parent."""
    if isinstance(rows, Transform):
        return len(rows.sides) == 1
    return isinstance(rows, IndexRows) and rows.keeps_order


def unwrapped(rows: Rows) -> Rows:
    """Returns what lies under all the `map`s, `repeat`s and the like."""
    while isinstance(rows, Transform | IndexRows) and passes_draws_on(rows):
        rows = rows.parent
    return rows


def rewrapped(rows: Rows, change: Callable[[Rows], Rows]) -> Rows:
    """Returns a copy of the rows, with `change` applied to what `unwrapped` gives."""
    if not (isinstance(rows, Transform | IndexRows) and passes_draws_on(rows)):
        return change(rows)
    wrapper = copy.copy(rows)
    wrapper.parent = rewrapped(rows.parent, change)
    if isinstance(wrapper, Transform):
        wrapper.sides = dict.fromkeys(wrapper.sides, wrapper.parent)
    return wrapper
