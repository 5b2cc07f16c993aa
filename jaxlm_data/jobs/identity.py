"""Digests of a user's code and input, by which a restarted job tells itself from another.

A digest of code must be the same in every process, so it cannot use a pickle, an address or the
order of a set. It must change with any setting, such as a partial's argument or an attribute, yet
not with a counter, a lock or a cache. No rule parts the two exactly. So a function's own code and
arguments always count. Its closures and globals are hashed apart, and count only if its output is
random. Otherwise the job finds an edit to them by running the code again on finished records.
"""

import argparse
import collections
import contextlib
import dataclasses
import datetime
import enum
import functools
import hashlib
import marshal
import numbers
import operator
import os
import re
import string
import sys
import types
from collections.abc import Iterator, Mapping

import numpy as np

from jaxlm_data import core
from jaxlm_data.arrays import Batch
from jaxlm_data.digests import digest

_DEEPEST = 16  # levels of objects within objects
_MOST_ITEMS = 10_000  # of a collection that is a setting, and not data
_NAMESPACES = types.SimpleNamespace | argparse.Namespace
_PLAIN = str | bytes | int | float
_KNOWN_BY_REPR = (
    *(str, bytes, bytearray, numbers.Number, np.generic, np.dtype, enum.Enum, os.PathLike),
    *(range, slice, datetime.date, datetime.timedelta, operator.itemgetter, operator.attrgetter),
)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class InputChecksum:
    """The CRC-32C of the records or tokens that one shard is made from, wherever they lie."""

    def __init__(self) -> None:
        self._crc = 0

    def __str__(self) -> str:
        return f"{self._crc:08x}"

    def add(self, value: object) -> None:
        if isinstance(value, BaseException):  # a bad record, whose message depends on the caller
            value = False
        elif isinstance(value, dict):  # the order in which columns are read varies by process
            value = sorted(value.items())
        try:
            # Several times as fast as JSON. From version 3 on, equal values may give other bytes.
            data = marshal.dumps(value, 2)  # type: ignore[arg-type]
        except ValueError:  # such as a date
            data = _ADDRESS.sub("", ascii(value)).encode()
        self._crc = core.crc32c(data, self._crc)

    def add_arrays(self, arrays: Batch) -> None:
        for name, values in arrays.items():
            self.add([name, values.dtype.str, values.shape])
            self._crc = core.crc32c(np.ascontiguousarray(values).reshape(-1), self._crc)


def code_digest(*things: object) -> str:
    """Hashes functions, classes and objects, with their arguments, methods and attributes.

    Globals and closures are left out, since they often hold counters and open files.
    """
    return _digest(things, {}, 0)


def surroundings_digest(*things: object) -> str:
    """Hashes the settings in the closures and globals that some code uses.

    These may also be counters and flags. So a change of them is held against a job only if its
    code is random, and running it again can therefore prove nothing.
    """
    seen: dict[int, tuple[object, str]] = {}
    _digest(things, seen, 0)
    waiting = [thing for thing, _ in seen.values() if isinstance(thing, types.FunctionType)]
    modules, digests = {function.__module__ for function in waiting}, []
    for function in waiting:  # which grows by the helpers that each calls
        for value in _used_by(function):
            if isinstance(value, types.FunctionType):
                if value.__module__ in modules and value not in waiting:
                    waiting.append(value)
                    digests.append(_digest(value, seen, 0))
            elif _is_setting(value):
                digests.append(_digest(value, seen, 0))
    return digest(digests)


def _used_by(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            yield cell.cell_contents
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        yield from (function.__globals__.get(name) for name in code.co_names)


def _is_setting(value: object) -> bool:
    if isinstance(value, tuple | list | set | frozenset | dict):
        return len(value) <= _MOST_ITEMS
    is_record = dataclasses.is_dataclass(value) or isinstance(value, _NAMESPACES)
    return is_record or isinstance(value, _KNOWN_BY_REPR)


def _digest(thing: object, seen: dict[int, tuple[object, str]], depth: int) -> str:
    if thing is None or isinstance(thing, _KNOWN_BY_REPR):
        return repr(thing)
    if hasattr(type(thing), "__dlpack__"):  # an array of any library
        with contextlib.suppress(TypeError, RuntimeError):  # it may be on a device, out of reach
            thing = np.asarray(thing)
    if isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
        data = thing.ravel().view(np.uint8).data  # without a copy, since it may be mapped
        return f"{thing.shape} {thing.dtype} {hashlib.sha256(data).hexdigest()}"
    if id(thing) not in seen:
        seen[id(thing)] = thing, type(thing).__name__  # for a cycle, and past the deepest level
        if depth < _DEEPEST:
            digests = [_digest(component, seen, depth + 1) for component in _components(thing)]
            is_unordered = isinstance(thing, set | frozenset | Mapping)
            seen[id(thing)] = thing, digest(sorted(digests) if is_unordered else digests)
    return seen[id(thing)][1]


def _components(thing: object) -> list[object]:
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, types.FunctionType):
        wrapped = getattr(thing, "__wrapped__", None)
        return [thing.__code__, thing.__defaults__, thing.__kwdefaults__, wrapped]
    if isinstance(thing, types.CodeType):
        return [thing.co_code, thing.co_names, thing.co_consts]
    if isinstance(thing, types.BuiltinMethodType):  # such as a template's `format`
        return [thing.__qualname__, thing.__self__]
    if isinstance(thing, property):
        return [thing.fget]
    if isinstance(thing, functools.cached_property):
        return [thing.func]
    if isinstance(thing, np.ndarray):
        return [thing.tolist()]
    if isinstance(thing, Mapping):
        return list(thing.items())
    if isinstance(thing, tuple | list | set | frozenset | collections.deque):
        return list(thing)
    if isinstance(thing, re.Pattern):
        return [thing.pattern, thing.flags]
    if isinstance(thing, type):
        name = thing.__name__ if thing.__module__ == "builtins" else None
        return [name, *(_members(kind) for kind in thing.__mro__ if _is_users(kind))]
    if isinstance(thing, _NAMESPACES | string.Template):
        return [vars(thing)]
    if not _is_users(type(thing)):  # a static or class method, or a cache, wraps a function
        return [
            type(thing).__name__,
            getattr(thing, "__qualname__", None),
            getattr(thing, "__wrapped__", None),
        ]
    if hasattr(thing, "encode") and hasattr(thing, "decode") and not callable(thing):
        return [type(thing)]  # a tokenizer, which may fill caches as it is used
    return [type(thing), object.__getstate__(thing)]  # its attributes, and its slots


def _members(kind: type) -> dict[str, object]:
    """Returns a class's methods and constants, without what Python itself keeps there."""
    return {
        name: value
        for name, value in vars(kind).items()
        if isinstance(value, types.FunctionType) or not name.startswith(("__", "_abc_"))
    }


def _is_users(kind: type) -> bool:
    """Whether a class is neither Python's nor ours, whose objects hold locks and caches."""
    package = kind.__module__.partition(".")[0]
    return package == "__main__" or package not in (*sys.stdlib_module_names, "jaxlm_data")
