"""What a column beside the token ids means, for `Corpus`, `Samples` and `prepare` alike.

Other tools keep padding, the scored tokens and the ends of packed documents in columns of their
own. `MEANINGS` lists those that we honour, and `interpret` turns them into one answer.

The hard part is every other column. An id or a score must need no ceremony, but one that has a
value for each token or segment may change what a model should learn, and is refused. Names alone
cannot tell the two apart, so `find_meanings` also looks at the first records. A column that has no
values there is judged by `find_significant`, where it first has some.

For a corpus, `Findings` does that in one pass over a file, and copies no token. It keeps the
padding and the unscored tokens as ranges of the stored arrays. The corpus reads around the first,
and makes its mask from the second.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import NO_INTS, Array, Ints, count_up, run_starts
from jaxlm_data.checks import how_to_ignore
from jaxlm_data.errors import DataError
from jaxlm_data.formats.base import LIBRARY, PLAIN, Shard, StoredArray

PADDING = "padding"  # 0 is padding. Values above 1 number the documents of a packed record.
SEGMENTS = "segments"  # each run of one number is a document, or else padding
SCORED = "scored"  # 1 where the token counts in the loss
LABELS = "labels"  # the token again where it counts, and a negative number elsewhere
POSITIONS = "positions"  # a document begins at each 0
LENGTHS = "lengths"  # of the record's documents
ZEROS = "zeros"  # a tokenizer adds it unasked, and it says nothing while it is all 0

_NAMES = {
    PADDING: "attention_mask attention_masks attn_mask input_mask",
    SEGMENTS: "segment_ids segmentation",
    SCORED: "loss_mask completion_mask assistant_masks assistant_mask assistant_tokens_mask "
    "label_mask labels_mask",
    LABELS: "labels targets",
    POSITIONS: "position_ids positions position",
    LENGTHS: "seq_lengths seq_lens doc_lens",
    ZEROS: "token_type_ids special_tokens_mask",
}
MEANINGS = {name: meaning for meaning, names in _NAMES.items() for name in names.split()}

_TOKENS = re.compile(r"(input_ids|token_ids|tokens|ids)$")
_OTHER_TOKENS = re.compile(r"(input_ids|token_ids|tokens)$")
_DESCRIBES_TOKENS = re.compile(
    r"(.*_)?(labels|targets|masks?|weights?|segmentation|segment_ids|positions?|position_ids"
    r"|log_?probs|logps|logits|advantages|seq_?lens|seq_lengths|seq_start_id|type_ids"
    r"|(loss|mask|masking)_spans)"
)
_SHIFTED_PACKS = "seq_start_id"  # Megatron-Bridge's, which shows even in a record of one document
_NO_NUMBER = (str, bytes, dict)
_FEW = 8  # values in a list
_MOST_BOUNDS = 1 << 24  # values in a record that are read to see whether they are bounds


class Lists(NamedTuple):
    """One column of a run of records, each of which has a list of numbers in it.

    Attributes:
        ends: Of each record's values, counted from the start of the run.
        dtype: Of the values. It is "" if they are not plain numbers, and cannot be read.
        values: Returns them, joined. A format that reads in place fetches them only then.
        blocks: As in `StoredArray`, with values counted from the start of the run.
        encoding: Of those blocks.
    """

    ends: Ints
    dtype: str
    values: Callable[[], Array]
    blocks: Ints | None = None
    encoding: str = PLAIN

    @classmethod
    def of(cls, values: Array, ends: Ints) -> "Lists":
        return cls(ends, values.dtype.str, lambda: values)

    @property
    def size(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0

    @property
    def lengths(self) -> Ints:
        return np.diff(self.ends, prepend=0)


ListsByColumn = dict[str, Lists]  # for a run of records


def lists_of(name: str, value: object) -> Lists | None:
    """Takes a field of one record of Python values. Text and lone numbers give None."""
    if isinstance(value, str | bytes) and is_mask(name):  # a list that was serialized
        return Lists(np.array([len(value)]), "", lambda: np.array(None))
    if not isinstance(value, list) or (value and all(isinstance(v, _NO_NUMBER) for v in value)):
        return None
    try:
        values = np.array(value)
    except ValueError:  # lists of different lengths
        values = np.array(None)
    if values.ndim != 1 or values.dtype.kind not in "iufb":
        return Lists(np.array([len(value)]), "", lambda: np.array(None))
    return Lists.of(values, np.array([len(value)]))


class BadColumn(ValueError):
    """A column's values do not fit what its name means."""

    def __init__(self, name: str, fault: str, remedy: str = "Write it again") -> None:
        super().__init__(
            f"{name!r} {fault}. {remedy}; or, if it has no bearing on training, "
            f"{how_to_ignore(name)}."
        )


