"""`plan`: what a run will read, and what looks wrong with it.

It must answer in a second for a run of trillions of tokens, so it counts and does not read. Each
source's rows come from the blend. Its tokens are those rows times its average row, which
`rows/measures.py` works out. `plan` refuses nothing itself: every check lives in the objects that
training uses, so a run that was never planned is just as safe. Only to fill a cache for the
hosts does it read a row of each source.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxlm_data import cache
from jaxlm_data.corpus.views import Cut, Selection, View
from jaxlm_data.errors import ResumeError, optional
from jaxlm_data.feed.phase import Source
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.feed.state import State
from jaxlm_data.inspect.card import add_data_card
from jaxlm_data.inspect.runs import InspectedRun, RunLike, as_run
from jaxlm_data.inspect.tables import Report
from jaxlm_data.io.atomic import atomic
from jaxlm_data.log import progress
from jaxlm_data.rows.base import ENDLESS, Rows
from jaxlm_data.rows.continued import Continued
from jaxlm_data.rows.measures import (
    distinct_rows,
    excluded_share,
    kind_of,
    padding_share,
    reach,
    real_share,
    rows_per_pass,
    scored_share,
    slots_in_a_row,
    tokens_left_out,
)
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.span_rows import SpanRows, corpora_of
from jaxlm_data.rows.tree import UNMIXED, ends, leaves_of, lineage, sources_in, walk
from jaxlm_data.terminal import escape_controls
from jaxlm_data.text.tokenizers.load import TokenizerLike, load_tokenizer

_FAR = 10**12  # rows that stand in for an infinite stage, to work out its shares
_AMOUNTS = ("real_tokens", "scored_tokens", "excluded_tokens")
_MOST_FOLLOWED = 1 << 20  # rows; in a longer run, a shuffled or cut mixture counts as if in order
_MANY_EPOCHS = 4
_MUCH_LEFT_OUT = 0.05  # of a source's tokens
_NAMED, _PLOTTED_PARTS = 12, 100  # sources in the legend, and ranges of steps


def plan(
    config: RunLike,
    *,
    hosts: int | None = None,
    resume: State | None = None,
    tokenizer: TokenizerLike | None = None,
    data_card: bool = True,
) -> dict[str, Any]:
    """Returns a report on what a run will read: the tokens, share and epochs of each source, with
    warnings about likely mistakes. Call it before training starts. If the run or
    `$JAXLM_DATA_CACHE` names a cache, it also builds all the tables that the hosts will need.

    >>> corpus = jd.Corpus.from_documents([range(41)])
    >>> train = jd.Batches(jd.Windows(corpus, length=4).repeat(), size=2, steps=25)
    >>> report = jd.plan(train)
    >>> report["tokens"], report["sources"]["rows"]["epochs"]
    (200, 5.0)
    >>> report["warnings"]
    ["Source 'rows' is repeated 5.0 times."]
    >>> print(str(report).splitlines()[0])
    25 steps, 50 rows, 200 tokens (200 real, 200 scored)

    Args:
        config: The run: a `Batches`, a `Config`, or a config's path or mapping. For one that
            names Python code, pass `load_config(path, allow_code=True)`.
        hosts: Checks that every batch divides evenly among this many hosts.
        resume: A saved loader state. Checks that the run can resume from it, and follows any
            `reweight` calls that it records.
        tokenizer: The model's tokenizer. Warns of each source that another one made.
        data_card: Gives each source's `paths`, `fingerprint`, `tokenizer` and `documents` too. That
            reads a sample of its tokens, and once for each cache, where its documents end.

    Returns:
        A dict that JSON can hold, and that prints as the tables of `jaxlm-data plan`. A count is
        None if it is unknown, or if the run is infinite.

        - `steps`, `rows`, `tokens`: the size of the run, padding included.
        - `real_tokens`, `scored_tokens`: those that are not padding, and those that count in the
          loss. Both come from each source's average row, less its share of excluded documents.
        - `excluded_tokens`: how many real tokens `exclude` turns into padding, by that estimate.
        - `sources`: by path, such as "web/de". Without a mixture, the one source is "rows". Each
          has those counts, and the `dropped_tokens` and `truncated_tokens` of its data that no row
          holds. Its `unscored_documents` are those that truncation left with nothing scored.
        - `stages`: the same counts for each range of steps that has its own weights.
        - `after`: in a later phase, its first `step`, the `tokens` before that, and the sources
          that are `retired`. All counts but `steps` are then this phase's alone. Each source's
          `phase` has its `start` ("goes on", "unread rest" or "anew"), its `finished_epochs`, and
          for a rest its `unread_tokens` and their `unread_share` of an epoch.
        - `exclusions`: the `step`, the `source` and the number of `documents` of each exclusion.
        - `evals`: the size of each evaluation set.
        - `warnings`, `errors`: messages. A failed check of `hosts` or `resume` is an error.
        - `resume`, `reweights`: the outcome of that check, and the state's `reweight` count.

    Raises:
        TypeError: `config` is not a run.
        ValueError: The config file is invalid.
        DataError: A file is missing or damaged.
    """
    run, resumed = as_run(config), None
    if resume is not None:
        try:
            run, resumed = run.replay(resume), {"ok": True, "step": resume["step"]}
        except ResumeError as error:
            resumed = {"ok": False, "reason": str(error)}
    schedule = run.schedule
    counter, ramps = _Counter(schedule), _ramps(schedule)
    steps = None if len(schedule) == ENDLESS else len(schedule)
    whole = counter.count(schedule.start, steps)
    edges = sorted({*ramps, *ramps.values()})
    starts = [step for step in edges if step == schedule.start or steps is None or step < steps]
    report = {
        "steps": steps,
        **{key: whole[key] for key in ("rows", "tokens", *_AMOUNTS)},
        "sources": {n: _facts(leaf) | whole["sources"][n] for n, leaf in counter.leaves.items()},
        "after": _earlier_phases(schedule),
        "stages": [
            counter.count(start, stop) | {"ramp": ramps.get(start, start) > start}
            for start, stop in zip(starts, [*starts[1:], steps], strict=True)
        ],
        "exclusions": _exclusions(schedule),
        "reweights": len(schedule.history.reweights),
        "evals": {name: _evaluation(each.schedule) for name, each in run.evals.items()},
        "errors": [] if hosts is None else list(_indivisible(run, hosts)),
    }
    begun = {"/".join(p): s for p, s in schedule.phase.sources.items()} if schedule.phase else {}
    for name, source in report["sources"].items():
        source["phase"] = _start_in_phase(begun, name) if begun else None
    if data_card:
        add_data_card(report, run)
    report["warnings"] = [
        *_unused_or_overused(report),
        *_surprises_of_phase(schedule, report),
        *_mostly_left_out(report),
        *_unreached_stages(schedule),
        *_unreached_exclusions(schedule),
        *_missing_columns(run),
        *(() if tokenizer is None else _made_by_others(counter.leaves, tokenizer)),
    ]
    for each in (run, *run.evals.values()):
        _fill_cache(each.schedule)
    if resumed:
        report["resume"] = resumed
        if not resumed["ok"]:
            report["errors"].append(resumed["reason"])
    printable = Report(report)
    printable.hosts = hosts
    return printable


def _fill_cache(schedule: Schedule) -> None:
    """Does what makes a host build its tables: it describes the run, and reads from each source."""
    parts = list(lineage(schedule.rows))
    rests = [part.rest.rows for part in parts if isinstance(part, Continued) and part.rest]
    parts += [part for rest in rests for part in lineage(rest)]
    kinds = {id(part): part for part in parts if isinstance(part, SpanRows) and len(part)}.values()
    if not any(cache.is_named(c.store.cache) for kind in kinds for c in kind.corpora):
        return  # it may be a laptop's, and the tables may take a scan of all the data
    with progress("Filling the cache", len(kinds), "source", leave=False) as work:
        schedule.describe(schedule.stop)
        for kind in kinds:
            kind[0]
            work.update()


def _ramps(schedule: Schedule) -> dict[int, int]:
    """Returns the step at which each planned stage begins, with the step at which its ramp ends."""
    mixture = next((rows for rows in lineage(schedule.rows) if isinstance(rows, Mixture)), None)
    steps, first = schedule.steps, schedule.start
    ramps = {first: first}
    if mixture is None:
        return ramps
    for stage in mixture.stages:
        if stage.row < len(mixture):
            start = max(steps.step_of(steps.delivered(stage.row)), first)
            end = steps.holding(steps.delivered(stage.end)) if stage.ramp else start
            ramps[start] = max(end, start)
    nexts = [*list(ramps)[1:], schedule.stop]
    return {start: min(end, n) for (start, end), n in zip(ramps.items(), nexts, strict=True)}


def _earlier_phases(schedule: Schedule) -> dict[str, Any] | None:
    if schedule.phase is None:
        return None
    retired = [each.name for each in schedule.phase.retired if not each.is_retired]
    return {"step": schedule.start, "tokens": schedule.steps.past.tokens, "retired": retired}


def _start_in_phase(by_name: Mapping[str, Source], leaf: str) -> dict[str, Any]:
    """The leaves of a shuffled mixture are one source to a phase, and each gets its figures."""
    while leaf not in by_name:
        leaf = leaf.rpartition("/")[0]
    source = by_name[leaf]
    rest = source.rest
    unread = None if source.start != "unread rest" else rest.unread if rest else 0
    return {
        "start": source.start,
        "finished_epochs": source.progress.finished_epochs,
        "unread_tokens": unread,
        "unread_share": unread / rest.total if unread and rest else unread,
    }


def _surprises_of_phase(schedule: Schedule, report: Mapping[str, Any]) -> Iterator[str]:
    if schedule.after is None or schedule.phase is None:
        return
    if schedule.after.state["reweights"] != "[]":
        yield "The earlier phase was reweighted as it ran. This one has the weights that it states."
    for source in schedule.phase.sources.values():
        name = source.progress.name
        if source.has_new_shards and any(_is_cut(each.view) for each in corpora_of(source.rows)):
            yield (
                f"Source {name!r} has grown, so its subset or split has moved, and it may train on "
                "what was held out. Add the new shards as a source of their own."
            )
        shares = {s["start"]: s["sources"].get(name, {}).get("share") for s in report["stages"]}
        if source.start == "anew" and shares[schedule.start] and 0 in shares.values():
            step = next(step for step, share in shares.items() if share == 0)
            yield f"The new source {name!r} gets no rows from step {step:,}. Name it in that stage."


def _is_cut(view: View) -> bool:
    return isinstance(view, Cut) or (isinstance(view, Selection) and _is_cut(view.parent))


def _exclusions(schedule: Schedule) -> list[dict[str, Any]]:
    """Returns how many documents each step of `exclude` adds, for each source."""
    return [
        {
            "step": max(int(step), schedule.start),
            "source": source or UNMIXED,
            "documents": added["documents"],
        }
        for step, sources in schedule.exclusions.describe(schedule.stop).items()
        for source, added in sources.items()
    ]


def _indivisible(run: InspectedRun, hosts: int) -> Iterator[str]:
    for name, each in {"": run, **run.evals}.items():
        try:
            each.schedule.shard(0, hosts)
        except ValueError as error:
            yield f"evals.{name}: {error}" if name else str(error)


class _Counter:
    """Counts each leaf's rows and tokens in ranges of steps. It measures each leaf only once."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.leaves = schedule, leaves_of(schedule.given_rows)
        self._slots = slots_in_a_row(schedule.rows)
        # Under a `Zip`, a leaf fills only a part of each row.
        fill_rows = self._slots and not any(node.prefix for node in sources_in(schedule.rows))
        self._is_exact = schedule.draws <= _MOST_FOLLOWED
        self._real, self._scored = (
            {name: measure(rows) if fill_rows else None for name, rows in self.leaves.items()}
            for measure in (real_share, scored_share)
        )
        self._per_pass = {name: rows_per_pass(rows) for name, rows in self.leaves.items()}
        self._excluded_share = functools.cache(
            lambda name, documents: excluded_share(self.leaves[name], documents)
        )

    def count(self, start: int, stop: int | None) -> dict[str, Any]:
        """Without a `stop`, the steps are infinite, and only their shares are known."""
        is_infinite = stop is None
        if stop is None:
            stop = start + _FAR // self.schedule.steps.size(start)
        drawn, lost = (
            self.schedule.leaf_rows(start, stop, exact=self._is_exact),
            self._lost(start, stop),
        )
        amounts: dict[str, dict[str, Any]] = {
            name: {
                "drawn": count,
                "epochs": count / size if (size := self._per_pass[name]) else None,
                "real_tokens": self._tokens(count - lost[name], self._real[name]),
                "scored_tokens": self._tokens(count - lost[name], self._scored[name]),
                "excluded_tokens": self._tokens(lost[name], self._real[name]),
            }
            for name, count in drawn.items()
        }
        rows = self.schedule.count_rows(start, stop)
        totals = {"stop": stop, "rows": rows, "tokens": self._tokens(rows, 1)}
        totals |= {key: _sum(each[key] for each in amounts.values()) for key in _AMOUNTS}
        all_real = totals["real_tokens"]
        if all_real is None and self.schedule.exclusions.at(stop - 1) is not None:
            totals["excluded_tokens"] = None
        sources = {
            name: {
                "share": drawn[name] / max(rows, 1),
                "token_share": (each["real_tokens"] or 0) / all_real if all_real else None,
                **(dict.fromkeys(each) if is_infinite else each),
            }
            for name, each in amounts.items()
        }
        return {
            "start": start,
            **(dict.fromkeys(totals) if is_infinite else totals),
            "sources": sources,
        }

    def _lost(self, start: int, stop: int) -> dict[str, float]:
        """Returns how many rows' worth of each leaf the exclusions blank in some steps."""
        lost, excluded = dict.fromkeys(self.leaves, 0.0), self.schedule.exclusions
        changes = [step for step in excluded.starts if start < step < stop]
        for first, last in itertools.pairwise([start, *changes, stop]):
            if by_path := excluded.by_source(first):
                drawn = self.schedule.leaf_rows(first, last, exact=self._is_exact)
                for path, documents in by_path.items():
                    if (name := "/".join(path) or UNMIXED) in drawn:
                        lost[name] += self._excluded_share(name, documents) * drawn[name]
        return lost

    def _tokens(self, rows: float, share: float | None) -> int | None:
        if not rows:
            return 0
        return None if share is None or not self._slots else round(rows * (share * self._slots))


