"""Gives a config's sources the same columns, and its evaluation sets those of training."""

import numpy as np

from jaxlm_data.arrays import Batch, Keys
from jaxlm_data.config import schema
from jaxlm_data.config.blends import sources_within
from jaxlm_data.config.run import Pipeline
from jaxlm_data.rows.base import Parent, Rows
from jaxlm_data.rows.columns import Column, Columns
from jaxlm_data.rows.lineage import lineage
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.transform import Transform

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
