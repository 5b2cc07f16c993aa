"""From a config file to the same objects that Python would make."""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from jaxlm_data.config import schema
from jaxlm_data.config.document import Document, Place
from jaxlm_data.errors import DataError
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.lazy import once
from jaxlm_data.order.steps import Steps
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.masked import Masked
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.packed import Packed
from jaxlm_data.rows.pairs import Pairs
from jaxlm_data.rows.samples import Samples
from jaxlm_data.rows.windows import RandomWindows, Windows
from jaxlm_data.storage.corpus import Corpus
from jaxlm_data.text.tokenizers import CODE_NAME, import_named

if TYPE_CHECKING:
    from jaxlm_data.feed.batches import Batches

_KINDS: dict[str, Any] = {
    "windows": Windows,
    "random_windows": RandomWindows,
    "packed": Packed,
    "samples": Samples,
    "pairs": Pairs,
}
_FILE_KEYS = ("key", "dtype", "eos_id", "bos_id", "sort", "storage_options")
_ANY_SOURCE = {
    "weight",
    "seed",
    "tokenizer",
    "masked",
    "map",
    "shuffle",
    "block",
    "window",
    "sample",
    "repeat",
}
_ANY_SOURCE |= schema.Evaluation.model_fields.keys() - schema.Source.model_fields.keys()


@dataclasses.dataclass
class Leaf:
    """A source that reads files."""

    rows: Rows  # as its kind made them
    kept: Rows  # after `subset` and `split`
    tokenizer: str | None  # as the file names it


@dataclasses.dataclass
class Pipeline:
    schedule: Schedule
    arguments: dict[str, Any]  # of `Batches`
    leaves: dict[str, Leaf]  # by "web/de"

    def batches(self) -> "Batches":
        from jaxlm_data.feed.batches import Batches

        return Batches(self.schedule.rows, **self.arguments)


class Config:
    """A run. `train` and `evals` load grain and JAX when first used."""

    def __init__(self, path: str, train: Pipeline, evals: dict[str, Pipeline]) -> None:
        self.path, self._train, self._evals = path, train, evals

    @once
    def train(self) -> "Batches":
        return self._train.batches()

    @once
    def evals(self) -> dict[str, "Batches"]:
        return {name: pipeline.batches() for name, pipeline in self._evals.items()}

    @property
    def vocab_size(self) -> int | None:
        """The largest vocabulary that the training sources' manifests record, if any does."""
        holders = (h for leaf in self._train.leaves.values() for h in leaf.rows._holders())
        records = (r for h in holders if isinstance(h, Corpus) for r in h._tokenizers)
        return max(filter(None, (record["vocab_size"] for record in records)), default=None)

    @property
    def rows(self) -> Rows:
        """The rows that training delivers, in order."""
        return self._train.schedule.delivered()


def load_config(path: str | os.PathLike[str], *, allow_code: bool = False) -> Config:
    """Reads a YAML file, and opens its data. It may name code to import only with `allow_code`."""
    builder = _Builder(Document(os.fspath(path)), allow_code)
    evals = builder.run.evals or {}
    train = builder.train()
    return Config(os.fspath(path), train, {n: builder.evaluation(n, e) for n, e in evals.items()})


