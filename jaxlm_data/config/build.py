"""From a config file to the same objects that Python would make."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from jaxlm_data.config import choosing, columns, other_tools, schema
from jaxlm_data.config.document import Document, Place
from jaxlm_data.config.exclusions import saved_documents
from jaxlm_data.config.leaves import ANY_SOURCE, Opener, kind_name
from jaxlm_data.config.run import Config, Leaf, Pipeline
from jaxlm_data.corpus.id_files import read_ids
from jaxlm_data.errors import DataError
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.order.steps import Steps
from jaxlm_data.rows.base import ENDLESS, Rows, require_rows
from jaxlm_data.rows.foreign import as_rows
from jaxlm_data.rows.masked import Masked
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.ngram_filter import NgramFilter


def load_config(path: str | os.PathLike[str], *, allow_code: bool = False) -> Config:
    """Reads a YAML file, and opens its data. It may name code to import only with `allow_code`."""
    builder = _Builder(Document(os.fspath(path)), allow_code)
    evals = builder.run.evals or {}
    train = builder.train()
    return Config(
        os.fspath(path), train, {n: builder.evaluation(n, e, train) for n, e in evals.items()}
    )


class _Builder:
    def __init__(self, document: Document, allow_code: bool) -> None:
        self.document, self.run = document, schema.validated(document)
        self.opener = Opener(self.run, os.path.dirname(os.path.abspath(document.path)), allow_code)
        self.leaves: dict[str, Leaf] = {}
        with self.at("imports"):
            for module in self.run.imports or ():
                self.opener.imported(f"{module}:__name__")

    @contextlib.contextmanager
    def at(self, *place: str) -> Iterator[None]:
        """Gives any error its place in the file."""
        try:
            yield
        except (ValueError, TypeError) as error:
            kind = DataError if isinstance(error, DataError) else ValueError
            raise kind(f"{self.document.where(place)}: {error}") from error

    def train(self) -> Pipeline:
        run = self.run
        arguments = run.given("steps", "remainder", "microbatches", "filler")
        arguments |= {"size": run.batch_size, "length": run.piece_length}
        arguments["skip"] = [range(*steps) for steps in run.skip or ()]
        with self.at("skip") if run.skip else self.at():
            steps = Steps(run.batch_size, arguments["skip"])
        stages = {steps.row(steps.place(step)): w for step, w in (run.stages or {}).items()}
        rows: Rows = self.mixture(run, (), "", run.seed, True, columns.flags_within(run), stages)
        unweighted = isinstance(rows, Mixture) and not rows.is_weighted
        if run.repeat or (unweighted and run.steps and run.size is None):
            with self.at("repeat"):
                rows = rows.repeat(run.repeat)
        arguments["exclude"] = {step: self.excluded(step) for step in run.exclude or ()}
        return self.pipeline((), rows, arguments)

    def excluded(self, step: int) -> Any:
        """Reads the files that one step of `exclude` names."""
        given = (self.run.exclude or {})[step]
        with self.at("exclude", str(step)):
            if isinstance(given, str):
                return saved_documents(self.opener.resolved(given))
            if not isinstance(given, dict):
                return given
            return {
                name: read_ids(self.opener.resolved(ids)) if isinstance(ids, str) else ids
                for name, ids in given.items()
            }

    def evaluation(self, name: str, source: schema.Evaluation, train: Pipeline) -> Pipeline:
        place = "evals", name
        flags, own_flags = columns.flags_like(train, source), columns.flags_within(source)
        rows = as_written = self.source(source, place, "", False, flags)
        if flags != own_flags:
            as_written = self.source(source, place, "", False, own_flags)
        with self.at(*place):
            require_rows(rows, "An evaluation set")
            rows = columns.like_training(rows, as_written, name, train)
        size = source.batch_size or self.run.batch_size[max(self.run.batch_size)]
        arguments = {"size": size, "remainder": source.batch_remainder or "pad"}
        return self.pipeline(
            place, rows, arguments | source.given("steps", "microbatches", "filler")
        )

    def pipeline(self, place: Place, rows: Rows, arguments: dict[str, Any]) -> Pipeline:
        leaves, self.leaves = self.leaves, {}
        with self.at(*place):
            return Pipeline(Schedule(rows, **arguments), arguments, leaves)

    def mixture(
        self,
        blend: schema.Blend,
        place: Place,
        name: str,
        seed: int,
        shuffled: bool,
        flags: frozenset[str],
        stages: dict[int, Any],
    ) -> Rows:
        given, shuffled = blend.sources or {}, shuffled and blend.cerebras is None
        for key in ("stages", "stages_by_row"):
            for start, weights in (getattr(blend, key, None) or {}).items():
                for unknown in sorted(weights.keys() - given.keys()) if given else ():
                    with self.at(*place, key, str(start), unknown):
                        raise ValueError(
                            f"no such source. The nearest is {schema.nearest(unknown, given)!r}."
                        )
        sources = {
            n: self.source(s, (*place, "sources", n), f"{name}/{n}" if name else n, shuffled, flags)
            for n, s in given.items()
        }
        with self.at(*place or ("sources",)):
            if blend.cerebras is not None:
                return other_tools.cerebras(blend, sources, seed, self.opener)
            if stages and blend.stages_by_row:
                raise ValueError("Give stages or stages_by_row, not both.")
            stages = stages or blend.stages_by_row or {}
            # A source that only a stage weighs has weight zero before it.
            weights = {n: 0.0 for n in given if any(n in stage for stage in stages.values())}
            stated = {n: source.weight for n, source in given.items() if source.weight is not None}
            return Mixture(
                sources,
                weights | stated if stated else None,
                stages_by_row=stages,
                seed=seed,
                cache=self.opener.cache,
                **blend.given("order", "size", "max_epochs"),
            )

    def source(
        self, source: schema.Source, place: Place, name: str, shuffled: bool, flags: frozenset[str]
    ) -> Rows:
        seed = self.run.seed if source.seed is None else source.seed
        self.check_keys(source, place)
        rows: Rows
        if source.sources is not None:
            rows, shuffled = self.mixture(source, place, name, seed, shuffled, flags, {}), False
        sides = self.sides(source, place, name)
        with self.at(*place):
            if source.megatron is not None:
                rows, leaves = other_tools.megatron(
                    source, self.opener, self.run.length, place[0] == "evals", flags
                )
                self.leaves |= {f"{name}/{n}".strip("/"): leaf for n, leaf in leaves.items()}
                shuffled = False
            elif source.sources is None:
                self.leaves[name] = leaf = self.opener.leaf(source, seed, flags, sides)
                require_rows(leaf.kept, "A source")
                rows, shuffled = leaf.kept, shuffled and len(leaf.kept) != ENDLESS
            if source.ngram_filter:
                rows = NgramFilter(rows, **source.ngram_filter.given(*schema.Ngrams.model_fields))
            if source.masked:
                options = source.masked.given(*schema.Masking.model_fields)
                rows = Masked(rows, **{"seed": seed, **options})
            if source.map:
                rows = rows.map(self.opener.imported(source.map.function), seed=source.map.seed)
            for wrapper in source.wrap or ():
                wrapped = self.opener.imported(wrapper.kind)(rows, **wrapper.options or {})
                rows = as_rows(wrapper.kind, wrapped)
            if source.sample:
                rows = rows.sample(seed)
            elif source.shuffle or source.block or (shuffled and source.shuffle is None):
                rows = rows.shuffle(seed, **source.given("block", "window"))
            return rows.repeat(source.repeat) if source.repeat else rows

    def sides(self, source: schema.Source, place: Place, name: str) -> dict[str, Rows]:
        """Each side takes the length and seed of the zip, unless it has its own."""
        sides = {}
        for side, keys in (source.sides or {}).items():
            inherited = source.given("length", "seed") | keys.given("length", "seed")
            with self.at(*place, "sides", side):
                if keys.sources is not None:
                    raise ValueError("A side cannot be a mixture. Mix the zips instead.")
                for key in ("shuffle", "block", "window", "sample", "weight"):
                    if getattr(keys, key):
                        raise ValueError(
                            f"A side takes no {key}. Give it to the zip, beside sides."
                        )
                inherited |= choosing.inherited(source, keys)
            own = keys.model_copy(update=inherited)
            sides[side] = self.source(own, (*place, "sides", side), name, False, frozenset())
        return sides

    def check_keys(self, source: schema.Source, place: Place) -> None:
        if source.sources is not None:
            kind, allowed = "a nested mixture", set(schema.Blend.model_fields)
        elif source.megatron is not None:
            kind, allowed = "a Megatron run", other_tools.MEGATRON_KEYS
        else:
            with self.at(*place, "rows"):
                kind = kind_name(source)
                allowed = self.opener.keys_of(source)
        for key in sorted(source.model_fields_set - allowed - ANY_SOURCE):
            with self.at(*place, key):
                near = schema.nearest(key, allowed | ANY_SOURCE)
                raise ValueError(f"this key does not apply to {kind}. The nearest is {near!r}.")
