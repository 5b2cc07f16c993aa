"""A source's `documents`: from its keys to a view of its corpus."""

import json
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlm_data.arrays import NO_INTS, Array, Ints
from jaxlm_data.checks import as_int64
from jaxlm_data.config import schema
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.id_files import read_ids
from jaxlm_data.errors import DataError
from jaxlm_data.formats.base import check_version
from jaxlm_data.formats.metadata import Value
from jaxlm_data.io.atomic import write_json
from jaxlm_data.io.urls import redacted
from jaxlm_data.rows.examples import placeholders
from jaxlm_data.text.inputs.base import whole_text

# ----
# Conditions on documents, such as `score >= 0.5`. They are parsed, and never run as code.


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


class ForSides(schema.Documents):
    """A zip's `documents`, as each of its sides gets them."""

    sides: list[schema.Source]


def inherited(zipped: schema.Source, side: schema.Source) -> dict[str, ForSides]:
    """All sides choose the same documents, in the same order, or their rows would not match."""
    if side.documents is not None:
        raise ValueError("A side cannot choose its own documents. Move the key up to the zip.")
    if zipped.documents is None:
        return {}
    sides = list((zipped.sides or {}).values())
    if any(each.seed is not None for each in sides) and zipped.documents.shuffle:
        raise ValueError("The sides' documents are shuffled alike. Move seed up to the zip.")
    return {"documents": ForSides(**dict(zipped.documents), sides=sides)}


def chosen(
    corpus: Corpus,
    keys: schema.Documents,
    together: list[Corpus],
    resolved: Callable[[str], str],
) -> Corpus:
    """Returns a view of `corpus`. A condition must hold in all the corpora that go `together`."""
    conditions = [Condition(text) for text in keys.where or ()]
    for each in together:
        each.require_documents("The key documents")
    if len(counts := {each.num_documents for each in together}) > 1:
        raise ValueError(
            f"The sides need as many documents each, but have {counts}. Prepare them from the same "
            "records."
        )
    view, total = corpus.view, corpus.whole.view.count
    is_kept = np.ones(view.count, bool)
    for path in keys.drop or ():
        is_kept[view.places_of(read_ids(resolved(path), total))] = False
    listed = None
    if keys.select is not None:
        numbers = [read_ids(resolved(path), total) for path in keys.select]
        listed = view.places_of(np.concatenate([NO_INTS, *numbers]))
        is_listed = np.zeros(view.count, bool)
        is_listed[listed] = True
        is_kept &= is_listed
    for condition in conditions:
        having = [each for each in together if condition.applies_to(each)]
        for each in having or together:
            is_kept[placeholders(each)] = False  # a bad record has no values to judge
            is_kept[is_kept] = condition.holds(each, is_kept, keys.missing)
    if not is_kept.any():
        raise ValueError(f"documents leaves none of the {view.count} documents. Loosen it.")
    return corpus.select(is_kept if listed is None else listed[is_kept[listed]])


# ----
# A config's `exclude`, and the JSON file of documents by source that `find` saves for it.


MARK, VERSION = "jaxlm_data.documents", 1


def excluded_documents(given: Any, resolved: Callable[[str], str]) -> Any:
    """Returns one step of `exclude` as `Batches` takes it, with its files read."""
    if isinstance(given, dict):
        return {source: _numbers(listed, resolved) for source, listed in given.items()}
    items = _as_list(given)
    if not any(isinstance(item, str) for item in items):
        return given
    if not all(isinstance(item, str) for item in items):
        raise ValueError(
            f"it must be all files or all numbers, but is {redacted(repr(given)):.60}. To mix "
            "them, name the source, as in {web: [3, numbers.txt]}."
        )
    sources: dict[str, list[Any]] = {}
    for path in items:
        for source, documents in saved_documents(resolved(path)).items():
            sources.setdefault(source, []).extend(_as_list(documents))
    return sources


def _numbers(given: Any, resolved: Callable[[str], str]) -> Ints:
    """Reads one source's documents: a number, a file of numbers, or a list of either."""
    items = _as_list(given)
    listed = as_int64("Documents", [item for item in items if not isinstance(item, str)])
    read = [read_ids(resolved(item)) for item in items if isinstance(item, str)]
    return np.concatenate([listed.ravel(), *read])


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def check_destination(path: str) -> None:
    """Fails before a long search, and keeps a slip from replacing a config or a list of phrases."""
    file = Path(path)
    if not file.parent.is_dir():
        raise ValueError(f"There is no folder {file.parent} to save in. Make it first.")
    if file.exists():
        try:
            saved_documents(path)
        except DataError:
            raise ValueError(
                f"{path} exists, and is not a file that find saved. Give --save another name."
            ) from None


def save_documents(path: str, found: Iterable[Mapping[str, Any]]) -> None:
    sources: dict[str, list[int]] = {}
    for each in found:
        if each["document"] is None:
            raise ValueError(
                f"Source {each['source']!r} has no documents to save. Give it an eos_id."
            )
        sources.setdefault(each["source"], []).append(each["document"])
    write_json(Path(path), {"format": MARK, "version": VERSION, "sources": sources})


def saved_documents(path: str) -> dict[str, Any]:
    text = whole_text(path)
    try:
        saved = json.loads(text)
        version, sources = int(saved["version"]), dict(saved["sources"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise DataError(
            f"{path} is not a file from `jaxlm-data find --save`. For a file of numbers, name its "
            "source, as in {web: numbers.txt}."
        ) from error
    check_version(path, version, VERSION)
    return sources
