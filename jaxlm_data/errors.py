"""The library's exceptions, and the argument checks that every layer shares."""

import importlib
import operator
from collections.abc import Iterable
from types import ModuleType
from typing import Any

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


class DataError(ValueError):
    """A file is missing, damaged, or not what it should be."""


class NotACorpus(DataError):
    """The files hold ready-made rows."""


class ResumeError(ValueError):
    """A saved state does not continue exactly with this pipeline."""


def integer(name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int:
    """Returns `value` as a plain int, or raises an error that names the argument."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, but is {value!r}.")
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, but is {number}.")
    if number > most:
        raise ValueError(f"{name} must be at most {most}, but is {number}.")
    return number


def token_id(name: str, value: Any) -> int:
    return integer(name, value, INT32_MIN, INT32_MAX)


def token_ids(name: str, values: Any) -> tuple[int, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a sequence of ids such as (1,), but is {values!r}.")
    return tuple(token_id(f"each id in {name}", value) for value in values)


def share(name: str, value: Any) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must lie between 0 and 1, but is {value!r}.")
    return float(value)


def one_of(name: str, value: Any, *choices: Any) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def install_hint(extra: str) -> str:
    return f"Install the '{extra}' extra: pip install '.[{extra}]' in the jaxlm_data checkout."


def optional(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports a module that comes with an extra, or says what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {module}. {install_hint(extra)}") from error