class NotUnderstood(DataError):
    """Some columns may matter, and their meaning is unknown."""

    def __init__(self, where: str, names: list[str], ignored_as: list[str] | None = None) -> None:
        self.names = names
        super().__init__(
            f"{where} has {', '.join(map(repr, names))} beside its tokens, with a value for each "
            "token or segment, which is not understood. If that has no bearing on training, "
            f"{how_to_ignore(*(ignored_as or names))}."
        )

    def __reduce__(self) -> tuple[object, ...]:
        return DataError, self.args  # as a worker sends it


class Interpretation(NamedTuple):
    """What the columns of a run of records say.

    Attributes:
        kept: For each stored token, whether it is not padding. None stands for all.
        scored: For each stored token, whether it counts in the loss. None stands for all.
        record_ends: Of the records, counted in kept tokens.
        cuts: The places, counted likewise, where a document begins inside a record.
        telling: The columns that say more than the tokens do by themselves.
    """

    kept: Array | None
    scored: Array | None
    record_ends: Ints
    cuts: Ints | None
    telling: list[str]

    @property
    def ends(self) -> Ints:
        """Of the documents, counted in kept tokens."""
        if self.cuts is None:
            return self.record_ends
        return np.sort(np.append(self.record_ends, self.cuts))


def describes_tokens(name: str) -> bool:
    """Whether a column is named as one that describes tokens, and so does not hold them."""
    return name in MEANINGS or bool(_DESCRIBES_TOKENS.fullmatch(name))


def is_mask(name: str) -> bool:
    """Whether a column is a mask, and so matters whatever its type. Labels may be just a class."""
    return MEANINGS.get(name) in (PADDING, SCORED)


def is_plainly_harmless(name: str, value: object) -> bool:
    """Whether a field of one record needs no closer look, as most do not."""
    if not isinstance(value, list):
        return not is_mask(name)
    return len(value) <= 1 and not describes_tokens(name)


def related_columns(
    tokens: str, names: Iterable[str], ignore: Collection[str], usual: str | None = None
) -> dict[str, str]:
    """Maps each column that may describe `tokens` to its name without the prefix of `tokens`.

    Where records have several sequences, those of "chosen_input_ids" begin with "chosen_".

    Args:
        tokens: The column that is read.
        names: The columns that may have several numbers in a record.
        ignore: The columns to leave out.
        usual: The column that would be read by default, if there is one.
    """
    others = [name for name in names if name != tokens]
    prefix = _TOKENS.sub("", tokens) if _TOKENS.search(tokens) else f"{tokens}_"
    is_alone = not (usual or describes_tokens(tokens) or any(map(_OTHER_TOKENS.search, others)))
    if tokens != usual and not is_alone:
        others = [name for name in others if name.startswith(prefix)]
    return {name: name.removeprefix(prefix) for name in others if name not in ignore}


