"""`tf.train.Example` records with int64 features, read and written without protobuf.

The wire form is nested length-delimited fields: Example.features (1) > map entry (1) >
{key (1), Feature (2) > int64_list (3) > varints (1)}.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlm_data.compiled import Ints, address_of, int64, jit, jit_inline, pointer
from jaxlm_data.storage import tables as t

NOT_FOUND = -9  # beside the faults of `tables`, which come back negated


@jit_inline
def varint(at: int, end: int) -> tuple[int, int]:
    """Returns the varint at an address, and the address after it: past `end` if it is cut off."""
    value = shift = 0
    while at < end and shift < 64:
        byte = int64(pointer(at, np.uint8)[0])
        value |= (byte & 127) << shift
        at, shift = at + 1, shift + 7
        if byte < 128:
            return value, at
    return 0, end + 1


@jit
def _field(at: int, end: int) -> tuple[int, int, int]:
    """Returns a field's tag, or -1 if it is malformed, and the bounds of its value."""
    tag, start = varint(at, end)
    if tag & 7 == 2:
        size, start = varint(start, end)
        stop = start + size if 0 <= size <= end - start else end + 1
    elif tag & 7 == 0:
        stop = varint(start, end)[1]
    else:
        stop = start + 8 if tag & 7 == 1 else start + 4 if tag & 7 == 5 else end + 1
    return (tag, start, stop) if stop <= end and tag > 7 else (-1, end, end)


@jit
def _child(at: int, end: int, number: int) -> tuple[int, int]:
    """Returns the bounds of the last nested message with this field number, or (0, 0)."""
    found = 0, 0
    while at < end:
        tag, start, at = _field(at, end)
        if tag == number << 3 | 2:
            found = start, at
    return found


@jit_inline
def _unpack(start: int, stop: int, out: Any, count: int) -> int:
    """Appends packed varints to `out`. It never branches on the data, which is unpredictable."""
    data, value, shift, spilled = pointer(start, np.uint8), 0, 0, 0
    for i in range(stop - start):
        byte = int64(data[i])
        more = -(byte >> 7)
        value |= (byte & 127) << (shift & 63)
        out[count] = value
        spilled |= (value ^ int64(np.int32(value))) & ~more
        count += 1 + more
        value, shift = value & more, (shift + 7) & more
    return -t.DAMAGED if shift else -t.TOO_WIDE if spilled else count


@jit
def parse(record: int, size: int, key: int, key_size: int, target: int) -> int:
    """Writes the feature named at `key`, or every feature if that is 0, as int32.

    `target` needs room for `size` values. Returns their count, or a negative fault.
    """
    out, count, found = pointer(target, np.int32), 0, False
    at, end = _child(record, record + size, 1)
    while at < end:
        tag, entry, at = _field(at, end)
        if tag < 0:
            return -t.DAMAGED
        name, name_end = _child(entry, at, 1)
        wanted = not key or name_end - name == key_size
        for i in range(key_size if wanted else 0):
            wanted &= pointer(name, np.uint8)[i] == pointer(key, np.uint8)[i]
        feature, feature_end = _child(entry, at, 2)
        values, values_end = _child(feature, feature_end, 3)
        if not wanted or (not values and feature < feature_end):
            continue
        found = True
        while values < values_end:
            tag, start, values = _field(values, values_end)
            count = _unpack(start, values, out, count) if tag in (8, 10) else -t.DAMAGED
            if count < 0:
                return count
    return count if found else NOT_FOUND


def decode(record: bytes, key: str) -> NDArray[np.int32] | int:
    """Returns one feature of a record (all of them if `key` is empty), or a negative fault."""
    data, name = np.frombuffer(record, np.uint8), np.frombuffer(key.encode(), np.uint8)
    out = np.empty(len(data) + 1, np.int32)
    at = address_of(name) if key else 0
    count = parse(address_of(data), len(data), at, len(name), address_of(out))
    return out[:count] if count >= 0 else count


