"""The documents that a config names: a source's `documents`, and the run's `exclude`.

A condition such as `score >= 0.5` is parsed, and never run as code. The sides of pairs or of a zip
must keep the same documents, or their rows would no longer match, so they are judged together.
`exclude` also reads the files that `find --save` writes, so that format is here too.
"""

import functools
import hashlib
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlm_data import cache
from jaxlm_data.arrays import NO_INTS, Array, Ints
from jaxlm_data.checks import as_int64
from jaxlm_data.config import schema
from jaxlm_data.config.extends import is_within
from jaxlm_data.corpus.choices import ChoiceFromFiles
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.id_files import file_digest, read_ids
from jaxlm_data.corpus.metadata import as_number, parse_number
from jaxlm_data.corpus.views import joint_key
from jaxlm_data.errors import DataError
from jaxlm_data.feed.exclusions import Listed
from jaxlm_data.formats.base import check_version
from jaxlm_data.formats.metadata import Value
from jaxlm_data.io.atomic import write_json
from jaxlm_data.io.text import try_json
from jaxlm_data.rows.examples import placeholders
from jaxlm_data.text.inputs.base import whole_text
from jaxlm_data.urls import public_name, redact

Mask = NDArray[np.bool_]
Resolve = Callable[..., str]  # takes a path, and the keys under which it stands

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OPERATOR = re.compile(r"([<>=!]=|[<>]|\s(?:not )?in(?=\s*\[))")
_MARK, _VERSION = "jaxlm_data.documents", 1  # of the files that `find` saves


class DocumentFilter:
    """The documents that a source's keys choose, from one corpus or from the sides of its rows.

    Judging them takes memory for each. So a large corpus's choice is kept in the cache, under the
    conditions and a hash of each file.
    """

    def __init__(self, keys: schema.Documents, together: list[Corpus], resolve: Resolve) -> None:
        self.keys, self._together = keys, together
        self.lists: list[Listed] = []  # those that it has read
        self._conditions = [_Condition(text) for text in keys.where or ()]
        self._judged: dict[bytes, Array] = {}  # the sides ask the same, unless their parts differ
        for each in together:
            each.require_documents("The key documents")
        if len(counts := {each.num_documents for each in together}) > 1:
            raise ValueError(
                f"The sides need as many documents each, but have {counts}. Prepare them from the "
                "same records."
            )
        self._drop = [resolve(path, "drop") for path in keys.drop or ()]
        self._select = [resolve(path, "select") for path in keys.select or ()]

    def select_from(self, corpus: Corpus) -> Corpus:
        """Returns a view of one of the corpora."""
        views = [each.view for each in (corpus, *self._together)]
        if (key := joint_key(views, corpus.view.count, "choice")) is None:
            indices, lists = self._judge(corpus)
            self.lists += lists
            return corpus.select(indices)
        digests = self._file_digests()
        key = key | {
            "documents": [self.keys.where, self.keys.missing, self.keys.select is None, digests],
            "metadata": [each.whole.stored_metadata.identity() for each in self._together],
        }
        choice = ChoiceFromFiles(corpus.view, key, functools.partial(self._find, corpus, digests))
        self.lists += [Listed(*each) for each in cache.json_in(choice.tables["lists"])]
        return corpus._select(choice)

    def _file_digests(self) -> list[list[str]]:
        return [list(map(file_digest, paths)) for paths in (self._drop, self._select)]

    def _find(self, corpus: Corpus, digests: list[list[str]]) -> cache.Pieces:
        """It may be called long after the config was loaded, to mend a damaged table."""
        indices, lists = self._judge(corpus)
        if self._file_digests() != digests:
            files = " or ".join(map(public_name, [*self._drop, *self._select]))
            raise DataError(f"{files} changed after the config was loaded. Load it again.")
        return [("indices", indices), ("lists", cache.json_piece(lists))]

    def _judge(self, corpus: Corpus) -> tuple[Ints, list[Listed]]:
        """Returns the indices that are kept, and the lists that it has read."""
        view, lists = corpus.view, []

        def read(path: str) -> Ints:
            numbers = read_ids(path, corpus.whole.view.count)
            lists.append(Listed.of(numbers))
            return view.places_of(numbers)

        is_kept = np.ones(view.count, bool)
        for path in self._drop:
            is_kept[read(path)] = False
        listed = None
        if self.keys.select is not None:
            listed = np.concatenate([NO_INTS, *map(read, self._select)])
            is_listed = np.zeros(view.count, bool)
            is_listed[listed] = True
            is_kept &= is_listed
        is_kept = self._apply_conditions(is_kept)
        if not is_kept.any():
            raise ValueError(f"documents leaves none of the {view.count} documents. Loosen it.")
        return np.flatnonzero(is_kept) if listed is None else listed[is_kept[listed]], lists

    def _apply_conditions(self, is_kept: Mask) -> Mask:
        """A condition must hold in each corpus that has its name."""
        key = hashlib.sha256(np.packbits(is_kept).data).digest()
        if key not in self._judged:
            for condition in self._conditions:
                having = [each for each in self._together if condition.applies_to(each)]
                for each in having or self._together:
                    is_kept[placeholders(each)] = False  # a bad record has no values to judge
                    is_kept[is_kept] = condition.holds(each, is_kept, self.keys.missing)
            self._judged[key] = np.packbits(is_kept)
        return np.unpackbits(self._judged[key], count=len(is_kept)).view(bool)