def find_meanings(
    where: str, tokens: Lists, sample: Mapping[str, Lists | None], words: Mapping[str, str]
) -> dict[str, str]:
    """Returns the meaning of each column that has one, and refuses any other that may matter.

    Args:
        where: The file, for messages.
        tokens: Of some records.
        sample: Each related column of those records, or None for one that cannot be read.
        words: Each related column's name less the tokens' prefix, as `related_columns` gives it.
    """
    known: dict[str, str] = {}
    unknown: dict[str, Lists | None] = {}
    for name, lists in sample.items():
        word = words[name]
        if word == _SHIFTED_PACKS:
            raise DataError(
                f"{where} has the column {name!r} of Megatron-Bridge's packs, whose loss_mask is "
                "shifted, and which are not read. Write them again with each example's length in "
                "'seq_lengths' instead, and with the mask moved one place to the right."
            )
        # A tf.train.Example keeps a lone number, such as a class, as a list.
        is_scalar = lists is not None and lists.lengths.max(initial=0) <= 1
        is_class = MEANINGS.get(word) in (LABELS, POSITIONS) and tokens.lengths.max(initial=0) > 1
        if is_scalar and (is_class or word not in MEANINGS):
            continue
        if word in MEANINGS and lists is not None and lists.dtype:
            known[name] = MEANINGS[word]
        else:
            unknown[name] = lists
    refused = [
        name
        for name, lists in unknown.items()
        if describes_tokens(words[name])
        or (lists and _follows_tokens(lists, tokens, sample, known))
    ]
    if refused:
        raise NotUnderstood(where, refused)
    return known


def find_significant(tokens: str, run: ListsByColumn, names: Iterable[str]) -> list[str]:
    """Returns the columns among `names` that `find_meanings` would honour or refuse."""
    found = []
    for name, word in related_columns(tokens, names, (), tokens).items():
        try:
            found += list(find_meanings("", run[tokens], {name: run[name]}, {name: word}))
        except DataError:
            found.append(name)
    return found


def refuse_late(where: str, words: Mapping[str, str]) -> None:
    """Refuses the columns that matter in later records, if there are any.

    Args:
        words: Those columns, as `related_columns` gives them.
    """
    for name, word in words.items():
        if word in MEANINGS:
            raise DataError(f"{where}: {BadColumn(name, 'must be in every record, or in none')}")
    if words:
        raise NotUnderstood(where, list(words))


def _follows_tokens(
    column: Lists, tokens: Lists, sample: Mapping[str, Lists | None], known: Mapping[str, str]
) -> bool:
    """Whether in every record it has a value for each token or document, or cuts the tokens up."""
    counts, lengths = column.lengths, tokens.lengths
    has_any = counts > 0
    if (counts == lengths)[has_any].all() or _are_for_targets(counts[has_any], lengths[has_any]):
        return True
    dividing = {name: each for name, each in known.items() if each not in (SCORED, LABELS, ZEROS)}
    try:
        reading = interpret(tokens, {n: each for n in dividing if (each := sample[n])}, dividing)
    except BadColumn:
        return False  # which is reported when that column is read
    documents = np.diff(reading.ends.searchsorted(reading.record_ends, "right"), prepend=0)
    if (counts == documents)[has_any].all():
        return True
    if (
        column.dtype[1:2] not in ("i", "u")
        or (counts > np.minimum(lengths + 1, _MOST_BOUNDS)).any()
    ):
        return False
    records = np.split(column.values().astype(np.int64), column.ends[:-1])
    return all(map(_are_bounds, records, lengths))


def _are_for_targets(counts: Ints, lengths: Ints) -> bool:
    """Whether there is a value for each token but the first. A short list may be so by chance."""
    return bool((counts == lengths - 1).all()) and counts.max(initial=0) > _FEW


def _are_bounds(values: Ints, length: int) -> bool:
    """Whether they may be the lengths, starts or ends of the parts of a record."""
    if not len(values) or (values.min() >= 0 and values.sum() == length):
        return True
    rise = (np.diff(values, prepend=0, append=length) >= 0).all()
    return bool(rise and values[-1] >= len(values) - 1 and (not values[0] or values[-1] == length))


