"""Builds a config's run from the same objects that Python code would use.

Sources are made from the leaves up, but two things reach across the file. Rows that are mixed, or
that one step function takes in training and in evaluation, must have the same columns. And UniMax
weights need their mixture's share of the run, which may follow from that mixture's own size, so
such a mixture is made twice.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlm_data.arrays import Batch, Keys
from jaxlm_data.checks import integer
from jaxlm_data.config import overlap, phases, schema, simulate, stages, unused_keys
from jaxlm_data.config.documents import read_exclusions
from jaxlm_data.config.extends import Chain
from jaxlm_data.config.signatures import as_whole_number
from jaxlm_data.config.sources import Context, Opener
from jaxlm_data.config.unused_keys import Defaults
from jaxlm_data.config.yaml import Place, Refusal, at, parse_scalar
from jaxlm_data.errors import called_from
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.feed.seen import Seen
from jaxlm_data.io.finding import PathLike
from jaxlm_data.lazy import cached_property
from jaxlm_data.log import progress
from jaxlm_data.rows.base import ENDLESS, Rows, as_rows, require_rows
from jaxlm_data.rows.columns import Column, Columns
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.span_rows import check_tokenizers, corpora_of, token_columns
from jaxlm_data.rows.transform import Transform
from jaxlm_data.rows.tree import lineage
from jaxlm_data.urls import public_name

if TYPE_CHECKING:
    from jaxlm_data.feed.batches import Batches

_COLUMNS_OF_FLAGS = {"segments": {"segment_ids", "positions"}, "attention_span": {"attention_span"}}


def load_config(
    path: PathLike | Mapping[str, Any],
    *,
    allow_code: bool = False,
    leaf: bool = False,
    allow_missing: bool = False,
) -> Config:
    """Reads a training run from a YAML config file or a mapping, and opens its data. The result's
    `train` and `evals` are the same `Batches` that Python code would build.

    >>> _ = jd.prepare([{"text": "Hello, world"}], "web", "bytes")
    >>> with open("run.yaml", "w") as file:
    ...     print("length: 4", file=file)
    ...     print("batch_size: 2", file=file)
    ...     print("steps: 100", file=file)
    ...     print("sources: {web: {path: web}}", file=file)
    >>> train = jd.load_config("run.yaml").train
    >>> len(train), train[0]["tokens"].shape
    (100, (2, 4))
    >>> jd.load_config({"extends": "run.yaml", "batch_size": 3}).train[0]["tokens"].shape
    (3, 4)

    Args:
        path: The YAML file, or its URL. Paths within it are relative to its folder. Or a mapping
            with the same keys, such as Hydra composes, whose paths are relative to the working
            directory.
        allow_code: Lets the file import the Python code that it names as "module:name". Allow that
            only for a file that you trust.
        leaf: Adds the column `leaf`, as `leaf: true` in the file would. It numbers each row's
            source among those of all nested mixtures.
        allow_missing: Opens our folders although shards are missing, as `Corpus` does, and leaves
            out the evaluation sets. That is only for `train.seen`, after a shard was lost.

    Raises:
        DataError: The config, or a file that it names, is missing or damaged.
        ResumeError: With `after`, a source has changed that has no epoch of tokens.
        TypeError: `path` is neither a path nor a mapping.
        ValueError: The YAML, a key or a value is invalid, a key has no effect, an evaluation set
            shares tokens with training, or the file names code without `allow_code`. The message
            gives the key, with its file and line.
    """
    given = path if isinstance(path, Mapping) else os.fspath(path)
    chain = Chain(given)
    loading = progress(f"Loading {chain.documents[-1].name}", 0, "source", leave=False)
    with chain.locating(), called_from("config"), loading:
        run = schema.read_run(chain.data)
        unused_keys.check_blanks(chain)
        if leaf:
            run = run.model_copy(update={"leaf": True})
        builder = _Builder(run, chain, allow_code, allow_missing, loading)
        train = builder.build_training()
        evals = {}
        if not allow_missing:
            evals = builder.build_evaluations(train)
            builder.refuse_unused_keys()
    return Config(public_name(given) if isinstance(given, str) else None, train, evals)


class Config:
    r"""A training run as `load_config` reads it from a YAML file: its training batches, and its
    evaluation sets.

    Get one from `load_config`, and do not construct it yourself. `plan`, `show` and `find` take it.
    JAX and grain are imported only when `train` or `evals` is first used.

    >>> _ = jd.prepare([{"text": "Hello, world"}], "web", "bytes")
    >>> with open("run.yaml", "w") as file:
    ...     print("length: 4\nbatch_size: 2\nsteps: 100", file=file)
    ...     print("sources: {web: {path: web, subset: 0-0.6}}", file=file)
    ...     print("evals: {held_out: {path: web, subset: 0.6-1}}", file=file)
    >>> config = jd.load_config("run.yaml")
    >>> config.train[0]["tokens"].shape, len(config.evals["held_out"])
    ((2, 4), 1)
    >>> config.vocab_size, len(config.rows)
    (257, 200)

    Args:
        path: The YAML file, or None for a mapping. It is also the attribute `path`.
        schedule: The training run, as `load_config` builds it.
        eval_schedules: Each evaluation set by name, likewise.
    """

    def __init__(
        self,
        path: str | None,
        schedule: Schedule,
        eval_schedules: dict[str, Schedule],
    ) -> None:
        self.path, self.schedule, self.eval_schedules = path, schedule, eval_schedules

    @cached_property
    def train(self) -> Batches:
        """The training batches, indexed by step. Pass them to a `Loader`."""
        return _as_batches(self.schedule)

    @cached_property
    def evals(self) -> dict[str, Batches]:
        """The batches of each evaluation set, by its name in the file."""
        return {name: _as_batches(schedule) for name, schedule in self.eval_schedules.items()}

    @property
    def vocab_size(self) -> int | None:
        """The largest vocabulary size among the tokenizers that made the training sources. It is
        None if no source records one, as for files that `prepare` did not write.
        """
        corpora = corpora_of(self.schedule.rows)
        records = (record for corpus in corpora for record in corpus.tokenizers)
        return max(filter(None, (record["vocab_size"] for record in records)), default=None)

    @property
    def rows(self) -> Rows:
        """All the rows of the training run, in the order that its batches hold them. Pass them to
        `write` to store the run.

        Raises:
            ValueError: The run is infinite, or it excludes documents.
        """
        return self.schedule.delivered()


def _as_batches(schedule: Schedule) -> Batches:
    from jaxlm_data.feed.batches import Batches  # it imports grain, which no command needs

    return Batches.of(schedule)


class _Builder:
    def __init__(
        self,
        run: schema.Run,
        chain: Chain,
        allow_code: bool,
        allow_missing: bool,
        loading: progress,
    ) -> None:
        self._run, self._chain, self._loading = run, chain, loading
        self._opener = Opener(run, chain, allow_code, allow_missing)
        self._defaults: dict[Place, Defaults] = {(): Defaults(run)}
        self._made: dict[tuple[Place, frozenset[str]], Rows] = {}
        # The rows as they were opened, by evaluation set (or None) and path. The pipeline may not
        # lead to them, since a user's wrapper need not say what it wraps.
        self._opened: dict[str | None, dict[str, Rows]] = {}
        self._tokenizers: dict[str | None, dict[str, str | None]] = {}  # likewise
        with at("after"):
            self._after = (
                None if run.after is None else Seen.load(chain.resolve(run.after, "after"))
            )
        self._planner = stages.Planner(run, self._after)
        self._kept: Fraction | None = None  # of each source, by `simulate`
        with at("imports"):
            for module in run.imports or ():
                self._opener.import_code(f"{module}:__name__")

    def build_training(self) -> Schedule:
        run = self._run
        if run.steps is not None and run.tokens is not None:
            raise Refusal(("tokens",), "Give steps or tokens, not both.")
        if run.simulate:
            simulate.check_source(run, ())
        self._opener.open_remote_corpora(run)
        context = Context((), self._defaults[()], is_shuffled=True, flags=_flags_within(run))
        rows = self._mix(run, context)
        is_unweighted = isinstance(rows, Mixture) and not rows.is_weighted
        has_end = run.size is not None or run.get("epochs") is not None
        if run.repeat or (is_unweighted and (run.steps or run.tokens) and not has_end):
            with at("repeat"):
                rows = rows.repeat(run.repeat)
        unused_keys.check_last_batch(run, (), len(rows) == ENDLESS, self._chain)
        exclude = {}
        for key, documents in (run.exclude or {}).items():
            with at("exclude", key):
                step = integer("its step", as_whole_number(parse_scalar(key)))
                if step in exclude:
                    raise ValueError(f"duplicate key: step {step} is given twice. Keep one.")
                resolve = self._chain.resolver("exclude", key)
                exclude[step] = read_exclusions(documents, resolve, self._chain.retired)
        with at("batch_size"):
            sizes, lengths = self._planner.batch_sizes(rows), self._planner.piece_lengths(rows)
        unused_keys.check_pieces(run, lengths, self._chain)
        skips = [range(*steps) for steps in run.skip or ()]
        arguments = {"length": lengths, "skip": skips, "exclude": exclude, "after": self._after}
        with at():
            schedule = schema.BATCHES.call(run, (), rows, sizes, **arguments)
        self._planner.check_epochs(schedule)
        schedule.timetable = self._planner.timetable(rows)
        schedule.tokenizers = self._tokenizers[None]
        schedule.lists = self._opener.lists
        self._planner.check_unimax_limits(schedule)
        phases.check_phase(run, schedule, self._chain)
        return schedule

    def build_evaluations(self, train: Schedule) -> dict[str, Schedule]:
        if not self._run.evals:
            return {}
        schedules, trained = {}, overlap.Training(self._opened[None])
        trained_ids = token_columns({"training": train.rows})
        columns = {name for rows in self._opened[None].values() for name in rows.shapes}
        mixture = next(rows for rows in lineage(train.rows) if isinstance(rows, Mixture))
        size = train.steps.sizes.values[-1]
        for name, source in self._run.evals.items():
            with at("evals", name):
                schedules[name] = self._build_evaluation(name, source, columns, mixture, size)
                own_ids = token_columns({f"evaluation set {name!r}": schedules[name].rows})
                check_tokenizers([*trained_ids, *own_ids])
                if not source.overlaps_training:
                    trained.refuse_shared_tokens(self._opened[name].values())
                    if train.after:
                        overlap.refuse_read_tokens(self._opened[name].values(), train.after)
        return schedules

    def refuse_unused_keys(self) -> None:
        unused_keys.check_repeats(self._run)
        for defaults in reversed(self._defaults.values()):
            defaults.refuse_unused(self._chain)

    def _build_evaluation(
        self, name: str, source: schema.Evaluation, columns: set[str], mixture: Mixture, size: int
    ) -> Schedule:
        """`columns`, `mixture` and `size` are those of training."""
        place, own_flags = ("evals", name), _flags_within(source)
        flags = own_flags | _flags_for_columns(source, columns)
        context, as_written = Context(place, self._defaults[()], flags=own_flags), None
        if flags != own_flags:
            with contextlib.suppress(Refusal):  # its sources may agree only with the added flags
                as_written = self._build_source(source, context)
        rows = self._build_source(source, context._replace(flags=flags))
        require_rows(rows, "An evaluation set")
        labels = {k: v for k, v in _labels_in(mixture, name).items() if k not in rows.shapes}
        if labels:
            rows = _WithLabels(rows, labels)
        unused_keys.check_last_batch(source, place, len(rows) == ENDLESS, self._chain)
        size = source.batch_size or size
        remainder = source.batch_remainder or "pad"
        schedule = schema.EVAL_BATCHES.call(source, place, rows, size, remainder=remainder)
        schedule.as_written, schedule.tokenizers = as_written, self._tokenizers[name]
        return schedule

    def _mix(self, blend: schema.Blend, context: Context) -> Rows:
        context = context._replace(
            is_shuffled=context.is_shuffled and not blend.given("cerebras", "group"),
            weights_by=blend.weights_by or context.weights_by,
        )
        place, defaults = context.place, context.defaults
        sources = {
            name: self._build_source(source, context.enter(name, None))
            for name, source in blend.sources.items()
        }
        weights, changes = None, {}
        if sources:
            path = None if context.evaluation is not None else context.path
            weights = self._planner.weigh(
                blend, place, path, sources, context.weights_by, context.share
            )
            changes = self._planner.place_stages(blend, place, sources)
        for name, source in blend.sources.items():
            # Its share was not known above, since that may depend on its size.
            if context.share is not None and stages.has_unimax(source):
                with at(*place, "sources", name):
                    share = context.share * stages.share_of(name, weights or changes.get(0))
                sources[name] = self._build_source(source, context.enter(name, share))
        with at(*place or ("sources",)):
            if blend.cerebras is not None:
                return self._mix_like_cerebras(blend, blend.cerebras, place, sources)
            return schema.MIXTURE.call(
                blend,
                place,
                sources,
                weights,
                stages_by_row=changes,
                max_epochs=stages.epoch_limits(blend),
                seed=(defaults.take if blend.get("order") == "random" else defaults.peek)("seed"),
                cache=self._opener.cache,
                weights_by=context.weights_by,
            )

    def _mix_like_cerebras(
        self, blend: schema.Blend, keys: schema.Cerebras, place: Place, sources: dict[str, Rows]
    ) -> Rows:
        for key in ("weights", *schema.MIXTURE.keys, "stages"):
            if key in blend.stated - {"seed", "leaf"}:
                raise ValueError(
                    f"{key} does not apply beside cerebras, which decides the order and the size. "
                    f"Make this mixture a source of another, and give {key} there."
                )
        if limits := stages.epoch_limits(blend):
            raise ValueError(
                f"max_epochs does not apply to {list(limits)}, since cerebras decides their epochs."
            )
        arguments = {"cache": self._opener.cache, **blend.given("leaf")}
        if keys.get("interleave") and keys.get("seed") is None:
            arguments["seed"] = self._defaults[place].take("seed")
        elif not keys.get("interleave") and keys.get("seed") is not None:
            raise ValueError("cerebras.seed has no effect without interleave: true. Leave it out.")
        weights = stages.stated_weights(blend)
        return schema.CEREBRAS.call(keys, (*place, "cerebras"), sources, weights, **arguments)

    def _build_source(self, source: schema.Source, context: Context) -> Rows:
        """Makes each source once, but for one that must be made again when its share is known."""
        place, key = context.place, (context.place, context.flags)
        if key in self._made and not stages.has_unimax(source):
            return self._made[key]
        unused_keys.check_source(source, place)
        outer = context.defaults if context.zipped else self._defaults[()]
        defaults = self._defaults.setdefault(place, Defaults(source, place, outer))
        context = context._replace(defaults=defaults)
        is_cut = self._run.simulate and context.evaluation is None and not context.zipped
        if is_cut:
            simulate.check_source(source, place)
        with at(*place):
            if isinstance(source, schema.Nested):
                rows = self._mix(source, context)
            else:
                rows = self._open(source, context)
                rows = self._cut(rows, source, context) if is_cut else rows
            # A mixture and a Megatron run have an order already, and so have infinite rows.
            by_default = (
                context.is_shuffled and isinstance(source, schema.Leaf) and len(rows) != ENDLESS
            )
            rows = self._transform(rows, source, place)
            options = source.given("block", "window", "group")
            if source.sample:
                rows = rows.sample(defaults.take("seed"))
            elif source.shuffle or options or (by_default and source.shuffle is None):
                rows = rows.shuffle(defaults.take("seed"), **options)
            self._made[key] = rows.repeat(source.repeat) if source.repeat else rows
        return self._made[key]

    def _open(self, source: schema.Source, context: Context) -> Rows:
        tokenizer = self._opener.find_tokenizer(context.defaults)
        if isinstance(source, schema.FromMegatron):
            rows = self._opener.open_megatron(source, context)
        else:
            assert isinstance(source, schema.Leaf)
            sides = self._build_sides(source, context) if isinstance(source, schema.OfSides) else {}
            rows = self._opener.open_leaf(source, context, sides)
            require_rows(rows, "A source")
        # A zip comes after its sides, and takes their place.
        self._opened.setdefault(context.evaluation, {})[context.path] = rows
        self._tokenizers.setdefault(context.evaluation, {})[context.path] = tokenizer
        self._loading.update()
        return rows

    def _cut(self, rows: Rows, source: schema.Source, context: Context) -> Rows:
        """The cut lies under the transforms, so that their noise is still new in each epoch."""
        if self._kept is None:  # it may count the tokens in a row, which a transform may change
            self._kept = self._planner.kept_share(self._transform(rows, source, context.place))
        return simulate.cut(rows, source, self._kept, context.defaults.take("seed"))

    def _build_sides(self, zipped: schema.OfSides, context: Context) -> dict[str, Rows]:
        sides, place = zipped.sides or {}, (*context.place, "sides")
        for name, side in sides.items():
            with at(*place, name):
                unused_keys.check_side(side, zipped)
        inner = Context(place, context.defaults, context.path, zipped=zipped)
        return {
            name: self._build_source(side, inner._replace(place=(*place, name)))
            for name, side in sides.items()
        }

    def _transform(self, rows: Rows, source: schema.Source, place: Place) -> Rows:
        for key, signature in schema.TRANSFORMS.items():
            if (keys := source.get(key)) is not None:
                needs_seed = "seed" in signature.required and keys.get("seed") is None
                seed = {"seed": self._defaults[place].take("seed")} if needs_seed else {}
                rows = signature.call(keys, (*place, key), rows, **seed)
        if source.map:
            rows = rows.map(self._opener.import_code(source.map.function), seed=source.map.seed)
        for wrapper in source.wrap or ():
            wrapped = self._opener.import_code(wrapper.kind)(rows, **wrapper.options or {})
            rows = as_rows(wrapper.kind, wrapped)
        return rows


def _flags_within(blend: schema.Run | schema.Source) -> frozenset[str]:
    """Turns `segments` on for all the sources of a mixture, if one of them has segments anyway."""
    for leaf in schema.leaves_within(blend):
        if isinstance(leaf, schema.FromMegatron):
            resets = leaf.megatron.given("reset_position_ids", "reset_attention_mask")
            has_segments = any(resets.values())
        else:
            kind = schema.KINDS.get(schema.kind_name(leaf))
            has_segments = kind is not None and kind.has_segments
        if has_segments:
            return frozenset({"segments"})
    return frozenset()


def _flags_for_columns(evaluation: schema.Source, columns: set[str]) -> set[str]:
    """Returns the flags that add training's columns, unless some leaf of the set cannot follow."""
    wanted = {flag for flag, added in _COLUMNS_OF_FLAGS.items() if added <= columns}
    leaves = schema.leaves_within(evaluation)
    return {flag for flag in wanted if all(_can_follow(leaf, flag) for leaf in leaves)}


