"""Globs that fail when a listing does. Python's and fsspec's leave that folder out instead."""

import fnmatch
import posixpath
import re
from collections.abc import Sequence

from jaxlm_data.errors import DataError
from jaxlm_data.io.files import LOCAL, Entry, System

WILDCARD = re.compile(r"[*?[]")
_SUFFIX = re.compile(r"\.[A-Za-z][^.]*$")  # of a file, unlike the ".7" of "dolma-v1.7"
_NOT_A_PATH = re.compile(r"[?#:]")  # such as an index page's links that sort it


def matches(system: System, pattern: str) -> list[Entry]:
    """Returns the files and folders that a pattern matches. `**` is any number of folders."""
    parts = pattern.split("/")
    first = next(i for i, part in enumerate(parts) if WILDCARD.search(part))
    (entries,) = system.list_many(["/".join(parts[:first]) or "/"])
    found, steps = list(entries or ()), parts[first:]
    for i, step in enumerate(steps, 1):
        if step == "**":
            found = walk(system, found)
        else:
            found = _named(found, step)
            found = found if i == len(steps) else _inside(system, found)
    return _named(found, "*") if steps[-1] == "**" else found


def walk(system: System, entries: Sequence[Entry]) -> list[Entry]:
    """Returns some entries, and all that lies below those that are not hidden."""
    found = list(entries)
    while entries := _inside(system, [e for e in _named(entries, "*") if not _is_loop(e)]):
        found += entries
    return found


def _is_loop(entry: Entry) -> bool:
    """Whether a link leads to a folder that the path has already passed through."""
    if not (entry.is_link and entry.is_folder):
        return False
    parts = entry.path.split("/")
    above = ("/".join(parts[:i]) or "/" for i in range(1, len(parts)))
    return posixpath.realpath(entry.path) in map(posixpath.realpath, above)


def _named(entries: Sequence[Entry], step: str) -> list[Entry]:
    fits, found = re.compile(fnmatch.translate(step)).match, []
    for entry in entries:
        name = entry.path.rpartition("/")[2]
        is_hidden = name.startswith(".") or name == "lost+found"
        if fits(name) and (not is_hidden or step.startswith(".") or name == step):
            if entry.is_link and not _SUFFIX.search(name):
                LOCAL.stamp(entry.path)  # raises if it dangles, as a lost folder would
            found.append(entry)
    return found


def _inside(system: System, entries: Sequence[Entry]) -> list[Entry]:
    folders = [entry.path for entry in entries if is_folder(system, entry)]
    found: list[Entry] = []
    for folder, listing in zip(folders, system.list_many(folders), strict=True):
        if listing is None:
            raise unlisted(folder)
        found += listing
    return found


def is_folder(system: System, entry: Entry) -> bool:
    """An index page need not mark its folders, so a URL without a suffix is asked for."""
    name = entry.path.rpartition("/")[2]
    if entry.is_folder or system.local or _SUFFIX.search(name) or _NOT_A_PATH.search(name):
        return entry.is_folder
    return not system.stamp(entry.path, may_be_folder=True)


def unlisted(folder: str) -> DataError:
    return DataError(
        f"{folder} is listed as a folder, but its own listing is missing. Try again, or name the "
        "other folders to read without it."
    )