def features(record: bytes) -> dict[str, str]:
    """Returns the kind of each feature. What is not an Example has none."""
    data = np.frombuffer(record, np.uint8)
    base, kinds = address_of(data), {}
    at, end = _child(base, base + len(data), 1)
    while at < end:
        tag, entry, at = _field(at, end)
        name, name_end = _child(entry, at, 1)
        if tag != 10 or not name:
            return {}
        kind = _field(*_child(entry, at, 2))[0] >> 3
        text = record[name - base : name_end - base].decode(errors="replace")
        kinds[text] = {1: "bytes", 2: "float"}.get(kind, "int64")
    return kinds


def strings(record: bytes, key: str) -> list[bytes] | None:
    """Returns the values of a bytes feature, or None if the record has no such feature."""
    data = np.frombuffer(record, np.uint8)
    base = address_of(data)

    def children(at: int, end: int) -> Iterator[tuple[int, int]]:
        while at < end:
            _, start, at = _field(at, end)
            yield start, at

    def content(start: int, stop: int) -> bytes:
        return record[start - base : stop - base]

    for entry in children(*_child(base, base + len(data), 1)):
        values = _child(*_child(*entry, 2), 1)
        if values[0] and content(*_child(*entry, 1)) == key.encode():
            return [content(*value) for value in children(*values)]
    return None


def encode(names: Sequence[str], values: NDArray[np.int32], ends: Ints) -> Iterator[bytes]:
    """Yields records. `values` holds one feature after another, and `ends` where each ends."""
    values = np.ascontiguousarray(values, np.int32)
    keys = [name.encode() for name in names]
    key_bounds = np.cumsum([0, *map(len, keys)])
    room = (10 if len(values) and values.min() < 0 else 5) * len(values)
    out = np.empty(room + len(ends) * (80 + max(map(len, keys))), np.uint8)
    bounds = _encode(np.frombuffer(b"".join(keys), np.uint8), key_bounds, values, ends, out)
    data = out.data
    for start, stop in bounds.tolist():
        yield data[start:stop].tobytes()


@jit_inline
def _wrap(out: Any, at: int, size: int, tag: int) -> int:
    """Writes a field's tag and size so that they end at `at`. Returns where they begin."""
    digits = 1
    while size >> 7 * digits:
        digits += 1
    for i in range(digits):
        out[at - digits + i] = (size >> 7 * i) & 127 | (128 if i < digits - 1 else 0)
    out[at - digits - 1] = tag
    return at - digits - 1


@jit
def _encode(
    keys: NDArray[np.uint8], key_bounds: Ints, values: Any, ends: Ints, buffer: NDArray[np.uint8]
) -> Ints:
    """Fills `buffer` from its end, so that each size is known when it has to be written."""
    per_record, out, at = len(key_bounds) - 1, pointer(address_of(buffer), np.uint8), len(buffer)
    given = pointer(address_of(values), np.int32)
    bounds = np.empty((len(ends) // per_record, 2), np.int64)
    for record in range(len(bounds) - 1, -1, -1):
        record_end = at
        for feature in range(per_record - 1, -1, -1):
            number, end = record * per_record + feature, at
            for i in range(ends[number] - 1, (ends[number - 1] if number else 0) - 1, -1):
                value = int64(given[i])
                if 0 <= value < 1 << 21:  # without a branch on the length
                    extra = int64(value >= 1 << 7) + int64(value >= 1 << 14)
                    spread = value & 127 | (value & 127 << 7) << 1 | (value & 127 << 14) << 2
                    word = (spread | 0x8080 >> 8 * (2 - extra)) << 8 * (3 - extra)
                    pointer(address_of(buffer) + at - 4, np.uint32)[0] = word
                    at -= 1 + extra
                else:
                    digits = 10 if value < 0 else 4 if value < 1 << 28 else 5
                    at -= digits
                    for j in range(digits - 1):
                        out[at + j] = value >> 7 * j | 128
                    out[at + digits - 1] = 1 if value < 0 else value >> 7 * (digits - 1)
            for tag in (0x0A, 0x1A, 0x12):
                at = _wrap(out, at, end - at, tag)
            size = key_bounds[feature + 1] - key_bounds[feature]
            for j in range(size):
                out[at - size + j] = keys[key_bounds[feature] + j]
            at = _wrap(out, at - size, size, 0x0A)
            at = _wrap(out, at, end - at, 0x0A)
        at = _wrap(out, at, record_end - at, 0x0A)
        bounds[record, 0], bounds[record, 1] = at, record_end
    return bounds