class _Condition:
    """A name, a comparison, and a number, a quoted string, true or false, or a list of those."""

    def __init__(self, text: str) -> None:
        parts = _OPERATOR.split(text, maxsplit=1)
        name, sign, value = map(str.strip, parts if len(parts) == 3 else (text, "", ""))
        wanted = _parse_values(value, is_list=sign.endswith("in"))
        if not name or "=" in name or "!" in name or not wanted:
            raise ValueError(
                f"{text!r} is not a condition. Write a name, one of < <= > >= == != in, not in, "
                'and a value, as in length >= 64, lang == "en" or lang in ["en", "de"]. For '
                "several conditions, give a list."
            )
        self._text, self._name, self._sign = text, name, sign
        self._wanted, self._is_text = wanted, isinstance(wanted[0], str)

    def applies_to(self, corpus: Corpus) -> bool:
        return self._name == "length" or self._name in corpus.metadata_names

    def holds(self, corpus: Corpus, among: Mask, missing: str | None) -> Mask:
        """Judges the documents that `among` marks. `missing` says what becomes of those without."""
        values = corpus.document_lengths if self._name == "length" else corpus.metadata(self._name)
        values = values[among]
        if values.dtype == object or self._is_text:
            values = np.array([self._as_comparable(value) for value in values.tolist()], object)
        is_missing = values != values  # NaN
        if missing is None and is_missing.any():
            first = corpus.document_ids[among][is_missing][0]
            raise ValueError(
                f"{is_missing.sum():,} documents, such as number {first}, have no {self._name!r} "
                f"for {self._text!r}. Add missing: keep or missing: drop to documents."
            )
        result = np.full(len(values), missing == "keep")
        result[~is_missing] = self._compare(values[~is_missing])
        return result

    def _as_comparable(self, value: Value) -> Value:
        """Text is read as a number where one is asked for, since a CSV file has only text."""
        if value is None or value != value or (value == "" and not self._is_text):
            return math.nan
        if isinstance(value, list | dict):
            raise ValueError(
                f"{self._text!r} cannot judge the value {value!r:.40}. Choose the documents in "
                "Python, and give their numbers to select."
            )
        if isinstance(value, str) == self._is_text:
            return value
        if not self._is_text and not isinstance(number := as_number(value), str):
            return number
        remedy = "Leave out the quotes" if self._is_text else "Compare it with a string in quotes"
        raise ValueError(
            f"{self._text!r} cannot judge the value {value!r:.40}. {remedy}; or if the types are "
            "mixed, choose the documents in Python and give their numbers to select."
        )

    def _compare(self, values: Array) -> Mask:
        if self._sign in _ORDERS:
            return _ORDERS[self._sign](values, self._wanted[0])
        if values.dtype == object:  # a set, since a list of names may be long
            is_among = np.fromiter(map(set(self._wanted).__contains__, values), bool, len(values))
        else:
            is_among = np.zeros(len(values), bool)
            for wanted in self._wanted:
                is_among |= values == wanted
        return is_among if self._sign in ("==", "in") else ~is_among


def _parse_values(text: str, is_list: bool) -> list[int | float | str] | None:
    """Returns values that are all numbers or all strings, or None if the text is not such."""
    if not is_list and (number := parse_number(text)) is not None:
        return [number]
    if "'" in text and '"' not in text:
        text = text.replace("'", '"')
    parsed = try_json(text)
    values = parsed if is_list and parsed is not None else [parsed]
    kinds = set(map(type, values))
    return values if kinds == {str} or kinds <= {bool, int, float} else None


def read_exclusions(given: Any, resolve: Resolve, retired: set[str]) -> Any:
    """Returns one step of `exclude` as `Batches` takes it, with its files read.

    A file that `find` saved may name sources that have been `retired` since.
    """
    if isinstance(given, dict):
        return {source: _read_numbers(each, resolve, source) for source, each in given.items()}
    items = _as_list(given)
    if not any(isinstance(item, str) for item in items):
        return given
    if not all(isinstance(item, str) for item in items):
        raise ValueError(
            f"it must be all files or all numbers, but is {redact(repr(given)):.60}. To mix "
            "them, name the source, as in {web: [3, numbers.txt]}."
        )
    sources: dict[str, list[Any]] = {}
    for path in items:
        for source, documents in _read_saved(resolve(path)).items():
            if not is_within(source, retired):
                sources.setdefault(source, []).extend(_as_list(documents))
    return sources


def _read_numbers(given: Any, resolve: Resolve, source: str) -> Ints:
    """Reads one source's documents: a number, a file of numbers, or a list of either."""
    items = _as_list(given)
    listed = as_int64("Documents", [item for item in items if not isinstance(item, str)])
    read = [read_ids(resolve(item, source)) for item in items if isinstance(item, str)]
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
            _read_saved(path)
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
    write_json(Path(path), {"format": _MARK, "version": _VERSION, "sources": sources})


def _read_saved(path: str) -> dict[str, Any]:
    saved = try_json(whole_text(path))
    try:
        version, sources = int(saved["version"]), dict(saved["sources"])
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise DataError(
            f"{path} is not a file from `jaxlm-data find --save`. For a file of numbers, name its "
            "source, as in {web: numbers.txt}."
        ) from error
    check_version(path, version, _VERSION)
    return sources
