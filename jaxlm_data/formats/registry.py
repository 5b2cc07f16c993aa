"""The known formats, and which of them a file or a folder has.

Names are ambiguous: `.bin` is three formats, and a Parquet file may be the text that the tokens
beside it were made from. So formats are asked in a fixed order, a user's own first, and the generic
ones count only where no other has files.
"""

import functools
import importlib
import importlib.metadata
import posixpath
from collections.abc import Mapping, Sequence
from typing import TypeVar

from jaxlm_data.errors import DataError
from jaxlm_data.formats.base import Format, OpenOptions
from jaxlm_data.io.files import File
from jaxlm_data.io.finding import path_order

F = TypeVar("F", bound=type[Format])

# Our formats in the order in which they are asked about a file, each with its module.
_BUILT_IN = {
    "hdf5": "hdf5.format",
    "array_record": "records.array_record",
    "megatron": "megatron",
    "npy": "npy",
    "flat": "flat",
    "json_rows": "json_rows",
    "tfrecord": "records.tfrecord",
    "arrow": "tables.arrow",
    "parquet": "tables.parquet",
    "mds": "tables.mds",
}
_formats: dict[str, Format] = {}


def register_format(kind: F) -> F:
    """A class decorator that lets `Corpus` and `Samples` read the files of a new `Format`.

    It replaces any format of the same name. For the command line to know it too, name its module in
    an entry point of the group "jaxlm_data.formats", or under `imports` in a config.

    >>> @jd.register_format
    ... class Bytes(jd.Format):
    ...     name, pattern = "bytes", r".*[.]u8"
    ...
    ...     def inspect(self, file, options):
    ...         tokens = jd.StoredArray(file.path, "u1", (file.size,))
    ...         return jd.Shard(file.path, {"tokens": tokens})
    >>> np.uint8([5, 6, 7]).tofile("a.u8")
    >>> jd.Corpus("a.u8")[:].tolist()
    [5, 6, 7]

    Raises:
        TypeError: `kind` is not a subclass of `Format`, or its `name` is empty.
    """
    if not (isinstance(kind, type) and issubclass(kind, Format) and kind.name):
        raise TypeError(f"register_format needs a subclass of Format with a name, not {kind!r}.")
    if not kind.__module__.startswith(f"{__package__}."):
        _load_built_in()  # or one of them might later take its name back
    _formats[kind.name] = kind()
    return kind


def _load_built_in() -> None:
    for module in _BUILT_IN.values():
        importlib.import_module(f"{__package__}.{module}")


@functools.cache
def _load_installed() -> None:
    _load_built_in()
    for entry in importlib.metadata.entry_points(group="jaxlm_data.formats"):
        entry.load()


def formats() -> dict[str, Format]:
    """Returns all formats by name: other people's, the last registered first, and then ours."""
    _load_installed()
    others = [name for name in reversed(_formats) if name not in _BUILT_IN]
    return {name: _formats[name] for name in (*others, *_BUILT_IN)}


def format_of(file: File, options: OpenOptions, known: Mapping[str, Format]) -> Format:
    """Tells a file's format from its name, else from its first bytes. `formats` gives `known`."""
    for format in known.values():
        if not format.last_resort and format.claims(file, options):
            return format
    head = file.head(max(len(format.magic) for format in known.values()))
    for format in known.values():
        if format.magic and head.startswith(format.magic):
            return format
    if head.startswith(b"\x89HDF\r\n\x1a\n"):
        return known["hdf5"]
    for format in known.values():
        if format.last_resort and format.claims(file, options):
            return format
    return known["flat" if options.dtype else "hdf5"]  # HDF5's signature need not come first


def data_files(where: str, paths: Sequence[str], last_resort: bool = False) -> list[str]:
    """Returns the files of tokens among `paths`. Hidden and stray files are left out."""
    visible = [path for path in paths if not posixpath.basename(path).startswith(".")]
    asked = [format for format in formats().values() if format.last_resort == last_resort]
    selected = {format: files for format in asked if (files := format.select(visible))}
    specific = {format.name: files for format, files in selected.items() if not format.generic}
    chosen = set().union(*(specific or selected).values())
    kinds = set(specific) or {path.rpartition(".")[2] for path in chosen}
    if len(kinds) > 1:
        raise DataError(f"{where} holds files of kinds {sorted(kinds)}. Choose one with a glob.")
    return sorted(chosen, key=path_order)