def interpret(
    tokens: Lists, columns: Mapping[str, Lists], meanings: Mapping[str, str]
) -> Interpretation:
    """Applies what `find_meanings` found to the values of some records. Raises `BadColumn`."""
    telling: dict[str, Array] = {}
    for name, meaning in meanings.items():
        values = _read_column(name, columns[name], meaning, tokens)
        if not _says_nothing(values, columns[name], meaning, tokens):
            telling[name] = values
    kept = scored = None
    for name, values in telling.items():
        if meanings[name] == PADDING:
            if values.min() < 0:
                raise BadColumn(name, "must be 0 for padding and 1 for a token, but is negative")
            kept = _both(kept, values != 0)
        elif meanings[name] == SEGMENTS and PADDING not in meanings.values():
            kept = _both(kept, ~_is_padding(values, tokens))
    kept = None if kept is None or kept.all() else kept
    record_ends = tokens.ends if kept is None else _among_kept(tokens.ends, kept)
    cuts = []
    for name, values in telling.items():
        meaning = meanings[name]
        if meaning == SCORED:
            if np.count_nonzero(values >> 1):
                raise BadColumn(name, "must have a 0 or 1 for each token, but has other values")
            scored = _both(scored, values != 0)
        elif meaning == LABELS:
            scored = _both(scored, _is_labelled(name, values, tokens.values(), kept))
        elif meaning == ZEROS:
            raise BadColumn(name, "is not all 0, and no row has a place for it", "Leave it out")
        elif meaning == LENGTHS:
            cuts.append(_cuts_by_lengths(name, values, columns[name], tokens, kept, record_ends))
        elif meaning != PADDING or values.max() > 1:
            numbers = values if kept is None else values[kept]
            by_positions = meaning == POSITIONS
            cuts.append(
                _cuts_by_positions(name, numbers, record_ends)
                if by_positions
                else run_starts(numbers)
            )
    inside = np.setdiff1d(np.concatenate(cuts), np.append(record_ends, 0)) if cuts else ()
    return Interpretation(
        kept, scored, record_ends, np.asarray(inside) if len(inside) else None, [*telling]
    )


def _read_column(name: str, column: Lists, meaning: str, tokens: Lists) -> Array:
    if meaning != LENGTHS and column.ends.tobytes() != tokens.ends.tobytes():
        if meaning == LABELS:
            raise _labels_differ(name)
        raise BadColumn(name, "must have a value for each token, but their numbers differ")
    return whole_numbers(name, column)


def whole_numbers(name: str, column: Lists) -> Array:
    values = column.values()
    if values.dtype.kind not in "iufb":
        raise BadColumn(name, "must be a flat list of numbers")
    if values.dtype.kind == "f":
        if not (np.abs(values) < 2**31).all() or (values != np.round(values)).any():
            raise BadColumn(name, "must hold whole numbers, since no row has a place for weights")
        return values.astype(np.int64)
    return values.view(np.uint8) if values.dtype.kind == "b" else values


def _says_nothing(values: Array, column: Lists, meaning: str, tokens: Lists) -> bool:
    if meaning == LABELS:
        return not np.count_nonzero(values != tokens.values())  # quicker than `any` on a record
    if meaning == POSITIONS:
        return np.array_equal(values, count_up(0, tokens.lengths))
    if meaning == LENGTHS:
        return bool((column.lengths == 1).all()) and np.array_equal(values, tokens.lengths)
    return not np.count_nonzero(values if meaning == ZEROS else values != 1)


def _both(one: Array | None, other: Array) -> Array:
    return other if one is None else one & other


def _among_kept(places: Ints, kept: Array) -> Ints:
    return places - (~kept).nonzero()[0].searchsorted(places)


def _is_padding(segments: Array, tokens: Lists) -> Array:
    """Most tools number segments from 1, and padding 0. Others begin at 0, and pad with -1.

    So a record's leading zeros are ambiguous. They are padding if they stand over one repeated id.
    """
    is_padding, ids, lengths = segments <= 0, tokens.values(), tokens.lengths
    starts, stops = (tokens.ends - lengths)[lengths > 0], tokens.ends[lengths > 0]
    for start, stop in np.c_[starts, stops][segments[starts] == 0].tolist():
        leading = start + run_starts(segments[start:stop])[1]
        if (ids[start:leading] != ids[start]).any():
            is_padding[start:leading] = False
    return is_padding


def _is_labelled(name: str, labels: Array, tokens: Array, kept: Array | None) -> Array:
    is_labelled = labels >= 0
    if np.count_nonzero(_both(kept, is_labelled & (labels != tokens))):
        raise _labels_differ(name)
    return is_labelled


def _labels_differ(name: str) -> BadColumn:
    return BadColumn(
        name,
        "must repeat the ids, unshifted, with -100 where there is no loss",
        "If they are tags or shifted targets, pass them to Corpus.from_documents(ids, labels=…)",
    )