def _sum(counts: Iterable[int | None]) -> int | None:
    listed = list(counts)
    return None if None in listed else sum(filter(None, listed))


def _facts(leaf: Rows) -> dict[str, Any]:
    """Returns what one pass over a leaf holds."""
    kind, rows, left_out = kind_of(leaf), distinct_rows(leaf), tokens_left_out(leaf)
    is_known = all(isinstance(node.rows, SpanRows) for node in ends(leaf))
    tokens = {
        "tokens": sum(each.tokens for each in reach(rows)),
        "dropped_tokens": left_out.dropped,
        "truncated_tokens": left_out.truncated,
        "unscored_documents": left_out.unscored,
    }
    return {
        "kind": type(kind).__name__,
        "rows": None if len(rows) == ENDLESS else len(rows),
        **(tokens if is_known else dict.fromkeys(tokens)),
        "padding": padding_share(kind),
        "bytes_per_token": _bytes_per_token(kind),
    }


def _bytes_per_token(rows: Rows) -> float | None:
    """Of the whole folders that the rows are a part of, by what `prepare` has counted."""
    wholes = [corpus.whole for corpus in corpora_of(rows)]
    size = _sum(whole.text_bytes for whole in wholes)
    return size / sum(map(len, wholes)) if size else None


def _evaluation(schedule: Schedule) -> dict[str, Any]:
    steps, rows = len(schedule), len(schedule.rows)
    return {
        "steps": None if steps == ENDLESS else steps,
        "rows": None if rows == ENDLESS else rows,
        "sources": {name: _facts(leaf) for name, leaf in leaves_of(schedule.rows).items()},
    }


