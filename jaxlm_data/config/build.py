"""From a config file to the same objects that Python would make."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import numpy as np

from jaxlm_data.arrays import Batch, Keys
from jaxlm_data.checks import IN_CONFIG
from jaxlm_data.config import documents, overlap, schema, unused_keys
from jaxlm_data.config.documents import excluded_documents
from jaxlm_data.config.run import Config, Leaf, Pipeline
from jaxlm_data.config.sources import MEGATRON_KEYS, Opener, cerebras, kind_name, megatron
from jaxlm_data.config.stages import (
    Stages,
    UniMax,
    has_unimax,
    limits,
    share_of,
    sources_within,
    stated_weights,
    weights_by_rule,
)
from jaxlm_data.config.unused_keys import Defaults
from jaxlm_data.config.yaml import Document, Place
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.io.finding import PathLike
from jaxlm_data.order.steps import Steps
from jaxlm_data.rows.base import ENDLESS, Parent, Rows, as_rows, require_rows
from jaxlm_data.rows.columns import Column, Columns
from jaxlm_data.rows.lineage import lineage
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.objectives import Masked, NgramFilter
from jaxlm_data.rows.sources import check_tokenizers, token_columns
from jaxlm_data.rows.transform import Transform

# ----
# Gives a config's sources the same columns, and its evaluation sets those of training.


_SEGMENTED = (None, "windows", "random_windows", "packed", "examples")


def _leaves(blend: schema.Blend) -> list[schema.Source]:
    return [source for _, source in sources_within(blend) if source.sources is None]


def flags_within(blend: schema.Blend) -> frozenset[str]:
    """Windows need segments, to agree with packed rows that they are mixed with."""
    has_packed = any(leaf.rows in ("packed", "examples") for leaf in _leaves(blend))
    runs = [leaf.megatron for leaf in _leaves(blend) if leaf.megatron]
    has_resets = any(run.reset_position_ids or run.reset_attention_mask for run in runs)
    return frozenset({"segments"} if has_packed or has_resets else ())


def flags_like(train: Pipeline, evaluation: schema.Source) -> frozenset[str]:
    """Returns the flags that add training's columns, unless a mixture's leaves would disagree."""
    trained = {name for leaf in train.leaves.values() for name in leaf.rows.shapes}
    flags, leaves = flags_within(evaluation), _leaves(evaluation)
    can_segment = all(s.rows in _SEGMENTED and s.segments is not False for s in leaves)
    if can_segment and {"segment_ids", "positions"} <= trained:
        flags |= {"segments"}
    can_span = all(s.rows == "packed" and s.attention_span is not False for s in leaves)
    if can_span and "attention_span" in trained:
        flags |= {"attention_span"}
    return flags


def like_training(rows: Rows, as_written: Rows, name: str, train: Pipeline) -> Rows:
    """Adds `source`, the number of the training source that has this name, and so `leaf`.

    With `index`, each is -1 where there is none.
    """
    mixture = next(part for part in lineage(train.schedule.rows) if isinstance(part, Mixture))
    labels = {"source": mixture.names.index(name) if name in mixture.names else -1}
    if "index" in mixture.labels:
        labels["index"] = -1
    if "leaf" in mixture.labels:
        labels["leaf"] = mixture.leaves.index(name) if name in mixture.leaves else -1
    labels = {column: value for column, value in labels.items() if column not in rows.shapes}
    return _LikeTraining(rows, as_written, labels) if labels or rows is not as_written else rows


class _LikeTraining(Transform):
    """States and reprs know the set as its keys describe it, whatever columns training adds."""

    def __init__(self, parent: Rows, as_written: Rows, labels: dict[str, int]) -> None:
        super().__init__(parent)
        self._as_written, self._labels = as_written, labels

    def __repr__(self) -> str:
        return repr(self._as_written)

    def apply(self, rows: Batch, keys: Keys) -> Batch:
        for name, value in self._labels.items():
            rows[name] = np.full(len(keys), value, np.int32)
        return rows

    def columns_from(self, parent: Columns) -> Columns:
        return parent | dict.fromkeys(self._labels, Column(()))

    def settings_before(self, draws: int) -> None:
        return None

    def parents(self, draws: int) -> list[Parent]:
        return [Parent(None, self._as_written, draws)]


def load_config(path: PathLike, *, allow_code: bool = False, leaf: bool = False) -> Config:
    """Reads a training run from a YAML config file, and opens its data. The result's `train` and
    `evals` are the same `Batches` that Python code would build.

    >>> _ = jd.prepare([{"text": "Hello, world"}], "web", "bytes")
    >>> with open("run.yaml", "w") as file:
    ...     print("length: 4", file=file)
    ...     print("batch_size: 2", file=file)
    ...     print("steps: 100", file=file)
    ...     print("sources: {web: {path: web}}", file=file)
    >>> train = jd.load_config("run.yaml").train
    >>> len(train), train[0]["tokens"].shape
    (100, (2, 4))

    Args:
        path: The local YAML file. Paths within it are relative to its folder.
        allow_code: Lets the file import the Python code that it names as "module:name". Allow that
            only for a file that you trust.
        leaf: Adds the column `leaf`, as `leaf: true` in the file would. It numbers each row's
            source among those of all nested mixtures.

    Raises:
        DataError: The config, or a file that it names, is missing or damaged.
        ValueError: The YAML, a key or a value is invalid, a key has no effect, an evaluation set
            shares tokens with training, or the file names code without `allow_code`. The message
            gives the line.
    """
    builder = _Builder(Document(os.fspath(path)), allow_code)
    if leaf:
        builder.run.leaf = True
    token = IN_CONFIG.set(True)
    try:
        train = builder.train()
        evals = builder.evaluations(train)
    finally:
        IN_CONFIG.reset(token)
    builder.refuse_unused_keys()
    return Config(os.fspath(path), train, evals)


class _Context(NamedTuple):
    """Where a source stands, and what it takes from the mixtures that it lies in."""

    place: Place
    name: str  # such as "web/de"
    shuffled: bool = False
    flags: frozenset[str] = frozenset()
    weights_by: str = "rows"
    share: float | None = 1.0  # of the run at its start; None while that is not known

    def within(self, source: str, share: float | None) -> _Context:
        name = f"{self.name}/{source}" if self.name else source
        return self._replace(place=(*self.place, "sources", source), name=name, share=share)


class _Builder:
    def __init__(self, document: Document, allow_code: bool) -> None:
        self.document, self.run = document, schema.validated(document)
        unused_keys.refuse_blanks(document)
        self.at = document.at
        self._defaults: dict[Place, Defaults] = {(): Defaults(self.run)}
        self._unimax: dict[str, UniMax] = {}  # the nested ones that plan for the whole run
        self.opener = Opener(self.run, os.path.dirname(os.path.abspath(document.path)), allow_code)
        self.leaves: dict[str, Leaf] = {}
        self._made: dict[tuple[Place, frozenset[str]], Rows] = {}
        self.skips = [range(*steps) for steps in self.run.skip or ()]
        with self.at("skip") if self.skips else self.at():
            self.stages = Stages(document, self.run, Steps(self.run.batch_size, self.skips))
        with self.at("imports"):
            for module in self.run.imports or ():
                self.opener.imported(f"{module}:__name__")

    def train(self) -> Pipeline:
        run = self.run
        arguments = run.given("steps", "tokens", "remainder", "microbatches", "filler")
        arguments |= {"size": run.batch_size, "length": run.piece_length, "skip": self.skips}
        if run.steps is not None and run.tokens is not None:
            with self.at("tokens"):
                raise ValueError("Give steps or tokens, not both.")
        rows = self.mixture(run, _Context((), "", True, flags_within(run)))
        unweighted = isinstance(rows, Mixture) and not rows.is_weighted
        if run.repeat or (unweighted and (run.steps or run.tokens) and run.size is None):
            with self.at("repeat"):
                rows = rows.repeat(run.repeat)
        unused_keys.check_last_batch(self.document, (), run, is_endless=len(rows) == ENDLESS)
        arguments["exclude"] = {step: self.excluded(step) for step in run.exclude or ()}
        pipeline = self.pipeline((), rows, arguments)
        pipeline.schedule.timetable = self.stages.timetable
        for name, unimax in self._unimax.items():
            with self.at(*unimax.place):
                unimax.check_limit(name, pipeline.schedule)
        return pipeline

    def excluded(self, step: int) -> Any:
        """Reads the files that one step of `exclude` names."""
        with self.at("exclude", str(step)):
            return excluded_documents((self.run.exclude or {})[step], self.opener.resolved)

    def evaluations(self, train: Pipeline) -> dict[str, Pipeline]:
        pipelines, trained = {}, overlap.Training(train.leaves)
        trained_ids = token_columns({"training": train.schedule.rows})
        for name, source in (self.run.evals or {}).items():
            pipelines[name] = pipeline = self.evaluation(name, source, train)
            own = token_columns({f"evaluation set {name!r}": pipeline.schedule.rows})
            with self.at("evals", name):
                check_tokenizers([*trained_ids, *own])
                if not source.overlaps_training:
                    trained.refuse_shared_tokens(pipeline.leaves)
        return pipelines

    def evaluation(self, name: str, source: schema.Evaluation, train: Pipeline) -> Pipeline:
        place = "evals", name
        flags, own_flags = flags_like(train, source), flags_within(source)
        rows = as_written = self.source(source, _Context(place, "", flags=flags))
        if flags != own_flags:
            as_written = self.source(source, _Context(place, "", flags=own_flags))
        with self.at(*place):
            require_rows(rows, "An evaluation set")
            rows = like_training(rows, as_written, name, train)
        unused_keys.check_last_batch(self.document, place, source, is_endless=len(rows) == ENDLESS)
        size = source.batch_size or self.run.batch_size[max(self.run.batch_size)]
        arguments = {"size": size, "remainder": source.batch_remainder or "pad"}
        arguments |= source.given("steps", "microbatches", "filler")
        return self.pipeline(place, rows, arguments)

    def refuse_unused_keys(self) -> None:
        unused_keys.check_repeats(self.document, self.run)
        for place, defaults in reversed(self._defaults.items()):
            defaults.refuse_unused(self.document, place)

    def pipeline(self, place: Place, rows: Rows, arguments: dict[str, Any]) -> Pipeline:
        leaves, self.leaves, self._made = self.leaves, {}, {}
        with self.at(*place):
            return Pipeline(Schedule(rows, **arguments), leaves)

    def mixture(self, blend: schema.Blend, context: _Context) -> Rows:
        context = context._replace(
            shuffled=context.shuffled and blend.cerebras is None,
            weights_by=blend.weights_by or context.weights_by,
        )
        place, given = context.place, blend.sources or {}
        sources = {n: self.source(each, context.within(n, None)) for n, each in given.items()}
        weights = self.weights(blend, context, sources) if sources else None
        stages = self.stages.by_row(blend, place, sources) if sources else {}
        for name, source in given.items():
            # UniMax needs its mixture's share, and that may need the size found above.
            if context.share is not None and has_unimax(source):
                with self.at(*place, "sources", name):
                    share = context.share * share_of(name, weights or stages.get(0))
                sources[name] = self.source(source, context.within(name, share))
        defaults = self._defaults[place]
        with self.at(*place or ("sources",)):
            if blend.cerebras is not None:
                return cerebras(blend, sources, defaults, self.opener)
            return Mixture(
                sources,
                weights,
                stages_by_row=stages,
                max_epochs=limits(blend),
                seed=defaults.take("seed") if blend.order == "random" else defaults.peek("seed"),
                cache=self.opener.cache,
                weights_by=context.weights_by,
                **blend.given("order", "size", "leaf"),
            )

    def weights(
        self, blend: schema.Blend, context: _Context, sources: dict[str, Rows]
    ) -> dict[str, float] | None:
        staged = {name for stage in (blend.stages_by_row or {}).values() for name in stage.weights}
        if context.place[:1] != ("evals",):
            own = f"{context.name}/" if context.name else ""
            stages = [*(self.run.stages or {}).values(), *(self.run.stages_by_row or {}).values()]
            outer = (name for stage in stages for name in stage.weights)
            staged |= {name.removeprefix(own) for name in outer if name.startswith(own)}
        stated = stated_weights(blend, staged)
        if blend.weights is None:
            return stated
        place, limit, share = (*context.place, "weights"), blend.weights.unimax, context.share

        def run_rows() -> int:
            if place[0] == "evals":
                raise ValueError("In an evaluation set, unimax needs rows: N beside it.")
            rows = self.stages.budget(sources).rows_for(".".join(place))
            is_set_aside = any(name.partition("/")[0] in sources for name in staged)  # by a stage
            if limit and share and context.name and not is_set_aside:
                self._unimax[context.name] = UniMax(place, limit, rows, share, sources)
            return rows

        with self.at(*place):
            if stated:
                raise ValueError("Give weights here, or a weight in each source, not both.")
            return weights_by_rule(
                blend.weights, sources, context.weights_by, context.share, run_rows
            )

    def source(self, source: schema.Source, context: _Context) -> Rows:
        """Makes each source once, but for one that must be made again when its share is known."""
        key = context.place, context.flags
        if key not in self._made or has_unimax(source):
            self._made[key] = self.new_source(source, context)
        return self._made[key]

    def new_source(self, source: schema.Source, context: _Context) -> Rows:
        place, name, shuffled, flags = context.place, context.name, context.shuffled, context.flags
        outer = self._defaults[place[:-2] if place[-2] == "sides" else ()]
        defaults = self._defaults.setdefault(place, Defaults(source, outer))
        self.check_keys(source, place)
        rows: Rows
        if source.sources is not None:
            rows, shuffled = self.mixture(source, context), False
        sides = self.sides(source, place, name)
        with self.at(*place):
            if source.megatron is not None:
                rows, leaves = megatron(source, self.opener, defaults, place[0] == "evals", flags)
                self.leaves |= {f"{name}/{n}".strip("/"): leaf for n, leaf in leaves.items()}
                shuffled = False
            elif source.sources is None:
                self.leaves[name] = leaf = self.opener.leaf(source, defaults, flags, sides)
                require_rows(leaf.kept, "A source")
                rows, shuffled = leaf.kept, shuffled and len(leaf.kept) != ENDLESS
            rows = self.transformed(rows, source, defaults)
            if source.sample:
                rows = rows.sample(defaults.take("seed"))
            elif source.shuffle or source.block or (shuffled and source.shuffle is None):
                rows = rows.shuffle(defaults.take("seed"), **source.given("block", "window"))
            return rows.repeat(source.repeat) if source.repeat else rows

    def transformed(self, rows: Rows, source: schema.Source, defaults: Defaults) -> Rows:
        if source.ngram_filter:
            rows = NgramFilter(rows, **source.ngram_filter.given(*schema.Ngrams.model_fields))
        if source.masked:
            options = source.masked.given(*schema.Masking.model_fields)
            if "seed" not in options:
                options["seed"] = defaults.take("seed")
            rows = Masked(rows, **options)
        if source.map:
            rows = rows.map(self.opener.imported(source.map.function), seed=source.map.seed)
        for wrapper in source.wrap or ():
            wrapped = self.opener.imported(wrapper.kind)(rows, **wrapper.options or {})
            rows = as_rows(wrapper.kind, wrapped)
        return rows

    def sides(self, source: schema.Source, place: Place, name: str) -> dict[str, Rows]:
        sides = {}
        for side, given in (source.sides or {}).items():
            with self.at(*place, "sides", side):
                unused_keys.check_side(given)
                own = given.model_copy(update=documents.inherited(source, given))
            sides[side] = self.source(own, _Context((*place, "sides", side), name))
        return sides

    def check_keys(self, source: schema.Source, place: Place) -> None:
        if source.sources is not None:
            kind, allowed = "a nested mixture", set(schema.Blend.model_fields)
        elif source.megatron is not None:
            kind, allowed = "a Megatron run", MEGATRON_KEYS
        else:
            with self.at(*place, "rows"):
                kind = kind_name(source)
                allowed = self.opener.keys_of(source)
        unused_keys.check_source(self.document, place, source, kind, allowed)
