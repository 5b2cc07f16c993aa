"""A config's `exclude`, and the JSON file of documents by source that `find` saves for it."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm_data.arrays import Ints
from jaxlm_data.checks import as_int64
from jaxlm_data.corpus.id_files import read_ids
from jaxlm_data.errors import DataError
from jaxlm_data.formats.base import check_version
from jaxlm_data.io.atomic import write_json
from jaxlm_data.io.urls import redacted
from jaxlm_data.text.inputs import whole_text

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
