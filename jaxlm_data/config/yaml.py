"""Reads a YAML file or a mapping as plain data, and gives an error the line of its key.

Scalars are read as their writer meant them: `1e-5` and `100_000` are numbers, `010` is ten, and
`no` is a word (a source may be Norwegian). PyYAML's own rules are YAML 1.1's, which say otherwise,
so it only parses. ruamel.yaml has 1.2's, but refuses `{path:[a, b]}`, and lets duplicate keys pass
beside a `<<`.

A few lines of aliases can stand for gigabytes. So the limits apply to the file as it is once they
are expanded, and the code that reads the data needs no limits of its own.
"""

import contextlib
import enum
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from jaxlm_data.errors import DataError, ResumeError
from jaxlm_data.io.finding import folder_of
from jaxlm_data.text.inputs.base import whole_text
from jaxlm_data.urls import public_name, redact

Place = tuple[str, ...]  # the keys that lead to a value, such as ("sources", "web", "path")
Value: TypeAlias = "str | int | float | list[Value] | dict[str, Value] | None"

_MAX_BYTES, _MAX_DEPTH = 1 << 20, 32
_MAX_VALUES = 200_000
_MAX_CHARACTERS = 1 << 25  # of all the values, each with the keys that lead to it
_LONG = 1 << 15  # characters, from which PyYAML's own parser takes a noticeable time
_UNQUOTED, _MAPPING = "unquoted", "<mapping>"
_TAGS = {_UNQUOTED, "tag:yaml.org,2002:str", "tag:yaml.org,2002:seq", "tag:yaml.org,2002:map"}
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_INT = re.compile(r"[-+]?\d(_?\d){0,30}")
_FLOAT = re.compile(r"[-+]?(\d[\d_]*(\.[\d_]*)?|\.\d[\d_]*)([eE][-+]?\d+)?")


class Refusal(Exception):
    """An error at a place in the file. `locating` turns it into the one that users see.

    It is no `ValueError`, so that it passes through each `at` around the one that raised it.
    """

    def __init__(self, place: Place, reason: str) -> None:
        super().__init__(place, reason)
        self.place, self.reason = place, reason


@contextlib.contextmanager
def at(*place: str) -> Iterator[None]:
    """Blames a place in the file for any error that has none yet."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise Refusal(place, str(error)) from error


@contextlib.contextmanager
def locating(explain: Callable[[Place, str], str]) -> Iterator[None]:
    """Turns a `Refusal` into an error, whose message `explain` makes of its place and reason."""
    try:
        yield
    except Refusal as refusal:
        kind = next(
            (k for k in (DataError, ResumeError) if isinstance(refusal.__cause__, k)), ValueError
        )
        reason = redact(refusal.reason)  # a URL may stand under any key, by a slip
        cause = refusal.__cause__ if reason == refusal.reason else None
        raise kind(explain(refusal.place, reason)) from cause


class Tally:
    """Counts what has been read of a config, and refuses it once that is too much."""

    def __init__(self) -> None:
        self._values = self._characters = 0

    def add(self, name: str, place: Place, characters: int, merges: int = 0) -> None:
        self._values += 1
        self._characters += sum(map(len, place)) + characters
        if (
            self._values > _MAX_VALUES
            or self._characters > _MAX_CHARACTERS
            or max(len(place), merges) > _MAX_DEPTH
        ):
            raise ValueError(
                f"{name} has over {_MAX_VALUES:,} values, {_MAX_CHARACTERS:,} characters or "
                f"{_MAX_DEPTH} levels once its aliases are expanded. Remove the aliases that nest, "
                "and any very long names."
            )


class Document:
    """A YAML file, or a mapping in place of one.

    Attributes:
        name: What errors call it.
        folder: Where its relative paths begin.
        data: Its lists, dicts and scalars. Every key is a string.
        blanks: The keys that have nothing after their colon.
    """

    def __init__(self, given: str | Mapping[Any, Any], tally: Tally | None = None) -> None:
        self.blanks: list[Place] = []
        self._lines: dict[Place, int] = {}
        self._tally = tally or Tally()
        with locating(self.explain):
            if isinstance(given, str):
                self.name, self.folder = public_name(given), folder_of(given)
                root = _compose(_read_text(given), self.name)
                self.data = None if root is None else self._convert(root, ())
            else:
                self.name, self.folder = _MAPPING, os.getcwd()
                self.data = self._copy(given, ())

    def explain(self, place: Place, reason: str) -> str:
        """Returns a message that begins as "run.yaml:7: sources.web: " does."""
        keys = f"{redact('.'.join(place))}: " if place else ""
        return f"{self.where(place)}: {keys}{reason}"

    def where(self, place: Place) -> str:
        """The line is that of the nearest key that is in the file."""
        known = (self._lines.get(place[:n]) for n in range(len(place), 0, -1))
        line = next(filter(None, known), 1)
        return f"{self.name}:{line}" if place and self.name != _MAPPING else self.name

    def _copy(self, value: Any, place: Place) -> Value:
        """Returns what a file with the same keys would give."""
        value = _as_builtin(value, place)
        self._tally.add(self.name, place, len(value) if isinstance(value, str) else 1)
        if value is None or isinstance(value, str | int | float):
            return value
        if not isinstance(value, Mapping | Sequence) or isinstance(value, bytes):
            raise Refusal(
                place,
                "it must be a mapping, a list, a string, a path or a number, but is a "
                f"{type(value).__name__}.",
            )
        copied: dict[str, Value] = {}
        for key in value if isinstance(value, Mapping) else range(len(value)):
            name = _as_builtin(key, place)
            if isinstance(name, bool) or not isinstance(name, str | int | float):
                raise Refusal(place, f"a key must be a word or a number, but one is {key!r:.60}.")
            inner = (*place, str(name))
            if inner[-1] in copied:
                raise Refusal(inner, "duplicate key. Keep one.")
            try:
                item = value[key]
            except Exception as error:  # OmegaConf works a value out only now, with its own errors
                raise Refusal(inner, f"it has no value: {error}") from error
            copied[inner[-1]] = self._copy(item, inner)
        return copied if isinstance(value, Mapping) else list(copied.values())

    def _convert(self, node: Node, place: Place) -> Value:
        if node.tag not in _TAGS:
            raise Refusal(place, f"tags such as {node.tag} are not allowed.")
        if isinstance(node, MappingNode):
            return self._convert_mapping(node, place, merges=0)
        self._tally.add(self.name, place, len(node.value))
        if isinstance(node, SequenceNode):
            return [self._convert(item, (*place, str(i))) for i, item in enumerate(node.value)]
        return parse_scalar(node.value) if node.tag == _UNQUOTED else node.value

    def _convert_mapping(self, node: Node, place: Place, merges: int) -> dict[str, Value]:
        """`merges` counts the `<<` that have led here."""
        self._tally.add(self.name, place, len(node.value), merges)
        if not isinstance(node, MappingNode):
            raise Refusal(place, "<< needs a mapping, or a list of mappings.")
        own: dict[str, Value] = {}
        mappings = [own]  # the first one that has a key decides its value
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise Refusal(place, "a key must be a word or a number.")
            if key.value == "<<":
                others = value.value if isinstance(value, SequenceNode) else [value]
                mappings += [self._convert_mapping(other, place, merges + 1) for other in others]
                continue
            inner = (*place, key.value)
            self._lines[inner] = key.start_mark.line + 1
            if key.value in own:
                raise Refusal(inner, "duplicate key. Keep one.")
            if value.tag == _UNQUOTED and not value.value:
                self.blanks.append(inner)
            own[key.value] = self._convert(value, inner)
        return {key: value for each in reversed(mappings) for key, value in each.items()}


class SpelledInt(int):
    """An integer that remembers its spelling, in case it is a name such as `00`."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def parse_scalar(text: str) -> str | int | float | None:
    """Reads unquoted text."""
    if _INT.fullmatch(text):
        return SpelledInt(text)
    if _FLOAT.fullmatch(text):
        return float(text.replace("_", ""))
    return _WORDS.get(text.lower(), text)