def _cuts_by_positions(name: str, positions: Array, record_ends: Ints) -> Ints:
    """A record may begin at any position, as one does that continues a document."""
    breaks = np.flatnonzero(np.diff(positions.astype(np.int64)) != 1) + 1
    if positions[np.setdiff1d(breaks, record_ends)].any():
        raise BadColumn(name, "must count up by 1, or begin a document with 0")
    return breaks


def _cuts_by_lengths(
    name: str, lengths: Array, column: Lists, tokens: Lists, kept: Array | None, record_ends: Ints
) -> Ints:
    """The lengths count either the kept tokens, or the padding too."""
    ends = np.append(0, lengths.astype(np.int64).cumsum())
    if lengths.min(initial=0) >= 0:
        if np.array_equal(ends[column.ends], record_ends):
            return ends
        if kept is not None and np.array_equal(ends[column.ends], tokens.ends):
            return _among_kept(ends, kept)
    raise BadColumn(name, "must add up to the number of a record's tokens")


_MOST_DIVIDED, _STRETCH = 1 << 26, 1 << 22  # tokens of a flat array
_DIVIDING = (SEGMENTS, POSITIONS, LENGTHS)
_ARRAYS = ("padding", "unscored", "document_ends", "remasked", "cuts")


class Findings:
    """Takes a file's records run by run, and yields a cache entry for `apply_findings`.

    Args:
        where: The file, for messages.
        known: The meaning of each column.
        mask: The column that can be read in place as the loss mask, if no other adds to it.
    """

    def __init__(self, where: str, known: Mapping[str, str], mask: str | None) -> None:
        self._where, self._mask = where, mask
        self._known = {} if list(known) == [mask] else known  # the core checks a mask as it reads
        self._stored = self._kept = 0  # tokens so far, with and without padding
        self._telling: set[str] = set()
        self._is_divided = self._has_own_mask = False

    def add(self, tokens: Lists, run: ListsByColumn) -> cache.Pieces:
        """Yields more of each array.

        "padding" and "unscored" are the starts and stops of ranges of stored tokens. The rest count
        kept tokens: "cuts" begin documents inside records, and "remasked" begin the stretches where
        the mask differs from the stored one, for the corpus's fingerprint.
        """
        if not self._known:
            return
        try:
            reading = interpret(tokens, run, self._known)
        except BadColumn as error:
            raise DataError(f"{self._where}: {error}") from error
        kept, scored = reading.kept, reading.scored
        self._telling.update(reading.telling)
        if kept is not None:
            yield "padding", self._stored + _true_runs(~kept)
        if scored is not None:
            yield "unscored", self._stored + _true_runs(~scored)
            differs = scored != (run[self._mask].values() if self._mask else True)
            changes = _true_runs(differs if kept is None else differs[kept])[::2]
            self._has_own_mask |= bool(len(changes))
            yield "remasked", self._kept + changes if self._mask else NO_INTS
        if reading.cuts is not None:
            self._is_divided = True
            yield "cuts", self._kept + reading.cuts
        yield "document_ends", self._kept + reading.ends
        self._stored += tokens.size
        self._kept += int(reading.record_ends[-1]) if len(reading.record_ends) else 0

    def close(self) -> cache.Pieces:
        yield from ((name, NO_INTS) for name in _ARRAYS)
        facts = {
            "padding": self._stored - self._kept,
            "is_divided": self._is_divided,
            "has_own_mask": self._has_own_mask,
            "may_mask": bool({SCORED, LABELS} & set(self._known.values())),
            "telling": sorted(self._telling - {self._mask}),
        }
        yield "findings", cache.json_piece(facts)


