"""Best-fit decreasing, in time linear in the number of items."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlm_data.compiled import Ints, jit, jit_inline, lowest_bit

Int32s = NDArray[np.int32]


def pack(sizes: Int32s, capacity: int, most: int) -> tuple[Int32s, Int32s]:
    """Packs the items that are not empty into bins of `capacity`, `most` to a bin at most.

    Returns (items, starts): bin b holds items[starts[b]:starts[b + 1]].
    """
    order = np.empty(np.count_nonzero(sizes), np.int32)
    bins, starts = np.empty_like(order), np.zeros(len(order) + 1, np.int32)
    items = np.empty_like(order)
    counts = _sort(sizes, capacity, order)
    used = _fit(counts, most, bins, starts, items)  # `items` is scratch until it is filled
    _group(order, bins, starts[: used + 1], items)
    return items, starts[: used + 1]


@jit
def _sort(sizes: Int32s, capacity: int, order: Int32s) -> Ints:
    """Counting sort, largest first. Returns how many items have each size."""
    counts, places = np.zeros(capacity + 1, np.int64), np.zeros(capacity + 1, np.int64)
    for size in sizes:
        counts[size] += 1
    for size in range(capacity - 1, 0, -1):
        places[size] = places[size + 1] + counts[size + 1]
    for item in range(len(sizes)):
        if sizes[item]:
            order[places[sizes[item]]] = item
            places[sizes[item]] += 1
    return counts


@jit_inline
def _next_set(bits: Ints, summary: Ints, least: int) -> Any:
    """Returns the first set bit from `least` on, or -1. `summary` marks the words in use."""
    word = least >> 6
    if bits[word] >> (least & 63):
        return least + lowest_bit(bits[word] >> (least & 63))
    word += 1
    for top in range(word >> 6, len(summary)):
        words = summary[top] & (-1 << (word & 63)) if top == word >> 6 else summary[top]
        if words:
            word = top * 64 + lowest_bit(words)
            return word * 64 + lowest_bit(bits[word])
    return -1


@jit
def _fit(counts: Ints, most: int, bins: Int32s, held: Int32s, under: Int32s) -> int:
    """Gives each item the fullest bin that has room. Open bins are stacked by their room."""
    capacity = len(counts) - 1
    top = np.full(capacity + 1, -1, np.int32)
    bits, summary = np.zeros(capacity // 64 + 1, np.int64), np.zeros(capacity // 4096 + 2, np.int64)
    used = item = 0
    for size in range(capacity, 0, -1):
        for _ in range(counts[size]):
            room = _next_set(bits, summary, size)
            if room < 0:
                chosen, room, used = used, capacity, used + 1
            else:
                chosen = top[room]
                top[room] = under[chosen]
                if top[room] < 0:
                    bits[room >> 6] &= ~(1 << (room & 63))
                    if not bits[room >> 6]:
                        summary[room >> 12] &= ~(1 << (room >> 6 & 63))
            bins[item] = chosen
            item += 1
            held[chosen] += 1
            room -= size
            if room and held[chosen] < most:
                under[chosen], top[room] = top[room], chosen
                bits[room >> 6] |= 1 << (room & 63)
                summary[room >> 12] |= 1 << (room >> 6 & 63)
    return used


@jit
def _group(order: Int32s, bins: Int32s, starts: Int32s, items: Int32s) -> None:
    """Lists the items bin by bin. `starts` comes in as each bin's count."""
    for b in range(1, len(starts)):
        starts[b] += starts[b - 1]
    for i in range(len(order) - 1, -1, -1):
        starts[bins[i]] -= 1
        items[starts[bins[i]]] = order[i]