class _Builder:
    def __init__(self, document: Document, allow_code: bool) -> None:
        self.document, self.allow_code = document, allow_code
        self.run = schema.validated(document)
        self.cache = self.run.cache and self.resolved(self.run.cache)
        self.leaves: dict[str, Leaf] = {}
        self.corpora: dict[str, Corpus] = {}

    def resolved(self, path: str) -> str:
        folder = os.path.dirname(os.path.abspath(self.document.path))
        return path if "://" in path else os.path.join(folder, os.path.expanduser(path))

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
        arguments = run.given("steps", "remainder", "microbatches")
        arguments |= {"size": run.batch_size, "length": run.piece_length}
        arguments["skip"] = [range(*steps) for steps in run.skip or ()]
        with self.at():
            steps = Steps(run.batch_size, arguments["skip"])
        stages = {steps.row(steps.place(step)): w for step, w in (run.stages or {}).items()}
        rows: Rows = self.mixture(run, (), "", run.seed, True, _has_segments(run), stages)
        unweighted = isinstance(rows, Mixture) and rows._exhaustive
        if run.repeat or (unweighted and run.steps and run.size is None):
            with self.at("repeat"):
                rows = rows.repeat(run.repeat)
        return self.pipeline((), rows, arguments)

    def evaluation(self, name: str, source: schema.Evaluation) -> Pipeline:
        place = "evals", name
        rows = self.source(source, place, "", False, _has_segments(source))
        size = source.batch_size or self.run.batch_size[max(self.run.batch_size)]
        arguments = {"size": size, "remainder": source.batch_remainder or "pad"}
        return self.pipeline(place, rows, arguments | source.given("steps", "microbatches"))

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
        segments: bool,
        stages: dict[int, Any],
    ) -> Mixture:
        given = blend.sources or {}
        for key in ("stages", "stages_by_row"):
            for start, weights in (getattr(blend, key, None) or {}).items():
                for unknown in sorted(weights.keys() - given.keys()) if given else ():
                    with self.at(*place, key, str(start), unknown):
                        raise ValueError(
                            f"no such source. The nearest is {schema.nearest(unknown, given)!r}."
                        )
        sources = {
            n: self.source(
                s, (*place, "sources", n), f"{name}/{n}" if name else n, shuffled, segments
            )
            for n, s in given.items()
        }
        with self.at(*place or ("sources",)):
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
                cache=self.cache,
                **blend.given("order", "size", "max_epochs"),
            )

    def source(
        self, source: schema.Source, place: Place, name: str, shuffled: bool, segments: bool
    ) -> Rows:
        seed = self.run.seed if source.seed is None else source.seed
        self.check_keys(source, place)
        rows: Rows
        if source.sources is not None:
            rows, shuffled = self.mixture(source, place, name, seed, shuffled, segments, {}), False
        with self.at(*place):
            if source.sources is None:
                self.leaves[name] = leaf = self.leaf(source, seed, segments)
                rows, shuffled = leaf.kept, shuffled and source.rows != "random_windows"
            if source.masked:
                options = source.masked.given(*schema.Masking.model_fields)
                rows = Masked(rows, **{"seed": seed, **options})
            if source.map:
                rows = rows.map(import_named(self.code(source.map.function)), seed=source.map.seed)
            if source.sample:
                rows = rows.sample(seed)
            elif source.shuffle or source.block or (shuffled and source.shuffle is None):
                rows = rows.shuffle(seed, **source.given("block", "window"))
            return rows.repeat(source.repeat) if source.repeat else rows

    def code(self, name: str) -> str:
        if not self.allow_code:
            raise ValueError(
                f"{name} is code, which a config may import only with allow_code=True or "
                "--allow-code."
            )
        return name

    def check_keys(self, source: schema.Source, place: Place) -> None:
        kind: str = source.rows or "windows"
        allowed = {"path", "rows", "subset", "split", *_options(kind)}
        allowed |= set() if kind == "samples" else {"length", *_FILE_KEYS}
        allowed |= {"target"} if kind == "pairs" else set()
        if source.sources is not None:
            kind, allowed = "a nested mixture", set(schema.Blend.model_fields)
        for key in sorted(source.model_fields_set - allowed - _ANY_SOURCE):
            with self.at(*place, key):
                near = schema.nearest(key, allowed | _ANY_SOURCE)
                raise ValueError(f"this key does not apply to {kind}. The nearest is {near!r}.")

    def corpus(self, files: schema.Files | None) -> Corpus:
        paths, options = self.paths(files), files.given(*_FILE_KEYS) if files else {}
        key = repr((paths, options))
        if key not in self.corpora:
            self.corpora[key] = Corpus(paths, cache=self.cache, **options)
        return self.corpora[key]

    def paths(self, files: schema.Files | None) -> list[str]:
        if files is None or files.path is None:
            raise ValueError("A source needs a path, and pairs also need target: {path: …}.")
        return [self.resolved(path) for path in files.path]

    def leaf(self, source: schema.Source, seed: int, segments: bool) -> Leaf:
        kind, length = source.rows or "windows", source.length or self.run.length
        options = source.given(*_options(kind))
        if kind == "samples":
            rows = Samples(self.paths(source), cache=self.cache, **options)
        elif length is None and not {"input_length", "target_length"} <= options.keys():
            raise ValueError("length is missing. Give it here, or at the top of the file.")
        elif kind == "pairs":
            options = {"input_length": length, "target_length": length} | options
            rows = _KINDS[kind](self.corpus(source), self.corpus(source.target), **options)
        else:
            defaults: dict[str, Any] = {"length": length}
            defaults |= {"segments": segments} if "windows" in kind else {}
            defaults |= {"seed": seed} if kind == "random_windows" else {}
            rows = _KINDS[kind](_part(self.corpus(source), source), **defaults | options)
        tokenizer = source.tokenizer or self.run.tokenizer
        if tokenizer and os.path.exists(self.resolved(tokenizer)):
            tokenizer = self.resolved(tokenizer)
        elif tokenizer and CODE_NAME.fullmatch(tokenizer):
            self.code(tokenizer)
        return Leaf(rows, _part(rows, source) if kind in ("samples", "pairs") else rows, tokenizer)


def _options(kind: str) -> list[str]:
    """The keys of a source that are arguments of its kind."""
    names = inspect.signature(_KINDS[kind]).parameters.keys() & schema.Source.model_fields.keys()
    return sorted(names - {"targets"} if kind == "pairs" else names)


def _part(whole: Any, source: schema.Source) -> Any:
    if source.subset is not None:
        whole = whole.subset(source.subset)
    if source.split is not None:
        if source.split.part >= len(source.split.weights):
            raise ValueError(
                f"split.part counts from 0, so it is below {len(source.split.weights)}."
            )
        whole = whole.split(*source.split.weights)[source.split.part]
    return whole


def _has_segments(blend: schema.Blend) -> bool:
    """Whether windows need segments, to agree with packed rows that they are mixed with."""
    return any(s.rows == "packed" or _has_segments(s) for s in (blend.sources or {}).values())
