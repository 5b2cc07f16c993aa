"""YAML to plain data, safely, with the line of every key.

Scalars are read as their writer meant them: `1e-5` and `100_000` are numbers, `010` is ten, and
`no` is a word (a source may be Norwegian). PyYAML's own rules are YAML 1.1's, which say otherwise,
so it only parses. ruamel.yaml has 1.2's, but refuses `{path:[a, b]}`, and lets duplicate keys pass
beside a `<<`.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any, Self, TypeAlias

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from jaxlm_data.errors import DataError
from jaxlm_data.io.urls import redacted
from jaxlm_data.text.inputs.base import whole_text

_MAX_BYTES, _MAX_DEPTH = 1 << 20, 32
_MAX_VALUES = 200_000  # with aliases expanded
_LONG = 1 << 15  # characters, from which PyYAML's own parser takes a noticeable time
_UNQUOTED = "unquoted"
_TAGS = {_UNQUOTED, "tag:yaml.org,2002:str", "tag:yaml.org,2002:seq", "tag:yaml.org,2002:map"}
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_INT = re.compile(r"[-+]?\d(_?\d){0,30}")
_FLOAT = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?")

Place = tuple[str, ...]
Value: TypeAlias = "str | int | float | list[Value] | dict[str, Value] | None"


class Document:
    """A YAML file's `data`, the line of each key in it, and the `blanks`: keys with no value."""

    def __init__(self, path: str) -> None:
        self.path, self._values = path, 0
        self.lines: dict[Place, int] = {}
        self.blanks: list[Place] = []
        root = _compose(path)
        self.data = None if root is None else self._value(root, ())

    @contextlib.contextmanager
    def at(self, *place: str) -> Iterator[None]:
        """Gives any error its place in the file."""
        try:
            yield
        except (ValueError, TypeError) as error:
            kind = DataError if isinstance(error, DataError) else ValueError
            text = redacted(str(error))  # a URL may stand under any key, by a slip
            raise kind(f"{self.where(place)}: {text}") from error if text == str(error) else None

    def where(self, place: Place) -> str:
        """Returns "run.yaml:7: sources.web", by the nearest key that is in the file."""
        known = (self.lines.get(place[:n]) for n in range(len(place), 0, -1))
        line = next(filter(None, known), 1)
        return f"{self.path}:{line}: {redacted('.'.join(place))}" if place else f"{self.path}"

    def _value(self, node: Node, place: Place) -> Value:
        self._values += 1
        if self._values > _MAX_VALUES or len(place) > _MAX_DEPTH:
            raise ValueError(
                f"{self.path} has over {_MAX_VALUES} values or {_MAX_DEPTH} levels once its "
                "aliases are expanded. Remove the aliases that nest."
            )
        if node.tag not in _TAGS:
            raise ValueError(f"{self.where(place)}: tags such as {node.tag} are not allowed.")
        if isinstance(node, ScalarNode):
            return scalar(node.value) if node.tag == _UNQUOTED else node.value
        if isinstance(node, SequenceNode):
            return [self._value(item, (*place, str(i))) for i, item in enumerate(node.value)]
        return self._mapping(node, place, merges=0)

    def _mapping(self, node: Node, place: Place, merges: int) -> dict[str, Value]:
        self._values += 1
        if not isinstance(node, MappingNode) or merges > _MAX_DEPTH or self._values > _MAX_VALUES:
            raise ValueError(f"{self.where(place)}: << needs mappings, with few nested aliases.")
        own: dict[str, Value] = {}
        merged: dict[str, Value] = {}
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise ValueError(f"{self.where(place)}: a key must be a word or a number.")
            if key.value == "<<":
                for other in value.value if isinstance(value, SequenceNode) else [value]:
                    merged = self._mapping(other, place, merges + 1) | merged
                continue
            inner = (*place, key.value)
            self.lines[inner] = key.start_mark.line + 1
            if key.value in own:
                raise ValueError(f"{self.where(inner)}: duplicate key. Keep one.")
            if value.tag == _UNQUOTED and not value.value:
                self.blanks.append(inner)
            own[key.value] = self._value(value, inner)
        return merged | own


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


def _compose_quickly(text: str) -> Node | None:
    """Has libyaml parse. Its own composer is not used, since deep nesting would crash it."""
    loader, parser = _Loader(""), yaml.CBaseLoader(text)
    for method in ("check_event", "peek_event", "get_event"):
        setattr(loader, method, getattr(parser, method))
    return loader.get_single_node()


def _compose(path: str) -> Node | None:
    if os.path.isfile(path) and os.path.getsize(path) > _MAX_BYTES:
        raise ValueError(
            f"{path} is over {_MAX_BYTES} bytes. Use globs for long lists of files, and build a "
            "run with so many skips or stages in Python."
        )
    text = whole_text(path)
    if len(text) > _LONG and yaml.__with_libyaml__:
        with contextlib.suppress(yaml.YAMLError):  # it refuses a little more than PyYAML does
            return _compose_quickly(text)
    try:
        return yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        where = f"{path}:{error.problem_mark.line + 1}" if error.problem_mark else path
        problem = error.problem
    except yaml.YAMLError as error:
        where, problem = path, " ".join(str(error).split())
    raise ValueError(f"{where}: this is not valid YAML: {redacted(str(problem))}.")


class SpelledInt(int):
    """An integer that remembers its spelling, in case it is a name such as `00`."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def scalar(text: str) -> str | int | float | None:
    """Reads unquoted text."""
    if _INT.fullmatch(text):
        return SpelledInt(text)
    if _FLOAT.fullmatch(text):
        return float(text.replace("_", ""))
    return _WORDS.get(text.lower(), text)
