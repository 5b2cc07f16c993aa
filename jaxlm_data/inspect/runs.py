"""What `plan`, `show` and `find` look at: a config, or a `Batches` made to look like one."""

import os
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from jaxlm_data.config import Config, load_config
from jaxlm_data.config.run import Leaf, Pipeline
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.index_rows import IndexRows, Subset
from jaxlm_data.rows.lineage import parents_of
from jaxlm_data.rows.objectives import Masked, NgramFilter
from jaxlm_data.rows.sources import UNMIXED, holds_mixture
from jaxlm_data.rows.span_rows import corpora_of
from jaxlm_data.rows.transform import Map
from jaxlm_data.text.tokenizers import load
from jaxlm_data.text.tokenizers.base import BaseTokenizer

if TYPE_CHECKING:
    from jaxlm_data.feed.batches import Batches

RunLike: TypeAlias = "Config | Batches | str | os.PathLike[str]"
LoaderState = Mapping[str, Any]

_WRAPPERS = IndexRows, Map, Masked, NgramFilter


def as_config(run: RunLike) -> Config:
    if isinstance(run, str | os.PathLike):
        return load_config(run)
    if isinstance(run, Config):
        return run
    schedule = getattr(run, "schedule", None)  # so that grain is not imported for a config
    if not isinstance(schedule, Schedule):
        raise TypeError(
            f"Give a Batches, a config or its path, not a {type(run).__name__}. For rows, give "
            "jd.Batches(rows, size)."
        )
    leaves = {"/".join(path) or UNMIXED: leaf for path, leaf in _leaves(schedule.rows, ())}
    return Config("", Pipeline(schedule, leaves), {})


def tokenizer_of(leaf: Leaf, own: Corpus | None) -> BaseTokenizer | None:
    """Returns the tokenizer that the config names, or else the one in a corpus's manifest.

    The sides of pairs may have different ones, so `own` comes before the leaf's other corpora.
    """
    if leaf.tokenizer:
        return load.load_tokenizer(leaf.tokenizer)
    corpora = [own, *corpora_of(leaf.rows)]
    corpus = next((each for each in corpora if each is not None and each.tokenizer), None)
    if corpus is None or corpus.tokenizer is None:
        return None
    try:
        return load.recorded(corpus.tokenizer, corpus.store.systems)
    except ImportError as error:
        warnings.warn(f"The source's tokenizer is not used. {error}", stacklevel=2)
        return None


def _leaves(rows: Rows, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Leaf]]:
    if holds_mixture(rows):
        for name, parent, _ in parents_of(rows, 0):
            yield from _leaves(parent, path if name is None else (*path, name))
        return
    kept = rows
    while isinstance(kept, _WRAPPERS) and not isinstance(kept, Subset):
        kept = kept.parent
    kind: Rows = kept
    while isinstance(kind, _WRAPPERS):
        kind = kind.parent
    yield path, Leaf(kind, kept, None)
