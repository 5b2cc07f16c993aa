"""`show`: the rows of any step, as text that is safe to print or as data.

It shows the batch that the model gets, and marks what a reader could not tell from the text: where
documents end, and which slots are context, padding or excluded. Rows need not have `segment_ids`,
so their spans say where the padding is, and a second read without the exclusions shows those.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxlm_data.arrays import Array, Batch, Ints
from jaxlm_data.checks import integer
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.layout import Layout, Spans
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.feed.state import State
from jaxlm_data.feed.step_plan import read_step
from jaxlm_data.feed.trace import BatchRow, row_at
from jaxlm_data.inspect.runs import RunLike, as_run
from jaxlm_data.rows.base import columns_of
from jaxlm_data.rows.columns import sides_in
from jaxlm_data.rows.origins import Origin
from jaxlm_data.rows.samples import Samples
from jaxlm_data.rows.span_rows import SpanRows, corpora_of, spans_by_layout
from jaxlm_data.terminal import escape_controls, escape_document
from jaxlm_data.text.tokenizers.base import BaseTokenizer
from jaxlm_data.text.tokenizers.load import TokenizerLike, load_tokenizer

_EXCLUDED = -1  # in place of a segment's number
_LISTED, _GLIMPSE = 8, 48  # documents and characters in a line of the summary


def show(
    config: RunLike,
    step: int | range,
    row: int | None = None,
    *,
    evaluation: str | None = None,
    ids: bool = False,
    tokenizer: TokenizerLike | None = None,
    summary: bool = False,
    as_json: bool = False,
    state: State | None = None,
) -> str:
    """Returns the text of a step's batch, with the source, files and documents of each row. The
    result is a string to print, in which control characters are escaped.

    Marks stand between ⟦ and ⟧: `context` is text that does not count in the loss, and `padding`
    and `excluded` give a number of tokens.

    >>> corpus = jd.tokenize(["Hello"], "bytes")
    >>> train = jd.Batches(jd.Examples(corpus, length=8, targets=False), size=1)
    >>> print(jd.show(train, step=0, tokenizer="bytes"))
    step 0, row 0: epoch 0
      <memory> tokens [0, 6)
      document: 0
      | Hello<EOS>⟦padding: 2⟧
    >>> print(jd.show(train, step=0, tokenizer="bytes", summary=True))
    step 0, row 0: epoch 0, document 0, 6 scored, 83% distinct | Hello<EOS>

    Args:
        config: The run: a `Batches`, a `Config`, or a config's path or mapping. For one that
            names Python code, pass `load_config(path, allow_code=True)`.
        step: A step, counted from 0, or a `range` of steps.
        row: One row of each batch, counted from 0. By default, all rows.
        evaluation: The name of one of a config's evaluation sets, to show instead of training.
        ids: Gives token ids instead of text. That is also what you get if no tokenizer is known.
        tokenizer: Decodes the ids. It may be anything that `load_tokenizer` takes. By default it is
            the config's, or else the one that made the corpus.
        summary: Gives one line for each row, with the share of its targets that are distinct. A low
            share is a sign of repetitive text.
        as_json: Gives a JSON string, with an object for each row. Unless `summary` is set, that has
            the row's columns too.
        state: A saved loader state, needed only if the run changed its weights with `reweight`.

    Raises:
        ValueError: The step or the row is out of range, or there is no such evaluation set.
        TypeError: `config` is not a run.
        DataError: A file is missing or damaged.
        ResumeError: `state` is not from this run.
    """
    run = as_run(config)
    if evaluation is not None and evaluation not in run.evals:
        raise ValueError(f"There is no evaluation set {evaluation!r}, only {list(run.evals)}.")
    run = (run if evaluation is None else run.evals[evaluation]).replay(state)
    steps = step if isinstance(step, range) else [step]
    if not steps:
        raise ValueError(f"The steps {step} are none, since a range's stop is left out.")
    for end in (steps[0], steps[-1]):
        if integer("step", end, 0, run.schedule.stop - 1) < run.schedule.start:
            raise ValueError(
                f"Step {end} belongs to an earlier phase, since this one begins at step "
                f"{run.schedule.start}. Show it with that phase's config."
            )
    given = None if tokenizer is None else load_tokenizer(tokenizer)

    @functools.cache
    def tokenizer_for(source: str, corpora: tuple[Corpus, ...]) -> BaseTokenizer | None:
        return None if ids else given or run.tokenizer_of(source, corpora)

    rows = (shown for each in steps for shown in _rows(run.schedule, int(each), row, tokenizer_for))
    if as_json:
        return json.dumps([shown.facts() if summary else shown.data() for shown in rows])
    return "\n".join(shown.line() if summary else "\n".join(shown.lines()) for shown in rows)


def _rows(
    schedule: Schedule,
    step: int,
    row: int | None,
    tokenizer_for: Callable[[str, tuple[Corpus, ...]], BaseTokenizer | None],
) -> Iterator[_Shown]:
    own = schedule.row_numbers(step).ravel()
    numbers = np.arange(len(own))
    if row is not None:
        numbers = np.array([integer("row", row, 0, len(own) - 1)])
    batch = whole = read_step(schedule, step, own[numbers])
    if schedule.exclusions.at(step) is not None:
        whole = read_step(schedule, step, own[numbers], excluding=False)
    sides = sides_in(columns_of(schedule.rows))
    for i, number in enumerate(numbers.tolist()):
        looked_up = row_at(schedule, step, number)
        first = looked_up.origins[0]
        unit = "rows" if isinstance(first.rows, Samples) else "tokens"
        values, unblanked = ({key: each[key][i] for key in each} for each in (batch, whole))
        tokenizers = {
            side: tokenizer_for("/".join(first.path), corpora)
            for side, corpora in _corpora_by_side(sides, looked_up).items()
        }
        yield _Shown(step, number, looked_up, values, unblanked, unit, tokenizers)


def _corpora_by_side(sides: list[str], looked_up: BatchRow) -> dict[str, tuple[Corpus, ...]]:
    """Puts each side's own corpus first, where that is known, since their tokenizers may differ."""
    corpora = [corpus for origin in looked_up.origins for corpus in corpora_of(origin.rows)]
    if len(corpora) == len(sides) and len(looked_up.origins) in (1, len(sides)):
        return {side: (own, *corpora) for side, own in zip(sides, corpora, strict=True)}
    return dict.fromkeys(sides, tuple(corpora))


