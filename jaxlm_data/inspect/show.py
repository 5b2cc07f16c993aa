"""`show`: the rows of any step, as text that is safe to print."""

import functools
import itertools
import re
import warnings
from collections.abc import Iterator

import numpy as np

from jaxlm_data.arrays import Array, Batch, Ints
from jaxlm_data.checks import integer
from jaxlm_data.config.run import Leaf
from jaxlm_data.feed.schedule import Served
from jaxlm_data.inspect.runs import Run, as_config
from jaxlm_data.rows.origins import Origin
from jaxlm_data.rows.samples import Samples
from jaxlm_data.rows.span_rows import SpanRows, corpora_of, sides_of
from jaxlm_data.terminal import harmless, inert
from jaxlm_data.text import tokenizers
from jaxlm_data.text.base import BaseTokenizer


def show(
    config: Run,
    step: int,
    row: int | None = None,
    *,
    evaluation: str | None = None,
    ids: bool = False,
    tokenizer: tokenizers.TokenizerLike | None = None,
) -> str:
    """Returns where a step's rows come from, and their text. Marks stand between ⟦ and ⟧.

    >>> rows = jd.Examples(jd.tokenize(["Hello"], "bytes"), 8, targets=False)
    >>> print(jd.show(jd.Batches(rows, 1), step=0, tokenizer="bytes"))
    step 0, row 0: epoch 0
      <memory> tokens [0, 6)
      | Hello<EOS>⟦padding: 2⟧

    Args:
        config: A `Batches`, a config, or its path.
        step: The step.
        row: One row of it; by default all.
        evaluation: The name of an evaluation set to look at, in place of training.
        ids: Gives ids, even where a tokenizer is known.
        tokenizer: Decodes the ids, in place of the one that a config or a manifest names.
    """
    config = as_config(config)
    if evaluation is not None and evaluation not in config.eval_pipelines:
        raise ValueError(
            f"There is no evaluation set {evaluation!r}, only {list(config.eval_pipelines)}."
        )
    pipeline = config.train_pipeline if evaluation is None else config.eval_pipelines[evaluation]
    schedule = pipeline.schedule
    count = schedule.row_numbers(integer("step", step, 0, schedule.stop - 1)).size
    numbers = np.arange(count) if row is None else np.array([integer("row", row, 0, count - 1)])
    batch, lines = schedule.read(step, schedule.row_numbers(step).ravel()[numbers]), []
    given = None if tokenizer is None else tokenizers.load_tokenizer(tokenizer)
    tokenizer_of = functools.cache(
        lambda name: None if ids else given or _tokenizer(pipeline.leaves[name])
    )
    for i, number in enumerate(numbers.tolist()):
        trace = schedule.trace(step, number)
        source = f"source {inert(trace.source)}, " if trace.source else ""
        filler = ", only fills the last batch" if trace.padding else ""
        lines.append(f"step {step}, row {number}: {source}epoch {trace.epoch}{filler}")
        name = pipeline.leaf_of(trace.source or "")
        leaf = pipeline.leaves[name]
        unit = "rows" if isinstance(leaf.rows, Samples) else "tokens"
        lines += [f"  {inert(path)} {unit} [{start}, {stop})" for path, start, stop in trace.spans]
        values = {name: column[i] for name, column in batch.items()}
        lines += _texts(values, schedule.served(step, number), tokenizer_of(name))
    return "\n".join(lines)


def _tokenizer(leaf: Leaf) -> BaseTokenizer | None:
    if leaf.tokenizer:
        return tokenizers.load_tokenizer(leaf.tokenizer)
    corpus = next(iter(corpora_of(leaf.rows)), None)
    if corpus is None or corpus.tokenizer is None:
        return None
    try:
        return tokenizers.recorded(corpus.tokenizer, corpus.store.systems)
    except ImportError as error:
        warnings.warn(f"Showing ids. {error}", stacklevel=2)
        return None


def _texts(row: Batch, served: Served, tokenizer: BaseTokenizer | None) -> Iterator[str]:
    sides = [name.removesuffix("tokens") for name in row if re.fullmatch("(.+_)?tokens", name)]
    sides = sorted(
        (side for side in sides if row[f"{side}tokens"].ndim == 1), key=lambda side: not side
    )
    is_zip = len(served.origins) == len(sides)
    for number, side in enumerate(sides):
        tokens = row[f"{side}tokens"]
        segments, mask = row.get(f"{side}segment_ids"), row.get(f"{side}mask", np.ones_like(tokens))
        if segments is None:
            segments = _segments(
                tokens, mask, served.origins[number if is_zip else 0], served.slots
            )
        if side or "encoder_tokens" in row:
            yield f"  {inert(side.removesuffix('_')) or 'decoder'}:"
        for line in "".join(_marked(tokens, mask, segments, tokenizer)).split("\n"):
            yield f"  | {line}"


def _segments(tokens: Array, mask: Array, origin: Origin, slots: range) -> Ints:
    """Works out the documents and the padding of a row that has no `segment_ids`."""
    kind, first = origin.rows, 0
    begins = np.zeros(len(tokens), np.int64)
    filled = int(np.flatnonzero(mask).max(initial=-1)) + 1
    if isinstance(kind, SpanRows) and not kind.stores_padding:
        layout, spans = sides_of(kind, origin.indices, origin.epochs)[-1]
        corpus, used = layout.corpus, layout.used(spans)
        first, filled = used.start - slots.start, used.stop - slots.start
        if corpus.has_stored_ends:
            for slot, start, stop in layout.shown(spans, range(layout.length)):
                inside = corpus.bounds.searchsorted([start + 1, stop - layout.shift])
                places = corpus.bounds[slice(*inside)] - start + slot - slots.start
                begins[places[(places >= 0) & (places < len(begins))]] = 1
        else:
            begins[corpus.markers.ends_in(tokens)] = 1
    places = np.arange(len(tokens))
    return (1 + np.cumsum(begins)) * ((first <= places) & (places < filled))


def _marked(
    tokens: Array, mask: Array, segments: Array, tokenizer: BaseTokenizer | None
) -> Iterator[str]:
    scored = mask != 0
    last = np.flatnonzero(np.diff(segments[segments != 0]))  # its target is the next document's
    scored[last[last > 0]] |= scored[last[last > 0] - 1]
    keys = zip(segments.tolist(), (scored & (segments != 0)).tolist(), strict=True)
    at, before = 0, 0
    for (segment, counts), run in itertools.groupby(keys):
        ids = tokens[at : at + len(list(run))].tolist()
        if not segment:
            yield f"⟦padding: {len(ids)}⟧"
        else:
            yield "\n⟦next document⟧\n" if before not in (0, segment) else ""
            text = harmless(tokenizer.decode(ids)) if tokenizer else f" {' '.join(map(str, ids))} "
            yield text if counts else f"⟦context⟧{text}⟦/context⟧"
        at, before = at + len(ids), segment
