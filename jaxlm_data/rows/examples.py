"""`Examples` and `Pairs`: the kinds that give each record a row of its own.

A record is a document, known by its number in the corpus as it was opened. That number must lead
back to the record and, where several corpora were made from the same records, to the same record in
each. So `prepare` writes an empty document, a *placeholder*, for a record that it leaves out, and
these kinds give it no row.

A long document is cut to its head or its tail, and a suffix is added after the cut. Most documents
already end in the EOS that is given as the suffix of `Examples`. That end is left out of their
spans, so that each row has it once. Only the tokens can tell, so a table in the cache remembers it.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import NO_INTS, Array, Batch, Ints
from jaxlm_data.checks import INT32_MAX, integer, name_list, one_of, token_ids
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.documents import documents_meeting
from jaxlm_data.corpus.gather import read
from jaxlm_data.corpus.layout import COLUMNS, Layout, Spans, require_corpus
from jaxlm_data.corpus.metadata import Values
from jaxlm_data.corpus.unread import Unread
from jaxlm_data.corpus.views import joint_key
from jaxlm_data.digests import digest
from jaxlm_data.lazy import cached_property
from jaxlm_data.lazy_table import Table
from jaxlm_data.order.ranges import Ranges
from jaxlm_data.rows.base import Options, Rows, Settings
from jaxlm_data.rows.columns import Column, Columns
from jaxlm_data.rows.span_rows import LONGEST, LeftOut, Reach, SpanRows
from jaxlm_data.rows.tree import walk

_AT_ONCE = 1 << 16  # documents
_TAKEN = (*COLUMNS, "encoder_tokens", "index", "source", "leaf", "document")  # names of columns


class _KeptDocuments:
    """Numbers the documents that are left when some get no row, from the tables of `build`."""

    def __init__(self, tables: cache.Arrays) -> None:
        self.dropped, self._kept_before = tables["dropped"], tables["kept_before"]
        self.facts = cache.json_in(tables["facts"])

    @staticmethod
    def build(dropped: Ints, /, **facts: object) -> cache.Pieces:
        yield "dropped", dropped
        yield "kept_before", dropped - np.arange(len(dropped))
        yield "facts", cache.json_piece(facts | {"dropped": digest(dropped.tolist())})

    def of_rows(self, rows: Ints) -> Ints:
        return rows + self._kept_before.searchsorted(rows, "right")

    def rows_of(self, documents: Ints) -> Ints:
        documents = np.unique(documents)
        before = self.dropped.searchsorted(documents)
        return (documents - before)[before == self.dropped.searchsorted(documents, "right")]

    def reach(self, corpus: Corpus, ranges: Ranges) -> Iterator[Reach]:
        """Yields the tokens of some ranges of rows, with those of the documents dropped between."""
        documents = self.of_rows(np.array(ranges))
        documents[np.array(ranges) == 0] = 0
        for start, stop in corpus.bounds[documents].tolist():
            yield Reach.between(corpus, start, stop)


def _cached(
    corpora: Sequence[Corpus], kind: str, build: Callable[[], cache.Pieces], **settings: object
) -> cache.Arrays:
    """Keeps what follows from all the documents of some corpora, which have as many each."""
    views = [corpus.view for corpus in corpora]
    settings["placeholders"] = [corpus.store.has_placeholders for corpus in corpora]
    key = joint_key(views, views[0].count, kind, **settings)
    return cache.cached(key, build, corpora[0].store.cache)


def placeholders(corpus: Corpus) -> Ints:
    """Returns the placeholders' indices. In other tools' files, an empty document is a record."""
    if not corpus.store.has_placeholders:
        return NO_INTS
    return np.flatnonzero(corpus.document_lengths == 0)


def _require_whole_documents(corpus: Corpus, kind: str) -> None:
    def build() -> cache.Pieces:
        numbers = corpus.document_ids
        starts, stops = corpus.whole.document_bounds(numbers)
        yield "first", numbers[corpus.document_lengths < stops - starts][:1]

    cut = NO_INTS if corpus is corpus.whole else _cached([corpus], "cut-documents", build)["first"]
    if len(cut):
        raise ValueError(
            f"{kind} needs whole documents, but a subset of the corpus cuts document {cut[0]} in "
            "two. Use split, which cuts between documents. A run that began on such a part can go "
            "on with a copy of it, from jd.write(part, folder)."
        )


def _files_of(corpus: Corpus) -> Hashable:
    """Returns what is equal for all views and openings of the same stored tokens."""
    store = corpus.store
    return store if store.identity is None else store.identity["files"]


@dataclasses.dataclass(frozen=True)
class ExampleStats:
    """What the rows hold, and what `long` left out."""

    documents: int  # in the corpus
    rows: int
    real_slots: int
    padding_slots: int
    dropped_long_documents: int
    dropped_long_tokens: int
    truncated_documents: int
    truncated_tokens: int
    unscored_documents: int  # truncated ones, whose rows are left with nothing scored


class Examples(SpanRows):
    """Rows that each hold one document, padded to a fixed length and in the corpus's order. It
    suits fine-tuning and evaluation without packing.

    The columns are `tokens`, `targets`, `mask`, `segment_ids`, `positions` and `index`, which is
    the document's number in the corpus as it was opened. For a corpus from `prepare` or
    `tokenize`, that is its record's number, and a record that was left out gets no row.

    >>> corpus = jd.Corpus.from_documents([[1, 2, 3, 4, 5, 6], [7, 8, 9]])
    >>> rows = jd.Examples(corpus, 4, long="drop", pad="left")
    >>> rows[0]["tokens"].tolist(), int(rows[0]["index"]), rows.stats.dropped_long_documents
    ([0, 0, 7, 8], 1, 1)
    >>> rows = jd.Examples(corpus, 4, long="truncate", keep="tail", suffix=[9], targets=False)
    >>> rows.take([0, 1])["tokens"].tolist()
    [[4, 5, 6, 9], [7, 8, 9, 0]]
    >>> records = [{"text": "Good", "label": 1}, {"text": "Bad", "label": 0}]
    >>> view = jd.tokenize(records, "bytes", keep=["label"]).select([1, 0])
    >>> jd.Examples(view, 8, columns=["label"]).take([0, 1])["label"].tolist()
    [0, 1]

    Args:
        corpus: A corpus that has documents.
        length: The sequence length, including the suffix. With next-token targets, a row's last id
            is only a target, and takes no position.
        long: What to do with a document that does not fit: "truncate" cuts it, and "drop" leaves
            it out. With None, it is an error.
        keep: Whether "truncate" keeps a document's "head" (start) or its "tail" (end).
        suffix: Ids that end every row, even one that is cut, such as the EOS that a reward head
            reads. A document that already ends in them does not get them twice. Their `mask` is
            1, but under a loss mask added ones go by the token before them. With labels it is 0.
        columns: Names of the corpus's metadata, each of which becomes a column with one value a
            row. Booleans and integers are int32, and a field with any float is float32. Text that
            spells those, as in a CSV file, counts as them. They are 0 in a filler row.
        pad: Whether the padding is on the "right" or the "left".
        targets: Whether to give a `targets` column: the next tokens, or the corpus's labels. By
            default all but prompts have one, since those need their last token as an input.
        pad_id: The token id of the padding.

    Attributes:
        stats: Counts of the rows, the padding, what was dropped or truncated, and the truncated
            documents that are left with nothing scored.

    Raises:
        TypeError: `corpus` is not a `Corpus`, or a number is not an integer.
        ValueError: The corpus has no documents, an option is invalid, a document is too long and
            `long` is None, or a value of `columns` is missing or is no number that fits.
    """

    crosses_documents = False
    row_columns: tuple[str, ...] = ("index",)
    _zipped: tuple[Examples, ...] = ()

    def __init__(
        self,
        corpus: Corpus,
        length: int,
        *,
        long: str | None = None,
        keep: str = "head",
        suffix: Sequence[int] = (),
        columns: Sequence[str] = (),
        pad: str = "right",
        targets: bool | None = None,
        pad_id: int = 0,
    ) -> None:
        usual = not require_corpus("corpus", corpus).store.holds_prompts
        self._has_targets = targets = usual if targets is None else bool(targets)
        super().__init__(corpus, length, targets=targets, segments=True, pad=pad, pad_id=pad_id)
        if suffix := token_ids("suffix", suffix):
            self.layouts = (_ending_in(suffix, self.layouts[0]),)
        (layout,) = self.layouts
        self.shift = layout.shift
        corpus.require_documents("Examples")
        if len(corpus.bounds) > INT32_MAX:
            raise ValueError("Examples takes fewer than 2^31 documents. Split the corpus, and mix.")
        self._options = Options(
            Examples,
            corpus,
            length=self.length,
            long=one_of("long", long, None, "truncate", "drop"),
            keep=one_of("keep", keep, "head", "tail"),
            suffix=list(suffix),
            columns=list(dict.fromkeys(name_list("columns", columns, "metadata"))),
            pad=pad,
            targets=None if targets == usual else targets,
            pad_id=layout.pad_id,
            _later=["keep", "suffix", "columns"],
        )
        if keep == "tail" and long != "truncate":
            raise ValueError(
                f"keep must be 'head' with long={long!r}, which cuts no document. To keep the end "
                "of a long one, give long='truncate' too."
            )
        if layout.room < 1:
            raise ValueError(f"length {length} leaves no room beside the suffix. Raise it.")
        self.row_columns = (*self.row_columns, *self._options.columns)
        if suffix or self._options.columns:  # which would outlast the document's tokens
            layout.excluded_row = dict.fromkeys(COLUMNS, 0) | self.filler()
            layout.excluded_row |= dict.fromkeys(("tokens", "targets"), layout.pad_id)
        self._counts: dict[str, int] = self._kept.facts["stats"]
        if self._counts["truncated_documents"] and long is None:
            excess = _excess(layout, self._has_suffix)
            too_long = np.flatnonzero(excess > 0)
            raise ValueError(
                f"{len(too_long):,} documents do not fit in {length} slots, such as number "
                f"{corpus.ids_of(too_long[:1])[0]}. Choose long='truncate' or 'drop', or a length "
                f"of at least {self.length + excess.max()}."
            )
        # A cut would part an answer from its prompt, or a label from its text. Those of an unread
        # rest were made before.
        needs_whole = "loss_mask" in corpus.columns or self._options.columns
        if needs_whole and not isinstance(corpus.view, Unread):
            _require_whole_documents(corpus, "Examples")
        self._digests = {n: _check_column(corpus, n, self._kept) for n in self._options.columns}

    def _values(self, name: str) -> Values:
        return self.corpus.whole.stored_metadata.numbers(name)

    def _describe_columns(self) -> Columns:
        own = {n: Column((), self._values(n).column_dtype, "") for n in self._options.columns}
        return super()._describe_columns() | own

    @cached_property
    def stats(self) -> ExampleStats:
        """It waits to be asked for, since it reads the masks of the truncated documents."""
        unscored, keep = 0, self._options.keep
        if self._counts["truncated_documents"]:
            unscored = _count_unscored(self.layouts[0], keep, self._kept, self._has_suffix)
        return ExampleStats(**self._counts, unscored_documents=unscored)

    @cached_property
    def _has_suffix(self) -> Table | None:
        """For each document, 1 if it ends in the suffix. It is None if there is no suffix."""
        corpus, (layout,) = self.corpus, self.layouts
        if not layout.suffix:
            return None
        key = corpus.cache_key("suffixes", suffix=layout.suffix, read=layout.columns_read)
        build = functools.partial(_find_suffixes, layout)
        return cache.cached(key, build, corpus.store.cache)["found"]

    @cached_property
    def _kept(self) -> _KeptDocuments:
        (layout,), drops_long = self.layouts, self._options.long == "drop"
        settings = self.length, layout.lead, layout.suffix, drops_long
        also = [side._kept for side in self._zipped]
        build = functools.partial(_choose_examples, layout, self._has_suffix, drops_long, also)
        digests = [each.facts["dropped"] for each in also]
        stats = [field.name for field in dataclasses.fields(ExampleStats)]
        return _KeptDocuments(
            _cached([self.corpus], "examples", build, settings=settings, also=digests, stats=stats)
        )

    def _dropping_like(self, sides: Sequence[Examples]) -> Examples:
        """Returns these rows without what any of some sides drops, to keep a `Zip` together."""
        fewer = copy.copy(self)
        fewer._zipped = tuple(sides)
        fewer._counts = fewer._kept.facts["stats"]
        return fewer

    def __len__(self) -> int:
        return self._counts["rows"]

    def spans(self, indices: Ints, epochs: Ints) -> Spans:
        documents = self._kept.of_rows(indices)
        return _spans_of(self.layouts[0], documents, self._options.keep, self._has_suffix)

    def _spans_used_up(self, indices: Ints, epochs: Ints) -> Spans:
        """What was cut off a prompt or a labelled text must not come back as an example itself."""
        options = self._options
        if options.keep == "tail" or options.suffix or options.columns:
            return Spans(*self.corpus.document_bounds(self._kept.of_rows(indices)))
        return super()._spans_used_up(indices, epochs)

    def rows_showing(self, corpus: Corpus, start: int, stop: int) -> Ints:
        return self._kept.rows_of(documents_meeting(corpus.bounds, start, stop))

    def row_values(self, indices: Ints, epochs: Ints) -> Batch:
        ids = self.corpus.view.ids_of(self._kept.of_rows(indices))
        return {"index": ids} | {n: self._values(n).column(ids) for n in self._options.columns}

    def filler(self) -> dict[str, int]:
        return super().filler() | {"index": -1} | dict.fromkeys(self._options.columns, 0)

    def settings(self) -> Settings:
        own = {
            "targets": self._has_targets,
            "rows": len(self),
            "dropped": self._kept.facts["dropped"],
        }
        return super().settings() | own | {f"column {n!r}": d for n, d in self._digests.items()}

    @cached_property
    def _needs_finishing(self) -> bool:
        (layout,) = self.layouts
        is_core_enough = layout.joined and not layout.has_stored_mask  # it scores such a suffix
        return layout._has_labels or (_scores_suffix(layout) and not is_core_enough)

    def _finish_rows(self, batch: Batch, places: Ints) -> None:
        """Under a loss mask, a document's own suffix keeps its mask, unless a cut lies before it.
        Any other gets that of the token before it: a cut prompt must not teach an EOS."""
        (layout,), whole = self.layouts, self.corpus.whole
        if not _scores_suffix(layout):
            return
        if "loss_mask" not in whole.columns:
            batch["mask"][places] = batch["segment_ids"][places]
            return
        mask, count = batch["mask"], len(layout.suffix)
        used = batch["segment_ids"][places].sum(1, keepdims=True)
        end = self.length if layout.pads_left else used
        slots = np.broadcast_to(end + np.arange(-count, 0), (len(places), count))
        before = mask[places[:, None], (slots[:, :1] - 1).clip(0)] * (used > count)
        wanted = before.repeat(count, 1)
        starts, stops = whole.document_bounds(batch["index"][places])
        is_uncut = (stops - starts <= self.length + layout.lead) | (self._options.keep == "tail")
        own = np.flatnonzero(is_uncut & (stops - starts >= count))
        own = own[(_ends(whole, "tokens", stops[own], count) == layout.suffix).all(1)]
        wanted[own] = _ends(whole, "loss_mask", stops[own], count)
        rows, which = np.nonzero(slots >= end - used)  # a row's first id is no target
        mask[places[rows], slots[rows, which]] = wanted[rows, which]

    def _padding_share(self) -> float:
        return self._counts["padding_slots"] / max(1, len(self) * self.length)

    def _first_documents(self, indices: Ints, epochs: Ints) -> Ints:
        return self._kept.of_rows(indices)

    def _tokens_left_out(self) -> LeftOut:
        stats = self.stats
        return LeftOut(stats.dropped_long_tokens, stats.truncated_tokens, stats.unscored_documents)

    def _tokens_reached(self, ranges: Ranges) -> Iterator[Reach]:
        return self._kept.reach(self.corpus, ranges)


def value_columns(rows: Rows) -> dict[str, str]:
    """Returns the names that the `columns` of any `Examples` within some rows have there, each
    with that of its `index`."""
    return {
        node.prefix + name: f"{node.prefix}index"
        for node in walk(rows)
        if isinstance(node.rows, Examples)
        for name in node.rows._options.columns
    }


def _check_column(corpus: Corpus, name: str, kept: _KeptDocuments) -> str:
    """Refuses metadata that cannot be a column of the rows. Returns a digest of its values."""
    if name in _TAKEN:
        raise ValueError(
            f"columns must not name {name!r}, which means another column of a batch. Rename that "
            "field of the records, or look it up with corpus.metadata_of(batch['index'])."
        )
    stored = corpus.whole.stored_metadata
    values = stored.numbers(name)

    def build() -> cache.Pieces:
        ids = np.delete(corpus.document_ids, kept.dropped[:])
        if len(bad := ids[~values.fit_a_column(ids)]):
            (value,) = values.exact(bad[:1])
            raise ValueError(
                f"columns must hold numbers that fit {values.column_dtype}, but {name!r} does not "
                f"in {len(bad):,} documents: in number {bad[0]} it is {value!r:.40}. Drop those "
                "documents, prepare them with such a number, or look the field up with "
                "corpus.metadata_of(batch['index'])."
            )
        hasher = hashlib.sha256(values.column(ids).data)
        yield "digest", cache.json_piece(hasher.hexdigest()[:32])

    settings = {"name": name, "files": stored.identity(), "dropped": kept.facts["dropped"]}
    return cache.json_in(_cached([corpus], "column", build, **settings)["digest"])


def _ending_in(suffix: Sequence[int], plain: Layout) -> Layout:
    """Returns a layout like that of the decoder of `Pairs`, or without a shift of its encoder."""
    return Layout(
        plain.corpus,
        plain.length,
        {name: name for name in plain.names if name},
        suffix=suffix,
        pad="left" if plain.pads_left else "right",
        pad_id=plain.pad_id,
        joined=bool(plain.shift),
    )


def _scores_suffix(layout: Layout) -> bool:
    """A suffix has no labels to score."""
    return bool(layout.suffix) and "labels" not in layout.columns_read


def _ends(corpus: Corpus, column: str, stops: Ints, size: int) -> Array:
    """Reads the last `size` values before each of some positions."""
    return read(corpus.streams[column], stops - size, stops).reshape(-1, size)


def _find_suffixes(layout: Layout) -> cache.Pieces:
    corpus, size = layout.corpus, len(layout.suffix)
    for first in range(0, max(corpus.view.count, 1), _AT_ONCE):
        bounds = corpus.bounds[first : first + _AT_ONCE + 1]
        found = np.diff(bounds) >= size
        found[found] = (_ends(corpus, "tokens", bounds[1:][found], size) == layout.suffix).all(1)
        stops = bounds[1:][found]
        if "labels" in layout.columns_read and (_ends(corpus, "labels", stops, size) >= 0).any():
            raise ValueError(
                "Some documents end in the suffix and have labels there, but a suffix has none. "
                "Leave out suffix, or give those tokens the label -100."
            )
        yield "found", found.view(np.uint8)


def _spans_of(layout: Layout, documents: Ints, keep: str, has_suffix: Table | None = None) -> Spans:
    start, stop = layout.corpus.document_bounds(documents)
    if has_suffix is not None:
        stop = stop - len(layout.suffix) * has_suffix[documents].astype(np.int64)
    return layout.truncated(start, stop, keep)


def _excess(layout: Layout, has_suffix: Table | None = None) -> Ints:
    """Returns by how many tokens each document is too long. It is negative where slots are left."""
    excess = layout.corpus.document_lengths - (layout.room + layout.shift)
    if has_suffix is not None:
        excess[has_suffix[:] != 0] -= len(layout.suffix)
    return excess


def _count_unscored(
    layout: Layout, keep: str, kept: _KeptDocuments, has_suffix: Table | None = None
) -> int:
    """Counts the truncated documents of which a row scores nothing. It reads their masks."""
    if not layout.has_stored_mask:
        return 0

    def build() -> cache.Pieces:
        cut = np.setdiff1d(np.flatnonzero(_excess(layout, has_suffix) > 0), kept.dropped[:], True)
        spans = _spans_of(layout, cut, keep, has_suffix)
        if keep == "tail" and _scores_suffix(layout):  # with any of its own, which keeps its mask
            spans.stop = layout.corpus.bounds[cut + 1]
        has_loss = layout.has_loss(spans)
        yield "count", np.array([np.count_nonzero(~has_loss)])

    corpus, dropped = layout.corpus, kept.facts["dropped"]
    key = corpus.cache_key("unscored", layout=layout.settings(), keep=keep, dropped=dropped)
    return int(cache.cached(key, build, corpus.store.cache)["count"][0])


def _choose_examples(
    layout: Layout, has_suffix: Table | None, drops_long: bool, also: Sequence[_KeptDocuments]
) -> cache.Pieces:
    """Yields the tables of `_KeptDocuments`, and as JSON the stats and a digest for states."""
    corpus, length, excess = layout.corpus, layout.length, _excess(layout, has_suffix)
    sizes, empty = corpus.document_lengths, placeholders(corpus)
    too_long = np.flatnonzero(excess > 0) if drops_long else NO_INTS
    dropped = np.unique(np.concatenate([too_long, empty, *(each.dropped[:] for each in also)]))
    slots = np.maximum(np.delete(excess, dropped) + length, 0)
    excess = slots[slots > length] - length
    real = int(slots.sum() - excess.sum())
    stats = dict(
        documents=len(sizes),
        rows=len(slots),
        real_slots=real,
        padding_slots=len(slots) * length - real,
        dropped_long_documents=len(dropped) - len(empty),
        dropped_long_tokens=int(sizes[dropped].sum()),
        truncated_documents=len(excess),
        truncated_tokens=int(excess.sum()),
    )
    yield from _KeptDocuments.build(dropped, stats=stats)


_ENCODER = {name: f"encoder_{name}" for name in ("tokens", "mask", "segment_ids")}
_DECODER = {name: name for name in ("tokens", "targets", "mask", "segment_ids", "positions")}


class Pairs(SpanRows):
    """Rows for encoder-decoder models. Each holds a document of `inputs` for the encoder, and the
    document at the same index of `targets` for the decoder.

    The encoder's columns are `encoder_tokens`, `encoder_mask` and `encoder_segment_ids`. The
    decoder's text is its prefix, document and suffix: `tokens` is that text without its last id,
    `targets` is that text without its first, and `mask` is 1 where the target is in the document or
    the suffix. It also has `segment_ids` and `positions`. Truncation shortens only the documents,
    never a prefix or suffix.

    >>> inputs, targets = jd.Corpus.from_documents([[5, 6]]), jd.Corpus.from_documents([[7, 8]])
    >>> row = jd.Pairs(inputs, targets, 3, 4, target_prefix=[1], target_suffix=[2])[0]
    >>> row["encoder_tokens"].tolist(), row["tokens"].tolist(), row["targets"].tolist()
    ([5, 6, 0], [1, 7, 8, 0], [7, 8, 2, 0])

    Args:
        inputs: The encoder's documents.
        targets: The decoder's, just as many. A long one is truncated to its start.
        input_length: The encoder's sequence length, including its prefix and suffix.
        target_length: The decoder's sequence length.
        keep: Whether a long input is truncated to its "head" (start) or its "tail" (end).
        input_prefix: Ids before the input.
        input_suffix: Ids after it.
        target_prefix: Ids before the target. Give a start id, or its first token is not predicted.
        target_suffix: Ids after it, such as an EOS.
        pad_id: The token id of the padding.

    Raises:
        TypeError: `inputs` or `targets` is not a `Corpus`, or a number is not an integer.
        ValueError: A corpus has no documents, the two have different numbers of them or are
            views of different records, `keep` is invalid, or a prefix and suffix leave no room for
            the document.
    """

    def __init__(
        self,
        inputs: Corpus,
        targets: Corpus,
        input_length: int,
        target_length: int,
        *,
        keep: str = "head",
        input_prefix: Sequence[int] = (),
        input_suffix: Sequence[int] = (),
        target_prefix: Sequence[int] = (),
        target_suffix: Sequence[int] = (),
        pad_id: int = 0,
    ) -> None:
        encoder = Layout(
            require_corpus("inputs", inputs),
            integer("input_length", input_length, 1, LONGEST),
            _ENCODER,
            prefix=token_ids("input_prefix", input_prefix),
            suffix=token_ids("input_suffix", input_suffix),
            pad_id=pad_id,
            loss_mask=False,
        )
        decoder = Layout(
            require_corpus("targets", targets),
            integer("target_length", target_length, 1, LONGEST),
            _DECODER,
            prefix=token_ids("target_prefix", target_prefix),
            suffix=token_ids("target_suffix", target_suffix),
            pad_id=pad_id,
            joined=True,
        )
        self.layouts = encoder, decoder
        self._options = Options(
            Pairs,
            inputs,
            targets,
            input_length=encoder.length,
            target_length=decoder.length,
            keep=one_of("keep", keep, "head", "tail"),
            input_prefix=list(encoder.prefix),
            input_suffix=list(encoder.suffix),
            target_prefix=list(decoder.prefix),
            target_suffix=list(decoder.suffix),
            pad_id=decoder.pad_id,
        )
        for side, layout in (("input", encoder), ("target", decoder)):
            layout.corpus.require_documents("Pairs")
            if layout.room < 1:
                raise ValueError(f"{side}_length leaves no room beside its prefix and suffix.")
        if inputs.num_documents != targets.num_documents:
            raise ValueError(
                f"Pairs needs as many inputs as targets, but there are {inputs.num_documents} and "
                f"{targets.num_documents} documents. Prepare both from the same records."
            )
        _check_views_pair_up(inputs, targets)
        self._length = inputs.view.count - len(self._kept.dropped)

    @cached_property
    def _kept(self) -> _KeptDocuments:
        corpora = self.corpora

        def build() -> cache.Pieces:
            return _KeptDocuments.build(np.union1d(*map(placeholders, corpora)))

        return _KeptDocuments(_cached(corpora, "pairs", build, facts=["dropped"]))

    def __len__(self) -> int:
        return self._length

    def spans(self, indices: Ints, epochs: Ints) -> list[Spans]:
        (encoder, decoder), documents = self.layouts, self._kept.of_rows(indices)
        keep = self._options.keep
        return [_spans_of(encoder, documents, keep), _spans_of(decoder, documents, "head")]

    def rows_showing(self, corpus: Corpus, start: int, stop: int) -> Ints:
        return self._kept.rows_of(documents_meeting(corpus.bounds, start, stop))

    def settings(self) -> Settings:
        return super().settings() | {"rows": len(self)}

    def _first_documents(self, indices: Ints, epochs: Ints) -> Ints:
        return self._kept.of_rows(indices)

    def _tokens_left_out(self) -> LeftOut:
        dropped = truncated = 0
        for layout in self.layouts:
            sizes = layout.corpus.document_lengths
            dropped += int(sizes[self._kept.dropped].sum())
            truncated += int((np.delete(sizes, self._kept.dropped) - layout.room).clip(0).sum())
        decoder = self.layouts[1]  # whose suffix is always scored
        unscored = 0 if decoder.suffix else _count_unscored(decoder, "head", self._kept)
        return LeftOut(dropped, truncated, unscored)

    def _tokens_reached(self, ranges: Ranges) -> Iterator[Reach]:
        for corpus in self.corpora:
            yield from self._kept.reach(corpus, ranges)

    def _describe_data(self) -> Settings:
        # The tokens alone would not show that an empty document has moved, and so shifted a side.
        some = self._kept.of_rows(np.arange(65) * len(self) // 64)
        inputs, targets = (
            corpus.describe() | {"alignment": digest(corpus.bounds[some].tolist())}
            for corpus in self.corpora
        )
        return {"inputs": inputs, "targets": targets}


def _check_views_pair_up(inputs: Corpus, targets: Corpus) -> None:
    """Refuses views that pair different records of two corpora that were made together.

    Corpora of different sizes were not, and two views of one corpus are paired on purpose.
    """
    same_count = inputs.whole.num_documents == targets.whole.num_documents
    has_views = inputs is not inputs.whole or targets is not targets.whole
    if not (has_views and same_count and _files_of(inputs) != _files_of(targets)):
        return
    for corpus in (inputs, targets):
        _require_whole_documents(corpus, "Pairs")

    def build() -> cache.Pieces:
        first, second = inputs.document_ids, targets.document_ids
        at = np.flatnonzero(first != second)[:1]
        yield "first", np.append(first[at], second[at])

    if len(differ := _cached([inputs, targets], "paired-documents", build)["first"]):
        raise ValueError(
            f"These Pairs join different records, such as input {differ[0]} and target "
            f"{differ[1]}. Give both corpora the same select, drop or shuffle, and split "
            "the Pairs, not their corpora. To join them so on purpose, store each view with "
            "jd.write(view, folder), which numbers its documents anew."
        )
