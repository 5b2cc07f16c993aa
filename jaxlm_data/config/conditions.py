"""Conditions on documents, such as `score >= 0.5`. They are parsed, and never run as code."""

import json
import math
import operator
import re

import numpy as np
from numpy.typing import NDArray

from jaxlm_data.arrays import Array
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.formats.metadata import Value

Mask = NDArray[np.bool_]

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_FORM = re.compile(
    r"\s*([^<>=!]*?[^<>=!\s])(\s*(?:[<>=!]=|[<>])|\s+(?:not )?in(?=\s*\[))(.+)", re.S
)
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.A)


class Condition:
    """A name, a comparison, and a number, a quoted string, true or false, or a list of those."""

    def __init__(self, text: str) -> None:
        found = _FORM.fullmatch(text)
        wanted = found and _wanted(found[3].strip(), is_list=found[2].endswith("in"))
        if not found or not wanted:
            raise ValueError(
                f"{text!r} is not a condition. Write a name, one of < <= > >= == != in, not in, "
                'and a value, as in length >= 64, lang == "en" or lang in ["en", "de"]. For '
                "several conditions, give a list."
            )
        self._text, self._name, self._sign = text, found[1], found[2].strip()
        self._wanted, self._is_text = wanted, isinstance(wanted[0], str)

    def applies_to(self, corpus: Corpus) -> bool:
        return self._name == "length" or self._name in corpus.metadata_names

    def holds(self, corpus: Corpus, among: Mask, missing: str | None) -> Mask:
        """Judges the documents that `among` marks. `missing` says what becomes of those without."""
        values = corpus.document_lengths if self._name == "length" else corpus.metadata(self._name)
        values = values[among]
        if values.dtype == object or self._is_text:
            values = np.array([self._comparable(value) for value in values.tolist()], object)
        is_missing = values != values  # NaN
        if missing is None and is_missing.any():
            first = corpus.document_ids[among][is_missing][0]
            raise ValueError(
                f"{is_missing.sum():,} documents, such as number {first}, have no {self._name!r} "
                f"for {self._text!r}. Add missing: keep or missing: drop to documents."
            )
        result = np.full(len(values), missing == "keep")
        result[~is_missing] = self._compared(values[~is_missing])
        return result

    def _comparable(self, value: Value) -> Value:
        """Text is read as a number where one is asked for, since a CSV file has only text."""
        if value is None or value != value or (value == "" and not self._is_text):
            return math.nan
        if isinstance(value, str) == self._is_text:
            return value
        if isinstance(value, str) and (number := _number(value.strip())) is not None:
            return number
        remedy = "Leave out the quotes" if self._is_text else "Compare it with a string in quotes"
        raise ValueError(
            f"{self._text!r} cannot judge the value {value!r:.40}. {remedy}; or if the types are "
            "mixed, choose the documents in Python and give their numbers to select."
        )

    def _compared(self, values: Array) -> Mask:
        if self._sign in _ORDERS:
            return _ORDERS[self._sign](values, self._wanted[0])
        is_among = np.zeros(len(values), bool)
        for wanted in self._wanted:
            is_among |= values == wanted
        return is_among if self._sign in ("==", "in") else ~is_among


def _number(text: str) -> int | float | None:
    if not _NUMBER.fullmatch(text):
        return None
    return float(text) if set(text) & set(".eE") else int(text)


def _wanted(text: str, is_list: bool) -> list[int | float | str] | None:
    """Returns values that are all numbers or all strings, or None if the text is not such."""
    if not is_list and (number := _number(text)) is not None:
        return [number]
    if "'" in text and '"' not in text:
        text = text.replace("'", '"')
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        return None
    values = parsed if is_list else [parsed]
    kinds = set(map(type, values))
    return values if kinds == {str} or kinds <= {bool, int, float} else None