def _as_builtin(value: Any, place: Place) -> Any:
    """Takes the types in which Python code would give an argument."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, np.floating):
        return float(str(value))  # so that a float32 of 0.1 is 0.1
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not value.ndim):
        return value.item()
    if isinstance(value, np.ndarray):
        return list(value[: _MAX_VALUES + 1])  # a longer one is refused all the same
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.number)):
        return str(np.dtype(value))
    if isinstance(value, range) and place[:1] == ("skip",):
        if value.step != 1 or len(place) != 2:
            raise Refusal(place, "skip must be a list of range(start, stop), or of such pairs.")
        return [value.start, value.stop]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _read_text(path: str) -> str:
    if os.path.isfile(path) and os.path.getsize(path) > _MAX_BYTES:
        raise ValueError(
            f"{path} is over {_MAX_BYTES} bytes. Use globs for long lists of files, and build a "
            "run with so many skips or stages in Python."
        )
    return whole_text(path, most_bytes=_MAX_BYTES)  # a pipe has no size to ask for


def _compose(text: str, path: str) -> Node | None:
    if len(text) > _LONG and yaml.__with_libyaml__:
        with contextlib.suppress(yaml.YAMLError):  # it refuses a little more than PyYAML does
            return _compose_with_libyaml(text)
    try:
        return yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        where = f"{path}:{error.problem_mark.line + 1}" if error.problem_mark else path
        problem = error.problem
    except yaml.YAMLError as error:
        where, problem = path, " ".join(str(error).split())
    raise ValueError(f"{where}: this is not valid YAML: {redact(str(problem))}.")


def _compose_with_libyaml(text: str) -> Node | None:
    """Has libyaml parse. Its own composer is not used, since deep nesting would crash it."""
    loader, parser = _Loader(""), yaml.CBaseLoader(text)
    for method in ("check_event", "peek_event", "get_event"):
        setattr(loader, method, getattr(parser, method))
    return loader.get_single_node()


class _Loader(yaml.BaseLoader):
    """Builds only a tree of nodes, of bounded depth, and marks the unquoted scalars."""

    _depth = 0

    def resolve(self, kind: type[Node], value: str | None, implicit: tuple[bool, bool]) -> str:
        if kind is ScalarNode and implicit[0]:
            return _UNQUOTED
        return super().resolve(kind, value, implicit)

    def compose_node(self, parent: Node | None, index: Any) -> Node:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise yaml.YAMLError(f"it nests over {_MAX_DEPTH} levels deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node