def _unused_or_overused(report: Mapping[str, Any]) -> Iterator[str]:
    for name, source in report["sources"].items():
        if not any(stage["sources"][name]["share"] for stage in report["stages"]):
            yield f"Source {name!r} is never drawn."
            continue
        earlier = (source["phase"] or {}).get("finished_epochs") or 0
        if source["epochs"] and (epochs := earlier + source["epochs"]) > _MANY_EPOCHS:
            yield f"Source {name!r} is repeated {epochs:.1f} times."


def _mostly_left_out(report: Mapping[str, Any]) -> Iterator[str]:
    named = {f"Source {name!r}": source for name, source in report["sources"].items()}
    for name, evaluation in report["evals"].items():
        for inner, source in evaluation["sources"].items():
            path = name if inner == UNMIXED else f"{name}/{inner}"
            named[f"Evaluation set {path!r}"] = source
    for name, source in named.items():
        dropped, truncated = source["dropped_tokens"], source["truncated_tokens"]
        if (
            source["tokens"]
            and (share := (dropped + truncated) / source["tokens"]) > _MUCH_LEFT_OUT
        ):
            yield (
                f"{name} leaves out {min(share, 1):.0%} of its tokens: {dropped:,} in dropped "
                f"documents, and {truncated:,} by truncation."
            )
        if unscored := source["unscored_documents"]:
            yield (
                f"{name} has nothing left to score in {unscored:,} of its truncated documents. "
                "Raise its length, or drop the long ones."
            )


