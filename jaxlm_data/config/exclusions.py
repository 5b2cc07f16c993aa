"""The JSON file of documents by source, which `find` saves and a config's `exclude` reads."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxlm_data.errors import DataError
from jaxlm_data.formats.base import check_version
from jaxlm_data.io.atomic import write_json
from jaxlm_data.text.inputs import whole_text

MARK, VERSION = "jaxlm_data.documents", 1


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
