"""The int64 records that the compiled read path works on, as field numbers.

    op -> stream -> range -> block -> part -> file

Records point to each other by address, so one loop can serve any number of corpora. The Python
object that makes a record keeps it, and all that it points to, alive.
"""

from typing import Any

import numpy as np

# An op fills COUNT slots of a column from a flat offset on. WHAT is one of the four fills, which
# begin at VALUE, or else the address of a stream to copy from position VALUE.
OP_COLUMN, OP_OFFSET, OP_COUNT, OP_WHAT, OP_VALUE, OP_WIDTH = range(6)
PAD, FILL, UP, DOWN = range(4)

# A stream is some ranges of a column. A range is (its place in the stream, its place in the
# column), and a last row holds the stream's length.
STREAM_RANGES, STREAM_RANGE_COUNT, STREAM_BLOCKS, STREAM_BLOCK_COUNT, STREAM_PARTS = range(5)

# A block is elements that lie together in a file. A last row holds the column's length.
BLOCK_FIRST, BLOCK_OFFSET, BLOCK_SIZE, BLOCK_PART, BLOCK_WIDTH = range(5)

# A part is one file's share of a column. UNIT is the bytes in an inflated chunk, and KEY the
# address of a feature's name. OWNER and INDEX lead back to the Python objects.
PART_FILE, PART_CODEC, PART_TYPE, PART_UNIT, PART_KEY, PART_KEY_SIZE = range(6)
PART_OWNER, PART_INDEX, PART_WIDTH = range(6, 9)

# Codecs. MEMORY has addresses for offsets. LIBRARY has element numbers, and Python reads it.
RAW, MEMORY, LIBRARY, GZIP, SHUFFLED_GZIP, RIEGELI = range(6)

# A file. PATH is 0 for a remote one, DESCRIPTOR -1 unless it is held open, MAP 0 unless mapped.
FILE_PATH, FILE_DESCRIPTOR, FILE_MAP, FILE_SIZE, FILE_MODIFIED, FILE_WIDTH = range(6)

# A piece is the share of an op that lies in one block; a read is the bytes of pieces FIRST … STOP.
# Both begin with the part and the byte range. ADDRESS is where a read's bytes are, once fetched.
PART, OFFSET, SIZE = range(3)
PIECE_SKIP, PIECE_COUNT, PIECE_TOTAL, PIECE_TARGET, PIECE_WIDTH = range(3, 8)
READ_FIRST, READ_STOP, READ_ADDRESS, READ_WIDTH = range(3, 7)

# What can go wrong.
OK, UNREADABLE, DAMAGED, TOO_WIDE = range(4)

# An element type is its width in bytes plus these flags.
WIDTH_BITS, SIGNED, SWAPPED = 15, 16, 32


class Keeper:
    def keep(self, array: Any) -> int:
        """Returns an array's address, which stays valid for as long as this object lives."""
        vars(self).setdefault("_kept", []).append(array)
        return array.ctypes.data


def type_code(dtype: Any) -> int:
    dtype = np.dtype(dtype)
    return dtype.itemsize + SIGNED * (dtype.kind == "i") + SWAPPED * (not dtype.isnative)