def _unreached_stages(schedule: Schedule) -> Iterator[str]:
    steps = schedule.steps
    for node in walk(schedule.rows, schedule.draws):
        mixture, path, drawn = node.rows, node.name, node.draws
        if not isinstance(mixture, Mixture):
            continue
        starts, end = [each.row for each in mixture.stages], min(drawn, len(mixture))
        for row, stop in zip(starts[1:], [*starts[2:], ENDLESS], strict=False):
            if path:
                stage = f"The stage at row {row:,} of source {path!r}"
            else:
                stage = f"The stage at step {steps.step_of(steps.delivered(row)):,} (row {row:,})"
            counts_run_rows = not path and drawn <= len(mixture)  # as skips do
            if row >= end:
                yield f"{stage} is never reached: the run uses {end:,} rows of its mixture."
            elif counts_run_rows and steps.delivered(row) == steps.delivered(stop):
                yield f"{stage} is never reached: all its rows are skipped."


def _unreached_exclusions(schedule: Schedule) -> Iterator[str]:
    for step in map(int, schedule.exclusions.describe(ENDLESS)):
        if step >= schedule.stop:
            yield (
                f"The exclusion at step {step:,} is never reached: the run has "
                f"{schedule.stop:,} steps."
            )


def _missing_columns(run: InspectedRun) -> Iterator[str]:
    trained = run.schedule.rows.shapes
    for name, evaluation in run.evals.items():
        if missing := sorted(trained.keys() - evaluation.schedule.rows.shapes.keys()):
            yield f"Evaluation set {name!r} lacks the training set's columns {missing}."


