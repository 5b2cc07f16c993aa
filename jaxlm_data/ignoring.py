"""`ignore=`: the fields, columns and files that a user has chosen to pass over.

Whatever in the input could change what a model learns is honoured or refused. This is the one way
to say that it should be neither, so every reader takes the same names and words the remedy alike.
"""

import contextvars
import fnmatch
import json
import shlex
from collections.abc import Iterable, Sequence

from jaxlm_data.errors import ON_COMMAND_LINE

Ignore = str | Iterable[str] | None

IN_CONFIG = contextvars.ContextVar("in_config", default=False)  # while one is being loaded


def ignored_names(ignore: Ignore) -> tuple[str, ...]:
    """Reads the argument, which is a list of names or a string of them joined by commas."""
    given = [name.strip() for name in ignore.split(",")] if isinstance(ignore, str) else ignore
    names = list(given) if isinstance(given, Iterable) else [given]
    if ignore is not None and not all(isinstance(name, str) and name for name in names):
        raise TypeError(f"ignore takes names of fields, columns or files, but got {ignore!r:.60}.")
    return () if ignore is None else tuple(sorted(set(map(str, names))))


def is_ignored_file(path: str, ignored: Sequence[str]) -> bool:
    """A file is named by the end of its path, in which wildcards may stand, as in "*.csv.gz"."""
    return bool(ignored) and any(
        f"/{path}".endswith(f"/{name}") or fnmatch.fnmatchcase(f"/{path}", f"*/{name}")
        for name in ignored
    )


def how_to_ignore(*names: str) -> str:
    """Spells the remedy, as in "To pass it over, give ignore=['labels']"."""
    if IN_CONFIG.get():
        return f"give the source ignore: {json.dumps(names, ensure_ascii=False)}"
    if ON_COMMAND_LINE.get():
        return f"give --ignore {shlex.quote(','.join(names))}"
    return f"give ignore={list(names)!r}"
