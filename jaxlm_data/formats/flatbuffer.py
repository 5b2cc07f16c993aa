"""Reads the tables of a FlatBuffers message. Damage raises `struct.error` or `ValueError`."""

import struct


class Node:
    """A table, whose fields are known by their places in its schema."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._at = self._follow(pointer)
        self._slots = self._at - self._number("<i", self._at)

    def _number(self, code: str, at: int) -> int:
        if at < 0:
            raise ValueError("an offset leaves its message")
        return struct.unpack_from(code, self._data, at)[0]

    def _follow(self, pointer: int) -> int:
        return pointer + self._number("<I", pointer)

    def _place(self, field: int) -> int | None:
        slot = 4 + 2 * field
        if slot >= self._number("<H", self._slots):
            return None
        offset = self._number("<H", self._slots + slot)
        return self._at + offset if offset else None

    def _vector(self, field: int, width: int) -> range:
        """Returns the place of each item."""
        if (place := self._place(field)) is None:
            return range(0)
        start = self._follow(place) + 4
        stop = start + width * self._number("<I", start - 4)
        if stop > len(self._data):
            raise ValueError("a list leaves its message")
        return range(start, stop, width)

    def has(self, field: int) -> bool:
        return self._place(field) is not None

    def number(self, field: int, code: str) -> int:
        """An absent number is 0."""
        place = self._place(field)
        return 0 if place is None else self._number(code, place)

    def node(self, field: int) -> "Node":
        if (place := self._place(field)) is None:
            raise ValueError("a message lacks a part")
        return Node(self._data, place)

    def nodes(self, field: int) -> list["Node"]:
        return [Node(self._data, place) for place in self._vector(field, 4)]

    def text(self, field: int) -> str:
        places = self._vector(field, 1)
        return self._data[places.start : places.stop].decode()

    def structs(self, field: int, code: str) -> list[tuple[int, ...]]:
        places = self._vector(field, struct.calcsize(code))
        return list(struct.iter_unpack(code, self._data[places.start : places.stop]))
