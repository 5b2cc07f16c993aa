"""Best-fit decreasing, in time linear in the number of items. `core/pack.c` has the loops."""

import numpy as np

from jaxlm_data import core
from jaxlm_data.arrays import Int32s


def pack(sizes: Int32s, capacity: int, most: int) -> tuple[Int32s, Int32s]:
    """Packs the items that are not empty into bins of `capacity`, `most` to a bin at most.

    Returns (items, starts): bin b holds items[starts[b]:starts[b + 1]].
    """
    count = int(np.count_nonzero(sizes))
    items, starts = np.empty(count, np.int32), np.empty(count + 1, np.int32)
    bins = core.pack_bins(sizes, capacity, most, np.empty(2 * count, np.int32), items, starts)
    return items, starts[: bins + 1]
