"""The `.csv.gz` beside OLMo's and dolma's `.npy`, with a row of start, end, … for each document."""

import csv
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator

import numpy as np

from jaxlm_data.arrays import Ints
from jaxlm_data.errors import DataError
from jaxlm_data.formats import foreign
from jaxlm_data.ignoring import how_to_ignore
from jaxlm_data.io.files import File
from jaxlm_data.io.streams import FileStream

IGNORED_AS = "*.csv.gz"


def index_path(path: str) -> str:
    return f"{path.removesuffix('.npy')}.csv.gz"


def check_start(index: File, size: int) -> None:
    """Reads only the first rows, since a corpus may have billions and need none of them."""
    list(itertools.islice(document_ends(index, size, at_once=256), 2))


def document_ends(index: File, size: int, at_once: int = 1 << 16) -> Iterator[Ints]:
    """Yields the ends, and raises unless the documents follow each other over `size` tokens."""
    foreign.refuse_stand_in(index.path, index.head(256))
    last, stream = 0, io.BufferedReader(FileStream(index), 16 * at_once)
    try:
        with gzip.open(stream, "rt", encoding="utf-8-sig", errors="replace", newline="") as text:
            rows = filter(None, csv.reader(text))
            while some := [(int(row[0]), int(row[1])) for row in itertools.islice(rows, at_once)]:
                starts, ends = np.array(some, np.int64).T
                if not np.array_equal(starts, np.append(last, ends[:-1])):
                    raise ValueError("a document does not begin where the one before it ends")
                if (last := int(ends[-1])) > size:
                    break
                yield ends
    except DataError:
        raise
    except (ValueError, IndexError, OverflowError, OSError, EOFError, csv.Error, zlib.error) as e:
        raise DataError(
            f"{index.path} must list the start and the end of each document ({e!s:.100}). Restore "
            f"it; or, if it is about something else, {how_to_ignore(IGNORED_AS)}."
        ) from e
    if last != size:
        raise DataError(
            f"{index.path} has documents up to token {last}, but the file beside it has {size} "
            "tokens. Check dtype; if it is right, copy both again."
        )
