"""Cerebras's layouts of ready-made rows, and what `data_params.json` says about them.

Its files stack ids, mask and labels along one axis, with no names. Rows for other objectives have
the same shape, and the mask may be inverted. Only the `data_params.json` beside them tells.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxlm_data.arrays import Int32s
from jaxlm_data.checks import is_ignored_file
from jaxlm_data.errors import DataError
from jaxlm_data.formats.base import side_file
from jaxlm_data.io.files import System
from jaxlm_data.io.text import parse_json

PLAIN = ("tokens", "mask", "targets")
PACKED = (*PLAIN, "attention_span", "positions")
_FEATURES = [
    ("input_ids",),
    ("attention_mask", "loss_mask", "input_mask"),
    ("labels",),
    ("attention_span",),
    ("position_ids",),
]

ColumnPlace = tuple[str, int | None]  # a dataset, and a row of its second axis or else all of it


def stack(
    rows: Mapping[str, Int32s], inverted: bool
) -> tuple[dict[str, Int32s], dict[str, ColumnPlace]]:
    """Returns the datasets that hold `rows`, and each column's place in them."""
    values = dict(rows)
    if inverted:
        if (values["mask"] >> 1).any():
            raise ValueError("inverted_mask needs a mask of 0 and 1, but it has other values.")
        values["mask"] = 1 - values["mask"]
    if "attention_span" not in values and {"segment_ids", "positions"} <= values.keys():
        values["attention_span"] = _attention_spans(values["segment_ids"])
    datasets: dict[str, Int32s] = {}
    places: dict[str, ColumnPlace] = {}
    for layout in (PACKED, PLAIN):
        shapes = {values[name].shape if name in values else () for name in layout}
        if len(shapes) == 1 and len(shapes.pop()) == 2:
            datasets["data"] = np.stack([values[name] for name in layout], 1)
            places = {name: ("data", i) for i, name in enumerate(layout) if name in rows}
            break
    for name in rows:
        if name not in places:
            dataset = {"tokens": "data", "data": "data_"}.get(name, name)
            datasets[dataset], places[name] = values[name], (dataset, None)
    return datasets, {name: places[name] for name in rows}


def _attention_spans(segments: Int32s) -> Int32s:
    at = np.arange(segments.shape[-1], dtype=np.int32)
    is_last = np.diff(segments, append=-1) != 0
    last = np.minimum.accumulate(np.where(is_last, at, len(at))[..., ::-1], axis=-1)[..., ::-1]
    return (last - at) * (segments != 0)


def segment_ids(spans: Int32s, positions: Int32s, mask: Int32s) -> Int32s:
    """Numbers the segments. Padding is the trailing slots with no span, position or loss."""
    width, is_used = spans.shape[1], (spans | positions | mask) != 0
    ends = np.where(is_used.any(1), width - is_used[:, ::-1].argmax(1), 0)
    begins = np.arange(width) < ends[:, None]
    is_used = begins.copy()
    begins[:, 1:] &= spans[:, :-1] == 0
    return begins.cumsum(1, dtype=np.int32) * is_used


class Params:
    """A folder's `data_params.json`. Without one, nothing is known."""

    def __init__(self, system: System, folder: str, ignore: Sequence[str]) -> None:
        self.path, self.sections = "", []
        # Each node writes its own file, and they may not have been merged.
        paths = (f"{folder}/{name}" for name in ("data_params.json", "data_params_0.json"))
        wanted = (path for path in paths if not is_ignored_file(path, ignore))
        file = next(filter(None, (side_file(system, p, "data_params*.json") for p in wanted)), None)
        if file is None:
            return
        self.path = file.path
        remedy = "Restore it, in at most 16 MB, since it says whether the mask is inverted."
        top = parse_json(file.head(1 << 24), file.path, remedy, dict)
        self.sections = [top, *(value for value in top.values() if isinstance(value, dict))]

    def get(self, key: str) -> Any:
        return next((section[key] for section in self.sections if section.get(key)), None)

    @property
    def inverted_mask(self) -> bool:
        value = str(self.get("inverted_mask") or False).lower()
        if value not in ("true", "false", "1"):
            raise DataError(f"{self.path}: inverted_mask must be true or false, not {value!r}.")
        return value != "false"

    def check_layout(self, count: int) -> None:
        """Refuses rows that only have the shape of a language model's."""
        features = self.get("features")
        masked = self.get("training_objective") == "mlm"
        if masked or (features and not _is_usual(features, count)):
            what = "masked-LM features" if masked else "features"
            raise DataError(
                f"{self.path} shows that these rows hold {what} {features}, not ids, a loss mask "
                "and labels. Name them with columns=."
            )


def _is_usual(features: object, count: int) -> bool:
    if not isinstance(features, list) or len(features) != count:
        return False
    return all(name in names for name, names in zip(features, _FEATURES, strict=False))
