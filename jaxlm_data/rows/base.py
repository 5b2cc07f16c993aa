"""`Rows`, the one interface that everything composes through.

Rows are a pure function from (index, epoch) to a dict of arrays. Every kind is one of four things:

- `SpanRows` say which tokens of a corpus a row holds (`span_rows.py`).
- `IndexRows` say which row of their parent a row is (`index_rows.py`).
- A `Transform` works a row's values out from its parent's (`transform.py`).
- A `Mixture` says which source a row is drawn from (`mixture.py`).

In a later phase of a run, `Batches` also puts a `Continued` around a source (`continued.py`).

None of them reads anything itself. They only say where a row comes from, so that `reading.py` can
fill a whole batch in one pass, and so that the same answers serve `trace`, `locate` and states.
A plain subclass of `Rows`, with a `take` of its own, works too, but the library cannot see into it.

The methods here that make other rows import their modules late, since those import this one.
"""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from fractions import Fraction
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data import core
from jaxlm_data.arrays import Batch, Ints
from jaxlm_data.checks import as_int64, position_in
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.errors import DataError
from jaxlm_data.lazy import PicklesWithoutCache, cached_property
from jaxlm_data.order.ranges import parts_between, split_points, subset_ranges
from jaxlm_data.reprs import call_text, non_default
from jaxlm_data.rows.columns import Column, Columns, Shapes, assign_sides, columns_in, to_batch

ENDLESS = sys.maxsize  # the length of infinite rows, as in grain
_WINDOW = 16  # blocks

Settings = dict[str, Any]  # JSON


