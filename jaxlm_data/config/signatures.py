"""Makes a config's keys from Python signatures, so that an option is stated only once.

An argument's annotation says how its value may be spelled: `1e5` is an `int`, `no` is a `bool`, and
`00` is a `str`. Defaults and ranges are left to the function. A key that is left out is not passed,
and when the function refuses a value, its error is moved to the line of that key.
"""

import dataclasses
import functools
import inspect
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any, Generic, Literal, TypeVar

import pydantic
from pydantic import BeforeValidator

from jaxlm_data.config.yaml import Place, Refusal, SpelledInt
from jaxlm_data.rows.span_rows import SpanRows

_YES_NO = {"yes": True, "on": True, "no": False, "off": False}


def as_whole_number(value: object) -> object:
    """Lets `1e5` stand for an integer."""
    if isinstance(value, SpelledInt) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    return value


def _as_flag(value: object) -> object:
    return _YES_NO.get(value.lower(), value) if isinstance(value, str) else value


def _as_word(value: object) -> object:
    return value.spelling if isinstance(value, SpelledInt) else value


Int = Annotated[int, BeforeValidator(as_whole_number)]
Flag = Annotated[bool, BeforeValidator(_as_flag)]
Word = Annotated[str, BeforeValidator(_as_word)]
Words = Annotated[list[Word], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]

_SCALARS: dict[object, object] = {int: Int, float: float, bool: Flag, str: Word}


def _config_type(annotation: Any) -> Any:
    """Returns the type of a key. It is `Any` where only the function can judge the value."""
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        choices = [_config_type(each) for each in members if each is not types.NoneType]
        if choices == [Word, list[Word]]:
            return Words
        return choices[0] if len(choices) == 1 else Any
    if origin in (list, Sequence, Collection, Iterable):
        item = _config_type(members[0])
        return types.GenericAlias(list, item | None if _allows_none(members[0]) else item)
    if origin in (dict, Mapping) and members[0] is str:
        return types.GenericAlias(dict, (str, _config_type(members[1])))
    return annotation if origin is Literal else _SCALARS.get(annotation, Any)


def _allows_none(annotation: Any) -> bool:
    return types.NoneType in typing.get_args(annotation)


class UnknownKey(ValueError):
    """A key that a section's `model` lacks. pydantic's own error would not say which model."""

    def __init__(self, key: str, model: type["Section"]) -> None:
        self.key, self.model = key, model


class Section(pydantic.BaseModel):
    """A mapping in the file. A key that is left out is None."""

    model_config = pydantic.ConfigDict(strict=True, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: object) -> object:
        known = cls.model_fields
        for key in data if isinstance(data, dict) else ():
            if key not in known:
                raise UnknownKey(key, cls)
        return data

    @property
    def stated(self) -> set[str]:
        """The keys that the file sets. A null takes back one that an alias has brought."""
        return {key for key in self.model_fields_set if self.get(key) is not None}

    def get(self, key: str) -> Any:
        """Returns a key's value, or None if the file does not set it or this section lacks it."""
        return vars(self).get(key)

    def given(self, *keys: str) -> dict[str, Any]:
        """Returns those of the keys that the file sets."""
        return {key: self.get(key) for key in keys if self.get(key) is not None}


S = TypeVar("S", bound=Section)
T = TypeVar("T")


def extend(name: str, bases: tuple[type[S], ...], keys: Mapping[str, Any]) -> type[S]:
    """Makes a section with more keys, given by name and type. Those of `bases` keep their types."""
    declared = {key for base in bases for key in base.model_fields}
    fields: dict[str, Any] = {
        key: kind if isinstance(kind, tuple) else (kind | None, None)
        for key, kind in keys.items()
        if key not in declared
    }
    return pydantic.create_model(name, __base__=bases, **fields)


@dataclasses.dataclass(frozen=True)
class Signature(Generic[T]):
    """A function or a class whose arguments are keys of a config.

    Attributes:
        inputs: How many of its first arguments are no keys, such as the corpus of `Windows`.
        but: Its other arguments that are no keys, or not under that name.
        renamed: (argument, key) for each argument whose own name means something else in a config.
    """

    function: Callable[..., T]
    inputs: int = 1
    but: tuple[str, ...] = ()
    renamed: tuple[tuple[str, str], ...] = ()

    @functools.cached_property
    def keys(self) -> dict[str, inspect.Parameter]:
        return self._parameters(eval_str=False)

    @property
    def required(self) -> list[str]:
        return [key for key, each in self.keys.items() if each.default is each.empty]

    def types(self) -> dict[str, Any]:
        parameters = self._parameters(eval_str=True)
        return {key: _config_type(each.annotation) for key, each in parameters.items()}

    def add_keys(self, section: type[S]) -> type[S]:
        """Gives a section the keys that it does not declare itself. This is a class decorator."""
        needed = set(self.required) - {"seed"}  # which the run gives
        keys = {key: (kind, ...) if key in needed else kind for key, kind in self.types().items()}
        return extend(section.__name__, (section,), keys)

    def call(self, section: Section, place: Place, /, *inputs: Any, **others: Any) -> T:
        """Calls it with the keys of the section at `place`, or with `others` instead of those."""
        given = section.given(*self.keys)
        arguments = {self.keys[key].name: value for key, value in given.items()}
        try:
            return self.function(*inputs, **arguments | others)
        except (ValueError, TypeError) as error:
            # `checks` words its errors as "overlap must be…" or "each id in prefix must be…".
            key = str(error).partition(" must ")[0].rpartition(" ")[2]
            if key not in given:
                raise
            raise Refusal((*place, key), str(error)) from error

    def _parameters(self, eval_str: bool) -> dict[str, inspect.Parameter]:
        parameters = inspect.signature(self.function, eval_str=eval_str).parameters.values()
        found = {
            each.name: each
            for i, each in enumerate(parameters)
            if each.kind is each.KEYWORD_ONLY
            or (each.kind is each.POSITIONAL_OR_KEYWORD and i >= self.inputs)
        }
        kind, passes_on = self.function, any(each.kind is each.VAR_KEYWORD for each in parameters)
        if passes_on and isinstance(kind, type) and issubclass(kind, SpanRows):
            found = Signature(kind.__mro__[1], self.inputs)._parameters(eval_str) | found
        keys = dict(self.renamed)
        return {keys.get(name, name): each for name, each in found.items() if name not in self.but}
