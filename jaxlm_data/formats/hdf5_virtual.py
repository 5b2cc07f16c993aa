"""HDF5 datasets whose data lies in other files. HDF5 reads zeros for any that it cannot open."""

import collections
import itertools
import os
from collections.abc import Callable

import h5py
import numpy as np

from jaxlm_data.errors import DataError
from jaxlm_data.formats.base import OpenOptions, StoredArray
from jaxlm_data.io.files import File

DEEPEST, MOST_OPEN = 8, 32  # levels of nesting; sources that one read may touch
COPY = "Copy its values into an ordinary dataset with h5py"


def source_of(file: File, name: str, options: OpenOptions) -> File:
    """Finds a file where HDF5 looks for it, but never by the working directory."""
    if not file.system.local:
        raise DataError(f"{file.path} keeps its data in other files, so it needs a local path.")
    folder, real = (os.path.dirname(path) for path in (file.path, os.path.realpath(file.path)))
    relative = os.path.basename(name) if os.path.isabs(name) else name
    for home, path in ((folder, name), (folder, relative), (real, relative)):
        if source := options.beside(file, os.path.normpath(os.path.join(home, path))):
            return source
    raise DataError(f"{file.path} takes its data from {name}, which is missing. Restore that file.")


def check(
    file: File,
    dataset: h5py.Dataset,
    array: StoredArray,
    options: OpenOptions,
    inspect_source: Callable[[File, str], StoredArray],
) -> None:
    """Checks that sources fill a virtual dataset, and notes them in `array`."""
    needs, selections = set(array.needs), []
    opened: collections.Counter[int] = collections.Counter()  # row -> sources that begin, less end
    for here, path, name, there in dataset.virtual_sources():
        source = file if path == "." else source_of(file, path.replace("%%", "%"), options)
        inner = inspect_source(source, name)
        try:
            count = here.get_select_npoints()
        except RuntimeError:
            remedy = "Make it again with mappings of a fixed size"
            raise _unsupported(file, "has a mapping without an end", remedy) from None
        if not count:
            continue
        reach = () if _is_all(there) else there.get_select_bounds()[1]
        if inner.size < count or any(i >= n for i, n in zip(reach, inner.shape, strict=False)):
            raise DataError(f"{file.path} maps more of {source.path} than there is. Restore that.")
        if not np.can_cast(inner.dtype, dataset.dtype):
            fault = f"would clip {np.dtype(inner.dtype)} ids to {dataset.dtype}"
            raise _unsupported(file, fault, "Make it again with a type that holds them")
        needs |= {source.path, *inner.needs}
        selections.append(here)
        first, last = (corner[0] for corner in here.get_select_bounds())
        opened[first] += 1 + len(inner.needs)
        opened[last + 1] -= 1 + len(inner.needs)
    at_once = max(itertools.accumulate(opened[row] for row in sorted(opened)), default=1)
    if at_once > MOST_OPEN:
        raise _unsupported(file, f"interleaves or nests over {MOST_OPEN} files", COPY)
    if _covered(selections, may_overlap=at_once > 1) < dataset.size:
        raise DataError(
            f"{file.path}: parts of {array.name!r} have no source and were never written, so they "
            "would read as zeros. Write the file again."
        )
    array.needs, array.notes = sorted(needs), {"cuts": sorted(opened), "at_once": at_once}


def _is_all(selection: h5py.h5s.SpaceID) -> bool:
    return selection.get_select_type() == h5py.h5s.SEL_ALL


def _covered(selections: list[h5py.h5s.SpaceID], may_overlap: bool) -> int:
    if not may_overlap or any(map(_is_all, selections)):
        return sum(selection.get_select_npoints() for selection in selections)
    union = selections[0].copy()
    for selection in selections[1:]:  # `combine_select` would need h5py 3.16
        for start, stride, count, block in _slabs(selection):
            union.select_hyperslab(start, count, stride, block, h5py.h5s.SELECT_OR)
    return union.get_select_npoints()


def _slabs(selection: h5py.h5s.SpaceID) -> list[tuple[tuple[int, ...], ...]]:
    """Returns the start, stride, count and block of each regular part of a selection."""
    if selection.is_regular_hyperslab():
        return [selection.get_regular_hyperslab()]
    ones = (1,) * len(selection.shape)
    corners = selection.get_select_hyper_blocklist()
    return [(tuple(first), ones, ones, tuple(last - first + 1)) for first, last in corners]


def _unsupported(file: File, what: str, remedy: str) -> DataError:
    return DataError(f"The virtual dataset in {file.path} {what}. {remedy}.")
