"""YAML to plain data, safely, with the line of every key.

Scalars are read as their writer meant them: `1e-5` and `100_000` are numbers, `010` is ten, and
`no` is a word (a source may be Norwegian).
"""

import os
import re
from typing import Any

import yaml

from jaxlm_data.text.inputs import whole_text

_LARGEST, _MOST_VALUES, _DEEPEST = 1 << 20, 200_000, 32  # bytes; values, with aliases; levels
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_WHOLE = re.compile(r"[-+]?\d(_?\d){0,30}")
_FLOAT = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?")

Place = tuple[str, ...]


class Document:
    def __init__(self, path: str) -> None:
        self.path, self._values = path, 0
        self.lines: dict[Place, int] = {}
        if os.path.isfile(path) and os.path.getsize(path) > _LARGEST:
            raise ValueError(f"{path} is over {_LARGEST} bytes. Use globs for long lists of files.")
        try:
            root = yaml.compose(whole_text(path), _Loader)
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            problem = getattr(error, "problem", None) or " ".join(str(error).split())
            line = f":{mark.line + 1}" if mark else ""
            raise ValueError(f"{path}{line}: this is not valid YAML: {problem}.") from None
        self.data = None if root is None else self._plain(root, ())

    def where(self, place: Place) -> str:
        """Returns "run.yaml:7: sources.web", by the nearest key that is in the file."""
        known = (self.lines.get(place[:n]) for n in range(len(place), 0, -1))
        line = next(filter(None, known), 1)
        return f"{self.path}:{line}: {'.'.join(place)}" if place else f"{self.path}"

    def _plain(self, node: yaml.Node, place: Place) -> Any:
        self._values += 1
        if self._values > _MOST_VALUES or len(place) > _DEEPEST:
            raise ValueError(
                f"{self.path} has over {_MOST_VALUES} values or {_DEEPEST} levels once its aliases "
                "are expanded. Remove the aliases that nest."
            )
        if node.tag not in (
            _Loader.PLAIN,
            *(f"tag:yaml.org,2002:{n}" for n in ("str", "seq", "map")),
        ):
            raise ValueError(f"{self.where(place)}: tags such as {node.tag} are not allowed.")
        if isinstance(node, yaml.ScalarNode):
            return _scalar(node.value) if node.tag == _Loader.PLAIN else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self._plain(item, (*place, str(i))) for i, item in enumerate(node.value)]
        return self._mapping(node, place, 0)

    def _mapping(self, node: yaml.Node, place: Place, merges: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        self._values += 1
        if (
            not isinstance(node, yaml.MappingNode)
            or merges > _DEEPEST
            or self._values > _MOST_VALUES
        ):
            raise ValueError(f"{self.where(place)}: << needs mappings, with few nested aliases.")
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"{self.where(place)}: a key must be a word or a number.")
            if key.value == "<<":
                for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._mapping(other, place, merges + 1) | merged
                continue
            self.lines[(*place, key.value)] = key.start_mark.line + 1
            if key.value in own:
                raise ValueError(f"{self.where((*place, key.value))}: duplicate key. Keep one.")
            own[key.value] = self._plain(value, (*place, key.value))
        return merged | own


class _Loader(yaml.BaseLoader):
    """Builds only a tree of nodes, of bounded depth, and marks the unquoted scalars."""

    PLAIN = "plain"
    _depth = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0]:
            return self.PLAIN
        return super().resolve(kind, value, implicit)

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > _DEEPEST:
            raise yaml.YAMLError(f"it nests over {_DEEPEST} levels deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


class Whole(int):
    """An integer that remembers its spelling, in case it is a name such as `00`."""

    def __init__(self, text: str) -> None:
        self.text = text


def _scalar(text: str) -> Any:
    if _WHOLE.fullmatch(text):
        return Whole(text)
    if _FLOAT.fullmatch(text):
        return float(text.replace("_", ""))
    return _WORDS.get(text.lower(), text)


def whole_number(value: Any) -> Any:
    """Lets `1e5` stand for an integer."""
    is_whole = isinstance(value, Whole) or (isinstance(value, float) and value.is_integer())
    return int(value) if is_whole else value


def by_step(value: Any) -> Any:
    """Reads a mapping's keys as steps, where `1000` and `1_000` are the same."""
    if not isinstance(value, dict):
        return value
    steps = {whole_number(_scalar(key)): item for key, item in value.items()}
    if len(steps) < len(value):
        raise ValueError("duplicate key: one step is given twice")
    return steps
