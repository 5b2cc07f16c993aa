"""What tells a user's code from an edited copy, and is the same in every process."""

import argparse
import collections
import contextlib
import dataclasses
import datetime
import enum
import functools
import hashlib
import numbers
import operator
import os
import re
import string
import sys
import types
from collections.abc import Iterator, Mapping

import numpy as np

from jaxlm_data import cache

_DEEPEST = 16  # levels of objects within objects
_MOST_ITEMS = 10_000  # of a collection that is a setting, and not data
_NAMESPACES = types.SimpleNamespace | argparse.Namespace
_PLAIN = str | bytes | int | float
_KNOWN_BY_REPR = (
    *(str, bytes, bytearray, numbers.Number, np.generic, np.dtype, enum.Enum, os.PathLike),
    *(range, slice, datetime.date, datetime.timedelta, operator.itemgetter, operator.attrgetter),
)


def outline(fn: object) -> object:
    """Returns a function's own code and plain arguments, as `job.json` has always known it."""
    if isinstance(fn, functools.partial):
        return [outline(part) for part in (fn.func, fn.args, sorted(fn.keywords.items()))]
    if isinstance(fn, types.FunctionType):
        return [outline(fn.__code__), outline(fn.__defaults__)]
    if isinstance(fn, types.CodeType):
        return [fn.co_code.hex(), fn.co_names, outline(fn.co_consts)]
    if isinstance(fn, tuple | list):
        return [outline(item) for item in fn]
    return repr(fn) if isinstance(fn, _PLAIN) else type(fn).__name__


def code_digest(*things: object) -> str:
    """Hashes functions, classes and objects, with their arguments, methods and attributes.

    Globals and closures are left out, since they often hold counters and open files.
    """
    return _mark(things, {}, 0)


def surroundings_digest(*things: object) -> str:
    """Hashes the settings in the closures and globals that some code uses.

    They may also be counters and flags, so this decides only where the code's output cannot.
    """
    seen: dict[int, tuple[object, str]] = {}
    _mark(things, seen, 0)
    waiting = [thing for thing, _ in seen.values() if isinstance(thing, types.FunctionType)]
    modules, marks = {function.__module__ for function in waiting}, []
    for function in waiting:  # which grows by the helpers that each calls
        for value in _used_by(function):
            if isinstance(value, types.FunctionType):
                if value.__module__ in modules and value not in waiting:
                    waiting.append(value)
                    marks.append(_mark(value, seen, 0))
            elif _is_setting(value):
                marks.append(_mark(value, seen, 0))
    return cache.digest(marks)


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


def _mark(thing: object, seen: dict[int, tuple[object, str]], depth: int) -> str:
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
            marks = [_mark(part, seen, depth + 1) for part in _parts(thing)]
            is_unordered = isinstance(thing, set | frozenset | Mapping)
            seen[id(thing)] = thing, cache.digest(sorted(marks) if is_unordered else marks)
    return seen[id(thing)][1]


def _parts(thing: object) -> list[object]:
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