def _true_runs(flags: Array) -> Ints:
    """Returns the start and the stop of each run of true values, in turn."""
    edges = run_starts(flags)[int(not flags[:1].any()) :]
    return edges[: len(edges) // 2 * 2]


def apply_findings(shard: Shard, found: cache.Arrays) -> None:
    """Gives a shard what `Findings` has found in its file."""
    facts, tokens = cache.json_in(found["findings"]), shard.arrays["tokens"]
    if facts["padding"]:
        shard.derived["padding"], shard.padding = found["padding"], facts["padding"]
    if facts["is_divided"] or (facts["padding"] and shard.documents is not None):
        shard.derived["document_ends"] = found["document_ends"]
        shard.documents = len(found["document_ends"])
    if facts["has_own_mask"] or (facts["may_mask"] and "loss_mask" not in shard.arrays):
        # The other files may need a mask, even if this one scores every token.
        shard.derived["unscored"] = found["unscored"] if facts["has_own_mask"] else NO_INTS
        shard.arrays["loss_mask"] = StoredArray(tokens.path, "u1", tokens.shape, encoding=LIBRARY)
    shard.derived |= {name: found[name] for name in ("remasked", "cuts") if len(found[name])}
    shard.honoured = facts["telling"]


class ArraySource(Protocol):
    """An array in a file, such as an HDF5 dataset."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __getitem__(self, rows: slice) -> Array: ...


def meanings_beside_flat(
    where: str, tokens: ArraySource, columns: Mapping[str, ArraySource], words: Mapping[str, str]
) -> dict[str, str]:
    sample = {name: _as_record(source) for name, source in columns.items()}
    return find_meanings(where, _as_record(tokens), sample, words)


def meanings_beside_rows(
    where: str, tokens: ArraySource, columns: Mapping[str, ArraySource], words: Mapping[str, str]
) -> dict[str, str]:
    """A row may hold several sequences, as Cerebras's do, whose length is then the last axis."""
    if len(tokens.shape) < 2 or not tokens.shape[0]:
        return {}
    length = tokens.shape[-1]
    first = Lists(np.array([length]), tokens.dtype.str, lambda: tokens[:1].ravel()[:length])
    sample = {name: _first_row(each) for name, each in columns.items() if len(each.shape) > 1}
    known = find_meanings(where, first, sample, words)
    for name in known:
        if columns[name].dtype.kind == "f":
            fault = BadColumn(name, "holds floats", "Store it as integers")
            raise DataError(f"{where}: {fault}")
    return known


def _as_record(source: ArraySource, rows: slice = slice(None)) -> Lists:
    """Takes a stretch of an array as one record, which is read only if its values are needed."""
    dtype = source.dtype.str if len(source.shape) == 1 else ""
    return Lists(np.array([len(range(source.shape[0])[rows])]), dtype, lambda: source[rows])


def _first_row(source: ArraySource) -> Lists:
    """Takes the first of some stored rows as a record. A row of shape (1, n) counts as flat."""
    sizes = [size for size in source.shape[1:] if size != 1] or [1]
    dtype = source.dtype.str if len(sizes) == 1 else ""
    return Lists(np.array(sizes[:1]), dtype, lambda: source[:1].ravel())


def apply_to_flat(
    shard: Shard,
    tokens: ArraySource,
    columns: Mapping[str, ArraySource],
    known: Mapping[str, str],
    mask: str | None = None,
) -> None:
    """Honours arrays that lie beside a flat array of tokens, which has no records."""
    size, dividing = tokens.shape[0], [name for name in known if known[name] in _DIVIDING]
    step = size if size <= _MOST_DIVIDED else _STRETCH

    def refuse_large(names: Iterable[str]) -> None:
        if step < size:
            raise DataError(
                f"{shard.path} has {size} tokens, but {list(names)} can divide at most "
                f"{_MOST_DIVIDED} in one file into documents. Store them in several files."
            )

    def scan() -> cache.Pieces:
        findings = Findings(shard.path, known, mask)
        for start in range(0, size, step):
            rows = slice(start, start + step if start + step < size else None)
            run = {name: _as_record(columns[name], rows) for name in known}
            yield from findings.add(_as_record(tokens, rows), run)
        yield from findings.close()

    if not known or not size:
        return
    if dividing:
        refuse_large(dividing)
    apply_findings(shard, found := cache.cached(None, scan))
    if shard.documents is not None:
        refuse_large(known)
    elif dividing:  # a file of one document, which others may follow
        shard.derived["document_ends"], shard.documents = found["document_ends"], 1
        shard.honoured = sorted({*shard.honoured, *dividing})