class Rows(PicklesWithoutCache):
    """A random-access sequence of training rows, each a dict of NumPy arrays. It is the base class
    of `Windows`, `Packed`, `Mixture` and every other kind of rows.

    `len(rows)` counts the rows in one epoch (one pass over the data), and is `sys.maxsize` for
    infinite rows. `rows[i]` is row `i` of epoch 0. A row depends only on its index and its epoch,
    so there is no iterator state to save.

    A subclass needs only `__len__` and `take`, but a resume can then check only its name and
    length. One that reads a corpus or other rows should subclass `SpanRows`, `IndexRows` or
    `Transform` instead, which can also be traced and are checked in full.

    >>> class Counting(jd.Rows):
    ...     def __len__(self):
    ...         return 100
    ...
    ...     def take(self, indices, epochs=0):
    ...         return {"tokens": np.add.outer(indices, np.arange(3))}
    >>> Counting().subset("0.5-1")[2]
    {'tokens': array([52, 53, 54], dtype=int32)}

    Raises:
        IndexError: In `rows[i]`, the index is out of range.
        NotImplementedError: A subclass is used without defining `__len__` or `take`.
    """

    _is_plain: ClassVar[bool] = True  # False for the four bases, which say what they are made from
    _options: Any = None  # a built-in kind's `Options`; a user's kind may use the name otherwise

    def __new__(cls, /, *arguments: Any, **options: Any) -> Self:
        rows = super().__new__(cls)
        vars(rows)["_arguments"] = arguments, options
        return rows

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__.")

    def take(self, indices: ArrayLike, epochs: ArrayLike = 0) -> Batch:
        """Reads many rows at once, and returns a dict of arrays whose first axis follows `indices`.

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(9)]), 2)
        >>> rows.take([3, 0])["tokens"].tolist()
        [[6, 7], [0, 1]]

        Args:
            indices: The rows to read, as a flat list or array. Negative indices are not allowed.
            epochs: The epoch to read them at: one number, or one for each index. Shuffles and
                random masks differ by epoch.

        Raises:
            IndexError: An index is out of range.
            TypeError: The indices or epochs are not integers.
            ValueError: `indices` is not flat, or an epoch is negative.
            DataError: A file cannot be read, or has changed.
        """
        from jaxlm_data.rows.reading import ReadPlan

        rows, passes = as_int64("indices", indices).copy(), as_int64("epochs", epochs)
        if rows.ndim != 1 or passes.shape not in ((), rows.shape):
            raise ValueError("take needs a flat list of indices, and one epoch or one for each.")
        if not len(rows):
            return {name: np.empty((0, *c.shape), c.dtype) for name, c in columns_of(self).items()}
        if not core.all_below(rows, len(self)):
            outside = rows[(rows < 0) | (rows >= len(self))][0]
            raise IndexError(f"Index {outside} is out of range for {len(self)} rows.")
        if passes.min() < 0:
            raise ValueError(f"Epochs must not be negative, but one is {passes.min()}.")
        plan = ReadPlan(self, rows, np.full(len(rows), passes), is_within_take=True)
        return next(plan.read(0, 1))

    def __getitem__(self, index: int) -> Batch:
        row = self.take([position_in(index, len(self), "rows")])
        return {name: values.reshape(values.shape[1:]) for name, values in row.items()}

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        if isinstance(self._options, Options):
            return repr(self._options)
        return f"{type(self).__name__}(rows={len(self)})"

    @cached_property
    def shapes(self) -> Shapes:
        """The shape of each column in one row, by the column's name.

        >>> jd.Windows(jd.Corpus.from_documents([range(9)]), 4).shapes
        {'tokens': (4,), 'targets': (4,), 'mask': (4,)}
        """
        return {name: column.shape for name, column in columns_of(self).items()}

    def shuffle(
        self,
        seed: int,
        *,
        block: int | None = None,
        window: int | None = None,
        group: int | None = None,
    ) -> Rows:
        """Returns the rows in a random order, which is new in each epoch. It is a global shuffle
        that needs no buffer and no index table.

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(5)]), 1, targets=False)
        >>> rows.shuffle(1).repeat(2).take(range(10))["tokens"].ravel().tolist()
        [4, 3, 2, 1, 0, 4, 1, 2, 0, 3]
        >>> rows = jd.Examples(jd.Corpus.from_documents([[1] * 2, [1] * 9] * 4), 8)
        >>> rows.shuffle(1, group=2).take(range(8))["mask"].sum(1).tolist()
        [1, 1, 8, 8, 1, 1, 8, 8]

        Args:
            seed: A non-negative integer that decides the order.
            block: Shuffles blocks of this many consecutive rows instead, and then the rows within
                each window of blocks. That suits storage where one read costs far more than one
                row, such as a bucket or a compressed file. Give `window` too.
            window: With `block`, how many blocks are shuffled together. Make it about the number
                of rows that a global batch takes from these, as in `block=128, window=512` for
                batches of 512. By default it is 16, which mixes a large batch poorly.
            group: Gives each so many neighbours like lengths, without their padding, so that
                `Batches(buckets=…)` can cut it off. Make it the batch size. It keeps a table of the
                rows by length in the cache.

        Raises:
            TypeError: An argument is not an integer.
            ValueError: The rows are infinite, or include a mixture with stages; an argument is
                out of range; `window` comes without `block`, or `group` with it; or with `group`,
                the rows' lengths are not known or not the same in each epoch.
        """
        from jaxlm_data.rows.grouping import GroupShuffle
        from jaxlm_data.rows.index_rows import BlockShuffle, Shuffle

        if block is not None and group is not None:
            raise ValueError("group takes its rows from all over, and block does not. Give one.")
        if block is not None:
            return BlockShuffle(self, seed, block, _WINDOW if window is None else window)
        if window is not None:
            raise ValueError("window counts blocks, so it needs block. Give both, or neither.")
        return Shuffle(self, seed) if group is None else GroupShuffle(self, seed, group)

    def repeat(self, epochs: int | None = None) -> Rows:
        """Returns several epochs of the rows, one after another, or infinitely many. Shuffle before
        repeating, so that each epoch has its own order.

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(3)]), 1, targets=False)
        >>> rows.repeat(2).take(range(6))["tokens"].ravel().tolist()
        [0, 1, 2, 0, 1, 2]

        Args:
            epochs: How many passes to make. None repeats forever.

        Raises:
            TypeError: `epochs` is not an integer.
            ValueError: The rows are empty or already infinite, or `epochs` is below 1.
        """
        from jaxlm_data.rows.index_rows import Repeat

        return Repeat(self, epochs)

    def sample(self, seed: int) -> Rows:
        """Returns an infinite sequence of rows, drawn uniformly at random with replacement.

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(10)]), 1, targets=False)
        >>> rows.sample(1).take(range(6))["tokens"].ravel().tolist()
        [8, 7, 7, 1, 3, 1]

        Args:
            seed: A non-negative integer that decides the draws.

        Raises:
            TypeError: `seed` is not an integer.
            ValueError: The rows are empty, infinite, or include a mixture with stages; or `seed` is
                negative.
        """
        from jaxlm_data.rows.index_rows import Sample

        return Sample(self, seed)

    def subset(self, spec: str) -> Rows:
        """Returns the rows in some fractional ranges, such as "0-0.9" for the first 90%.

        It always holds the same rows, those of epoch 0, so shuffle and mask after it, not before.

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(10)]), 1, targets=False)
        >>> [int(row["tokens"][0]) for row in rows.subset("0-0.2,0.5-0.7")]
        [0, 1, 5, 6]

        Args:
            spec: Ranges "start-stop" of fractions from 0 to 1, separated by commas. Each keeps the
                rows from `int(len(rows) * start)` up to, but not including, `int(len(rows) *
                stop)`.

        Raises:
            TypeError: `spec` is not a string.
            ValueError: The ranges are malformed, overlap or hold no row; or the rows are infinite.
        """
        from jaxlm_data.rows.index_rows import Subset

        count = finite_length(require_rows(self, "subset"), "subset")
        return Subset(self, subset_ranges(spec, count, "rows"))

    def split(self, *weights: float) -> tuple[Rows, ...]:
        """Splits the rows into consecutive, disjoint parts, such as a training and a validation
        set.

        Each part always holds the same rows, those of epoch 0, so nothing leaks between them.
        Shuffle and mask after the split, not before.

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(100)]), 1, targets=False)
        >>> train, valid = rows.split(9, 1)
        >>> len(train), len(valid)
        (90, 10)

        Args:
            *weights: The relative size of each part.

        Raises:
            TypeError: A weight is not a number.
            ValueError: There is only one weight, a weight is not positive, a part would be empty,
                or the rows are infinite.
        """
        from jaxlm_data.rows.index_rows import Subset

        points = split_points(weights, finite_length(require_rows(self, "split"), "split"))
        return tuple(Subset(self, part) for part in parts_between(points, f"{len(self)} rows"))

    def map(self, fn: Callable[..., Mapping[str, ArrayLike]], *, seed: int | None = None) -> Rows:
        """Returns the rows with a function applied lazily, to many rows at a time.

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(9)]), 4)
        >>> rows.map(lambda batch: batch | {"weights": batch["mask"] / 2})[0]["weights"]
        array([0.5, 0.5, 0.5, 0.5], dtype=float32)

        Args:
            fn: Takes a dict of arrays whose first axis counts rows, which it may change in place,
                and returns such a dict. A row's result must not depend on the other rows. Integers
                become int32, and floats float32.
            seed: With a seed, `fn` gets a second argument: a uint64 key for each row, new in each
                epoch, for `random_integers` and `random_floats`.

        Raises:
            TypeError: `fn` is not callable; or, when rows are read, it returns no dict of numbers.
            ValueError: When rows are read, `fn` returns a different number of rows.
        """
        from jaxlm_data.rows.transform import Map

        return Map(self, fn, seed)

    def settings(self) -> Settings:
        """Returns everything that decides these rows, as a JSON dict. A saved state holds it, and a
        resume refuses any change in it.

        In a subclass of `SpanRows`, `IndexRows` or `Transform`, add your own arguments to
        `super().settings()`. The corpus and the parent rows are checked already. A plain subclass
        of `Rows` is known only by its name and length.

        >>> class Scaled(jd.Transform):
        ...     def settings(self):
        ...         return super().settings() | {"scale": 2}
        >>> Scaled(jd.Windows(jd.Corpus.from_documents([range(9)]), 4)).settings()
        {'kind': 'Scaled', 'seed': 0, 'scale': 2}
        """
        if isinstance(self._options, Options):
            return self._options.to_settings()
        return {"kind": type(self).__name__, "rows": len(self)}

    def filler(self) -> dict[str, int]:
        """Returns the value that each column takes in a row which only fills the last batch."""
        fillers = [filler_of(parent.rows) for parent in self._parents_at(0)]
        return {"mask": 0} | {name: value for each in fillers for name, value in each.items()}

    # The rest is what the library asks of a kind. `tree.py` says what draws are.

    def _parents_at(self, draws: int) -> list[Parent]:
        """Returns the rows that these are made from, with their part of the first `draws`."""
        return []

    def _settings_before(self, draws: int) -> Settings | None:
        """Returns only what decides the first `draws` draws, so that a resume may change the rest.

        None leaves these rows out of a state, where each draw is the same draw of the parent.
        """
        later_epochs = {"rows": len(self)} if draws > len(self) else {}
        return self.settings() | later_epochs

    def _rows_per_epoch(self) -> float | None:
        """None leaves it to the parents. Ask `tree.epoch_sizes`, which follows those."""
        return None if len(self) == ENDLESS else len(self)

    def _declare_columns(self) -> Columns | None:
        """Returns the columns if they are known without reading."""
        return None

    def _wrapped_rows(self) -> Rows | None:
        """Returns the one parent, if each draw of these rows is the same draw of that."""
        return None

    def _wrap_instead(self, parent: Rows) -> Rows:
        """Returns a copy that has another parent in place of `_wrapped_rows()`."""
        raise NotImplementedError

    def _deal_rows(self, indices: Ints, epochs: Ints) -> Deal:
        """For a mixture, returns which row of which source each of the given rows is."""
        raise NotImplementedError

    def _steady_shares(self) -> list[Fraction] | None:
        """For a mixture without stages, returns each source's share."""
        return None

    def _check_draws(self, draws: int) -> None:
        """For a mixture, raises `ValueError` if so many draws would break its `max_epochs`."""

    @cached_property
    def _arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What its class was called with, so that a later phase can make a user's kind again.

        A pickle leaves them out, since they need not be fit for one.
        """
        return (), {}

    @cached_property
    def _column_table(self) -> Columns:
        declared = self._declare_columns()
        if declared and not has_own_take(self):
            return declared
        rows = require_rows(self, "Learning the columns")
        if declared:
            rows = copy.copy(self)  # whose `take` may ask for `shapes`, and gets the base's
            vars(rows)["shapes"] = {name: column.shape for name, column in declared.items()}
        first = to_batch(self, rows.take(np.zeros(1, np.int64), np.zeros(1, np.int64)), 1)
        return assign_sides(columns_in(first), declared or parent_columns(self))


class Options:
    """The arguments of a built-in kind, once it has checked them. Each is an attribute.

    A kind stores them here and nowhere else. Its repr and its settings are derived from them, and
    `kind(*inputs, **options)` makes the same rows again.

    Args:
        inputs: The corpora or rows that it was given.
        _outside_state: The options that a state need not hold, since they move no row.
        _later: The options that were added after the kind's first release. A state holds one only
            if it differs from its default, so that the states from before still match.
    """

    def __init__(
        self,
        kind: type[Rows],
        *inputs: object,
        _outside_state: Collection[str] = (),
        _later: Collection[str] = (),
        **options: Any,
    ) -> None:
        vars(self).update(options)
        self._kind, self._inputs = kind, inputs
        later = {name: options[name] for name in _later}
        self._not_in_state = (*_outside_state, *(later.keys() - non_default(kind, later).keys()))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __repr__(self) -> str:
        return call_text(self._kind, *map(repr, self._inputs), **self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def to_settings(self) -> Settings:
        kept = {name: v for name, v in self.to_dict().items() if name not in self._not_in_state}
        return {"kind": self._kind.__name__, **kept}


class Parent(NamedTuple):
    rows: Rows
    draws: int
    source: str | None = None  # its name, in a mixture
    prefix: str = ""  # before its columns' names, in a `Zip`


class Deal(NamedTuple):
    """Some rows of a mixture as rows of its sources, sorted by source."""

    order: Ints  # where each stood among the rows that were asked for
    sources: Ints
    indices: Ints
    epochs: Ints
    runs: list[tuple[str, Rows, slice]]  # each source that has any, with its name and its part
    labels: tuple[str, ...]  # the columns that the mixture sets
    leaves: Callable[[Deal], Ints]  # works out the column `leaf`


def columns_of(rows: Rows) -> Columns:
    """Returns the columns. If the kind does not declare them, it reads the first row, once."""
    return rows._column_table


def parent_columns(rows: Rows) -> Columns:
    """Returns the columns of all the parents, as they are named once they lie side by side."""
    columns = {}
    for parent in rows._parents_at(0):
        for name, column in columns_of(parent.rows).items():
            side = None if column.side is None else parent.prefix + column.side
            columns[parent.prefix + name] = Column(column.shape, column.dtype, side)
    return columns


def filler_of(rows: Rows) -> dict[str, int]:
    """A plain subclass may use the name `filler` for a value of its own."""
    return rows.filler() if callable(rows.filler) else Rows.filler(rows)


def has_own_take(rows: Rows) -> bool:
    return type(rows).take is not Rows.take


def require_rows(rows: Rows, purpose: str) -> Rows:
    if not len(rows):
        raise ValueError(
            f"{purpose} needs at least one row, but {rows!r:.300} is empty. Give it more data, or "
            "rows that drop less of it: shorter ones, Windows with remainder='pad', or if "
            "long='drop' left the documents out, longer ones."
        )
    return rows


def finite_length(rows: Rows, purpose: str) -> int:
    if len(rows) == ENDLESS:
        raise ValueError(
            f"{purpose} needs finite rows, but these are infinite. Do it before repeat(), "
            "sample() or mixing, or give the mixture a size."
        )
    return len(rows)


def as_rows(name: str, value: object) -> Rows:
    """Returns rows as they are, and wraps any other object that has `len` and indexing."""
    return value if isinstance(value, Rows) else Foreign(name, value)


class Foreign(Rows):
    """Rows from another library: anything with `len` and indexing that gives dicts of arrays."""

    def __init__(self, name: str, source: Any) -> None:
        indexable = hasattr(source, "__len__") and hasattr(source, "__getitem__")
        if isinstance(source, str | os.PathLike):
            raise TypeError(
                f"{name} must be Rows, but is the {type(source).__name__} {source!r:.80}. Open "
                "files with jd.Windows(jd.Corpus(path), length), or with jd.Samples(path) if they "
                "hold rows."
            )
        if not indexable or isinstance(source, Corpus | Mapping):
            raise TypeError(
                f"{name} must be Rows, or have len and indexing that gives dicts of arrays, but "
                f"is a {type(source).__name__}. Make rows of a corpus with Windows or Packed, as "
                "in jd.Windows(corpus, length)."
            )
        self._name, self._source, self._length = name, source, len(source)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"{type(self._source).__name__}(rows={len(self)})"

    def take(self, indices: ArrayLike, epochs: ArrayLike = 0) -> Batch:
        numbers = np.asarray(indices).tolist()
        rows = [self._source[number] for number in numbers]
        layouts = [_shapes_of(row) for row in rows]
        for number, row, layout in zip(numbers, rows, layouts, strict=True):
            if not layout:
                raise TypeError(
                    f"{self._name} must give dicts of arrays, but gave {row!r:.80}. Make a corpus "
                    "of ids with jd.Corpus.from_documents, or of text with jd.tokenize."
                )
            if texts := [name for name, value in row.items() if isinstance(value, str)]:
                raise TypeError(
                    f"In {self._name}, column {texts[0]!r} must hold integers, but is text. Leave "
                    "it out, or make a corpus of it with jd.tokenize or jd.prepare."
                )
            if layout != layouts[0]:
                raise DataError(
                    f"All rows of {self._name} must have the same columns and shapes, but row "
                    f"{number} has {layout} and row {numbers[0]} has {layouts[0]}."
                )
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        return to_batch(self._name, columns, len(rows))


def _shapes_of(row: object) -> Shapes:
    """Returns the shape of each column; or none, for what is not a dict."""
    return {name: np.shape(row[name]) for name in row} if isinstance(row, Mapping) else {}