@dataclasses.dataclass(frozen=True)
class _Shown:
    step: int
    row: int
    looked_up: BatchRow
    values: Batch
    unblanked: Batch  # as it would be without any exclusion
    unit: str
    tokenizers: dict[str, BaseTokenizer | None]  # by side, such as "encoder_"

    def facts(self) -> dict[str, Any]:
        trace = self.looked_up.trace()
        documents, every = trace.documents, self.looked_up._replace(excluded=None).documents()
        scored, start = np.empty(0, np.int32), ""
        if sides := list(self.tokenizers):
            side = sides[-1]  # the decoder's, if there is one
            tokens = self.values[f"{side}tokens"]
            mask = self.values.get(f"{side}mask", np.ones_like(tokens))
            scored = self.values.get(f"{side}targets", tokens)[mask != 0]
            start = self._text(side, scored[:_GLIMPSE].tolist())[:_GLIMPSE]
        return {
            "step": self.step,
            "row": self.row,
            "source": trace.source,
            "epoch": trace.epoch,
            "filler": trace.padding,
            "spans": trace.spans,
            "documents": documents,
            "excluded": [number for number in every if number not in documents],
            "scored": len(scored),
            "distinct": len(np.unique(scored)),
            "start": start,
        }

    def data(self) -> dict[str, Any]:
        columns = {name: column.tolist() for name, column in self.values.items()}
        texts = {
            f"{side}tokens": self._text(side, columns[f"{side}tokens"])
            for side, tokenizer in self.tokenizers.items()
            if tokenizer
        }
        return self.facts() | {"columns": columns, "text": texts}

    def _text(self, side: str, ids: list[int]) -> str:
        tokenizer = self.tokenizers[side]
        return tokenizer.decode(ids) if tokenizer else " ".join(map(str, ids))

    def _title(self, facts: dict[str, Any]) -> str:
        source = f"source {escape_controls(facts['source'])}, " if facts["source"] else ""
        filler = ", only fills the batch" if facts["filler"] else ""
        return f"step {self.step}, row {self.row}: {source}epoch {facts['epoch']}{filler}"

    def line(self) -> str:
        facts = self.facts()
        parts = [self._title(facts)]
        for name in ("documents", "excluded"):
            if numbers := facts[name]:
                more = f" and {len(numbers) - _LISTED} more" if len(numbers) > _LISTED else ""
                listed = " ".join(map(str, numbers[:_LISTED]))
                parts.append(f"{_label(name, numbers)} {listed}{more}")
        parts.append(f"{facts['scored']} scored")
        if facts["scored"]:
            distinct = facts["distinct"] / facts["scored"]
            parts.append(f"{distinct:.0%} distinct | {escape_controls(facts['start'])}")
        return ", ".join(parts)

    def lines(self) -> Iterator[str]:
        facts = self.facts()
        yield self._title(facts)
        for path, start, stop in facts["spans"]:
            yield f"  {escape_controls(path)} {self.unit} [{start}, {stop})"
        for name in ("documents", "excluded"):
            if facts[name]:
                yield f"  {_label(name, facts[name])}: {' '.join(map(str, facts[name]))}"
        yield from _row_lines(self.values, self.unblanked, self.looked_up, self.tokenizers)


