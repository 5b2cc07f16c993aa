"""Reads a YAML file as plain data, and gives an error the line of the key that it is about.

Scalars are read as their writer meant them: `1e-5` and `100_000` are numbers, `010` is ten, and
`no` is a word (a source may be Norwegian). PyYAML's own rules are YAML 1.1's, which say otherwise,
so it only parses. ruamel.yaml has 1.2's, but refuses `{path:[a, b]}`, and lets duplicate keys pass
beside a `<<`.

A few lines of aliases can stand for gigabytes. So the limits apply to the file as it is once they
are expanded, and the code that reads the data needs no limits of its own.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any, Self, TypeAlias

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from jaxlm_data.errors import DataError
from jaxlm_data.io.urls import redact
from jaxlm_data.text.inputs.base import whole_text

Place = tuple[str, ...]  # the keys that lead to a value, such as ("sources", "web", "path")
Value: TypeAlias = "str | int | float | list[Value] | dict[str, Value] | None"

_MAX_BYTES, _MAX_DEPTH = 1 << 20, 32
_MAX_VALUES = 200_000
_MAX_CHARACTERS = 1 << 25  # of all the values, each with the keys that lead to it
_LONG = 1 << 15  # characters, from which PyYAML's own parser takes a noticeable time
_UNQUOTED = "unquoted"
_TAGS = {_UNQUOTED, "tag:yaml.org,2002:str", "tag:yaml.org,2002:seq", "tag:yaml.org,2002:map"}
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_INT = re.compile(r"[-+]?\d(_?\d){0,30}")
_FLOAT = re.compile(r"[-+]?(\d[\d_]*(\.[\d_]*)?|\.\d[\d_]*)([eE][-+]?\d+)?")


class Refusal(Exception):
    """An error at a place in the file. `Document.locating` turns it into the one that users see.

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


class Document:
    """A YAML file.

    Attributes:
        data: Its lists, dicts and scalars. Every key is a string.
        blanks: The keys that have nothing after their colon.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.blanks: list[Place] = []
        self._lines: dict[Place, int] = {}
        self._values = self._characters = 0
        root = _compose(_read_text(path), path)
        with self.locating():
            self.data = None if root is None else self._convert(root, ())

    @contextlib.contextmanager
    def locating(self) -> Iterator[None]:
        """Turns a `Refusal` into an error that begins as "run.yaml:7: sources.web: " does."""
        try:
            yield
        except Refusal as refusal:
            kind = DataError if isinstance(refusal.__cause__, DataError) else ValueError
            reason = redact(refusal.reason)  # a URL may stand under any key, by a slip
            cause = refusal.__cause__ if reason == refusal.reason else None
            raise kind(f"{self._where(refusal.place)}: {reason}") from cause

    def _where(self, place: Place) -> str:
        """The line is that of the nearest key that is in the file."""
        known = (self._lines.get(place[:n]) for n in range(len(place), 0, -1))
        line = next(filter(None, known), 1)
        return f"{self.path}:{line}: {redact('.'.join(place))}" if place else self.path

    def _count(self, node: Node, place: Place, merges: int) -> None:
        self._values += 1
        self._characters += sum(map(len, place)) + len(node.value)
        if (
            self._values > _MAX_VALUES
            or self._characters > _MAX_CHARACTERS
            or max(len(place), merges) > _MAX_DEPTH
        ):
            raise ValueError(
                f"{self.path} has over {_MAX_VALUES:,} values, {_MAX_CHARACTERS:,} characters or "
                f"{_MAX_DEPTH} levels once its aliases are expanded. Remove the aliases that nest, "
                "and any very long names."
            )

    def _convert(self, node: Node, place: Place) -> Value:
        if node.tag not in _TAGS:
            raise Refusal(place, f"tags such as {node.tag} are not allowed.")
        if isinstance(node, MappingNode):
            return self._convert_mapping(node, place, merges=0)
        self._count(node, place, merges=0)
        if isinstance(node, SequenceNode):
            return [self._convert(item, (*place, str(i))) for i, item in enumerate(node.value)]
        return parse_scalar(node.value) if node.tag == _UNQUOTED else node.value

    def _convert_mapping(self, node: Node, place: Place, merges: int) -> dict[str, Value]:
        """`merges` counts the `<<` that have led here."""
        self._count(node, place, merges)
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