def _can_follow(leaf: schema.Source, flag: str) -> bool:
    if isinstance(leaf, schema.OwnKind) or leaf.get(flag) is False:
        return False
    has_it_anyway = flag == "segments" and schema.KINDS[schema.kind_name(leaf)].has_segments
    return has_it_anyway or flag in type(leaf).model_fields


def _labels_in(mixture: Mixture, name: str) -> dict[str, int]:
    """Returns the mixture's own columns as they are for a source's rows, or -1 if it has none."""
    numbered = {"source": mixture.names, "leaf": mixture.leaves, "index": ()}
    return {
        label: numbered[label].index(name) if name in numbered[label] else -1
        for label in ("source", "index", "leaf")
        if label in mixture.labels
    }


class _WithLabels(Transform):
    """Adds the columns that training's mixture sets. They move no row, so a state leaves it out."""

    def __init__(self, parent: Rows, labels: dict[str, int]) -> None:
        super().__init__(parent)
        self._labels = labels

    def __repr__(self) -> str:
        return repr(self.parent)

    def apply(self, rows: Batch, keys: Keys) -> Batch:
        for name, value in self._labels.items():
            rows[name] = np.full(len(keys), value, np.int32)
        return rows

    def _columns_from(self, parent: Columns) -> Columns:
        return parent | dict.fromkeys(self._labels, Column(()))

    def _settings_before(self, draws: int) -> None:
        return None