def _label(name: str, numbers: list[int]) -> str:
    """One number after "documents" would read as a count."""
    return name.removesuffix("s") if len(numbers) == 1 else name


def _row_lines(
    row: Batch,
    unblanked: Batch,
    looked_up: BatchRow,
    tokenizers: Mapping[str, BaseTokenizer | None],
) -> Iterator[str]:
    sides = list(tokenizers)
    is_zip = len(looked_up.origins) == len(sides)
    for number, side in enumerate(sides):
        tokens = unblanked[f"{side}tokens"]
        segments = unblanked.get(f"{side}segment_ids")
        mask = row.get(f"{side}mask", np.ones_like(tokens))
        if segments is None:
            origin = looked_up.origins[number if is_zip else 0]
            segments = _segments(
                tokens, unblanked.get(f"{side}mask", mask), origin, looked_up.slots
            )
        segments = np.where(_is_blanked(row, unblanked, side), _EXCLUDED, segments)
        if any(sides):
            yield f"  {escape_controls(side.removesuffix('_')) or 'decoder'}:"
        for line in "".join(_mark_up(tokens, mask, segments, tokenizers[side])).split("\n"):
            yield f"  | {line}"


def _is_blanked(row: Batch, unblanked: Batch, side: str) -> Array:
    """Compares the two reads. Where a token equals the padding's id, only other columns differ."""
    tokens = row[f"{side}tokens"]
    differs = tokens != unblanked[f"{side}tokens"]
    is_padding = np.isin(tokens, tokens[differs][:1])
    for name in (f"{side}mask", f"{side}segment_ids"):
        if name in row:
            differs |= is_padding & (row[name] != unblanked[name])
    return differs


def _segments(tokens: Array, mask: Array, origin: Origin, slots: range) -> Ints:
    """Works out the documents and the padding of a row that has no `segment_ids`."""
    kind, first = origin.rows, 0
    begins = np.zeros(len(tokens), np.int64)
    filled = int(np.flatnonzero(mask).max(initial=-1)) + 1
    if isinstance(kind, SpanRows) and not kind.stores_padding:
        layout, spans = spans_by_layout(kind, origin.indices, origin.epochs)[-1]
        corpus, used = layout.corpus, layout.used(spans)
        first, filled = used.start - slots.start, used.stop - slots.start
        if corpus.has_stored_ends:
            places = np.fromiter(_document_starts(layout, spans), np.int64) - slots.start
            begins[places[(places >= 0) & (places < len(begins))]] = 1
        else:
            begins[corpus.markers.ends_in(tokens)] = 1
    places = np.arange(len(tokens))
    return (1 + np.cumsum(begins)) * ((first <= places) & (places < filled))


def _document_starts(layout: Layout, spans: Spans) -> Iterator[int]:
    """Yields the slots at which a row goes on to another document, within a span or between two."""
    bounds, before = layout.corpus.bounds, None
    for slot, start, stop in layout.shown(spans, range(layout.length)):
        first, last = bounds.searchsorted([start + 1, stop - layout.shift]).tolist()
        if before is not None and (first != before or start == bounds[first - 1]):
            yield slot
        yield from (bounds[first:last] - start + slot).tolist()
        before = last


def _mark_up(
    tokens: Array, mask: Array, segments: Array, tokenizer: BaseTokenizer | None
) -> Iterator[str]:
    scored = mask != 0
    # A document's last token has no loss, as its target is the next document's. It is no context.
    lasts = np.flatnonzero(np.diff(segments[segments != 0]))
    lasts = lasts[lasts > 0]
    scored[lasts] |= scored[lasts - 1]
    keys = zip(segments.tolist(), (scored & (segments > 0)).tolist(), strict=True)
    at, before = 0, 0
    for (segment, counts), run in itertools.groupby(keys):
        ids = tokens[at : at + len(list(run))].tolist()
        if not segment:
            yield f"⟦padding: {len(ids)}⟧"
        elif segment == _EXCLUDED:
            yield f"⟦excluded: {len(ids)}⟧"
        else:
            if before not in (0, _EXCLUDED, segment):
                yield "\n⟦next document⟧\n"
            text = (
                escape_document(tokenizer.decode(ids))
                if tokenizer
                else f" {' '.join(map(str, ids))} "
            )
            yield text if counts else f"⟦context⟧{text}⟦/context⟧"
        at, before = at + len(ids), segment