def _made_by_others(leaves: Mapping[str, Rows], tokenizer: TokenizerLike) -> Iterator[str]:
    wanted = load_tokenizer(tokenizer).record()
    for name, rows in leaves.items():
        records = (record for corpus in corpora_of(rows) for record in corpus.tokenizers)
        if other := next((r for r in records if r["digest"] != wanted["digest"]), None):
            yield f"Source {name!r} has the tokenizer {other['name']}, not {wanted['name']}."


def _between(start: int, stop: int, parts: int) -> set[int]:
    return {start + (stop - start) * i // parts for i in range(parts + 1)}


def plot(schedule: Schedule, path: str) -> None:
    """Draws each leaf's share of the rows over the steps, into a file."""
    figure = optional("matplotlib.figure", "plot", "--plot").Figure((8, 3.6), layout="constrained")
    ramps = _ramps(schedule)
    last = (
        max(1000, 2 * max(ramps.values()))
        if len(schedule) == ENDLESS
        else max(len(schedule), schedule.start + 1)
    )
    ramps = {start: end for start, end in ramps.items() if start < last}
    steps = {*ramps, *_between(schedule.start, last, _PLOTTED_PARTS)}
    for start, end in ramps.items():
        steps |= _between(start, end, _PLOTTED_PARTS // 2)
    edges = sorted(steps)
    counts = [
        schedule.leaf_rows(start, stop, exact=False) for start, stop in itertools.pairwise(edges)
    ]
    shares = [[c[name] / sum(c.values()) for c in [*counts, counts[-1]]] for name in counts[0]]
    axes = figure.subplots()
    areas = axes.stackplot(edges, shares, step="post")
    for start, end in ramps.items():
        if end > start:
            axes.vlines([start, end], 0, 1, colors="black", linestyles="dotted", linewidths=0.8)
            axes.text((start + end) / 2, 1.01, "ramp", ha="center", va="bottom", size="small")
    axes.set(xlabel="step", ylabel="share of rows", xlim=(schedule.start, last), ylim=(0, 1))
    labels = [escape_controls(name).replace("$", r"\$") for name in counts[0]]
    figure.legend(areas[:_NAMED], labels[:_NAMED], loc="outside right upper", frameon=False)
    with atomic(Path(path)) as temporary:
        figure.savefig(temporary, format=Path(path).suffix[1:] or "png", dpi=120)
