"""`show`: the rows of any step, as text that is safe to print."""

import functools
import itertools
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxlm_data.config import Config, load_config
from jaxlm_data.config.build import Leaf
from jaxlm_data.errors import integer
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.rows.plan import TOKENS, Batch
from jaxlm_data.storage import documents
from jaxlm_data.storage import tables as t
from jaxlm_data.storage.corpus import Corpus
from jaxlm_data.terminal import inert
from jaxlm_data.text import tokenizers


def show(
    config: Config | str | os.PathLike[str],
    step: int,
    row: int | None = None,
    *,
    evaluation: str | None = None,
    ids: bool = False,
) -> str:
    """Returns where a step's rows come from, and their text. Marks stand between ⟦ and ⟧.

    Args:
        config: A config, or its path.
        step: The step.
        row: One row of it; by default all.
        evaluation: The name of an evaluation set to look at, in place of training.
        ids: Gives ids, even where a tokenizer is known.
    """
    config = config if isinstance(config, Config) else load_config(config)
    if evaluation is not None and evaluation not in config._evals:
        raise ValueError(f"There is no evaluation set {evaluation!r}, only {list(config._evals)}.")
    pipeline = config._train if evaluation is None else config._evals[evaluation]
    schedule = pipeline.schedule
    count = schedule._numbers(integer("step", step, 0, schedule._last - 1)).size
    numbers = np.arange(count) if row is None else np.array([integer("row", row, 0, count - 1)])
    batch, lines = schedule._read(step, numbers), []
    tokenizer_of = functools.cache(lambda name: None if ids else _tokenizer(pipeline.leaves[name]))
    for i, number in enumerate(numbers.tolist()):
        trace = schedule.trace(step, number)
        source = f"source {inert(trace.source)}, " if trace.source else ""
        filler = ", only fills the last batch" * trace.padding
        lines.append(f"step {step}, row {number}: {source}epoch {trace.epoch}{filler}")
        leaf = pipeline.leaves[trace.source or ""]
        unit = "tokens" if isinstance(leaf.rows._holders()[0], Corpus) else "rows"
        lines += [f"  {inert(path)} {unit} [{start}, {stop})" for path, start, stop in trace.spans]
        values = {name: column[i] for name, column in batch.items()}
        lines += _texts(values, schedule, step, number, tokenizer_of(trace.source or ""))
    return "\n".join(lines)


def _tokenizer(leaf: Leaf) -> tokenizers.Base | None:
    holder = leaf.rows._holders()[0]
    if leaf.tokenizer:
        return tokenizers.load_tokenizer(leaf.tokenizer)
    try:
        record = holder.tokenizer if isinstance(holder, Corpus) else None
        return tokenizers.recorded(record, holder._store.systems) if record else None
    except ImportError as error:
        warnings.warn(f"Showing ids. {error}", stacklevel=2)
        return None


def _texts(row: Batch, schedule: Schedule, step: int, number: int, tokenizer: Any) -> Iterator[str]:
    for side in ("encoder_", ""):
        if (tokens := row.get(f"{side}tokens")) is None or tokens.ndim != 1:
            continue
        segments, mask = row.get(f"{side}segment_ids"), row.get(f"{side}mask", np.ones_like(tokens))
        if segments is None:
            segments = _segments(tokens, mask, schedule, step, number)
        if "encoder_tokens" in row:
            yield f"  {'encoder' if side else 'decoder'}:"
        for line in "".join(_marked(tokens, mask, segments, tokenizer)).split("\n"):
            yield f"  | {line}"


def _segments(tokens: Any, mask: Any, schedule: Schedule, step: int, number: int) -> Any:
    """Works out the documents and the padding of a row that has no `segment_ids`."""
    plan, (low, _), _ = schedule._plan_of(step, number)
    (width,), holder = plan.shapes["tokens"], plan.leaf._holders()[0]
    starts, filled = np.zeros(max(width, len(tokens)) + 1, int), int(plan.filled(width)[0]) - low
    for column, at, count, what, start in plan.all_ops().tolist():
        if column == TOKENS and what > t.DOWN and isinstance(holder, Corpus) and not holder._marked:
            inside = holder._bounds.searchsorted([start + 1, start + count])
            starts[holder._bounds[slice(*inside)] - start + at] = 1
    starts = starts[low:][: len(tokens)]
    if not isinstance(holder, Corpus):
        filled = int(np.flatnonzero(mask).max(initial=-1)) + 1
    elif holder._marked:
        starts[documents.marked(tokens, *holder._marks)] = 1
    return (1 + np.cumsum(starts)) * (np.arange(len(tokens)) < filled)


def _marked(tokens: Any, mask: Any, segments: Any, tokenizer: Any) -> Iterator[str]:
    scored = mask != 0
    last = np.flatnonzero(np.diff(segments[segments != 0]))  # its target is the next document's
    scored[last[last > 0]] |= scored[last[last > 0] - 1]
    keys = zip(segments.tolist(), (scored & (segments != 0)).tolist(), strict=True)
    at, before = 0, None
    for (segment, counts), run in itertools.groupby(keys):
        ids = tokens[at : at + len(list(run))].tolist()
        if not segment:
            yield f"⟦padding: {len(ids)}⟧"
        else:
            yield "\n⟦next document⟧\n" if before not in (None, segment) else ""
            text = _harmless(tokenizer.decode(ids)) if tokenizer else f" {' '.join(map(str, ids))} "
            yield text if counts else f"⟦context⟧{text}⟦/context⟧"
        at, before = at + len(ids), segment


def _harmless(text: str) -> str:
    """Spells out control characters and our own marks. Lines break after each `\\n`."""
    lines = text.replace("⟦", "\\u27e6").replace("⟧", "\\u27e7").split("\n")
    return "\\n\n".join(map(inert, lines))
