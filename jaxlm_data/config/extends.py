"""Merges a config with those that it extends, and remembers which of them gave each key.

The merge is of plain data, before any key is checked, so a base need not be a whole run. Mappings
merge key by key, anything else replaces, and null takes away. The hard part is what a change leaves
behind: a stage that weighs a retired source, or the `overlap` of windows that are now packed. Those
go with it. Any other key stays, and is honoured or refused like the config's own.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxlm_data.checks import suggestion
from jaxlm_data.config import schema
from jaxlm_data.config.yaml import Document, Place, Refusal, Tally, at, locating
from jaxlm_data.io.finding import resolve_path

_MAX_CHAIN = 100  # configs
_MAX_NESTING = 32  # more levels of mixtures than a config can hold
_OF_SOURCES = ("sources", "evals", "sides")  # each holds sources by name
_OF_STAGES = ("stages", "stages_by_row")
_SCHEDULES = ("batch_size", "piece_length")
_ABSENT = object()

Keys = dict[str, Any]


class Chain:
    """A config, with all that it extends.

    Attributes:
        documents: Each config, after the one that it extends.
        data: Their merged keys.
        retired: The paths of the sources that a null has taken away, such as "web/de".
    """

    def __init__(self, given: str | Mapping[Any, Any]) -> None:
        self.documents = _read_chain(given)
        first, *later = self.documents
        self.data: Any = first.data
        # Hydra and the like have merged their layers already, and leave a retired source as null.
        if nulls := _nulls(first.data):
            self.data = _merge(first.data, nulls)
        for document in later:
            with locating(document.explain):
                self.data = _merge(self.data, document.data)
        retired = {path for each in self.documents for path in _retired_by(each.data)}
        self.retired = retired - dict(_sources_within(self.data)).keys()

    def locating(self) -> contextlib.AbstractContextManager[None]:
        return locating(self._explain)

    def folder_of(self, *place: str) -> str:
        """Returns the folder of the config that gave a key."""
        return self.documents[self._givers(place)[0]].folder

    def resolve(self, path: str, *place: str) -> str:
        """Takes the path that stands at a place from the folder of the config that wrote it."""
        with at(*place):
            return resolve_path(path, self.folder_of(*place))

    def resolver(self, *place: str) -> Callable[..., str]:
        """Returns `resolve` for the keys within a place."""
        return lambda path, *keys: self.resolve(path, *place, *keys)

    def predates(self, key: str, *other: str) -> bool:
        """Whether a key at the top was inherited by the config that last changed another key."""
        has_both = key in self.data and _value_at(self.data, other) is not _ABSENT
        return has_both and self._givers((key,))[0] < self._givers(other)[0]

    def _givers(self, place: Place) -> list[int]:
        """Returns which documents made the value at a place, or the nearest to it, latest first."""
        for depth in range(len(place), 0, -1):
            if _value_at(self.data, place[:depth]) is _ABSENT:
                continue
            givers: list[int] = []
            for i in reversed(range(len(self.documents))):
                value = _value_at(self.documents[i].data, place[:depth])
                if value is None and givers:
                    break
                if value is not _ABSENT:
                    givers.append(i)
                    if not isinstance(value, dict):
                        break
            if givers:
                return givers
        return [len(self.documents) - 1]

    def _explain(self, place: Place, reason: str) -> str:
        giver, *earlier = (self.documents[i] for i in self._givers(place))
        if earlier:
            reason += (
                f" This key is merged with {', '.join(each.where(place) for each in earlier)}."
            )
        elif giver is not (last := self.documents[-1]):
            reason += f" {last.name} inherits this key, and can replace it or set it to null."
        return giver.explain(place, reason)


def _read_chain(given: str | Mapping[Any, Any]) -> list[Document]:
    tally = Tally()  # one for all, so that the limits hold for the merged config
    documents = [Document(given, tally)]
    files = [_identity(given)] if isinstance(given, str) else []
    while isinstance((child := documents[-1]).data, dict):
        if (name := child.data.get("extends")) is None:
            break
        with locating(child.explain), at("extends"):
            if not isinstance(name, str) or not name:
                raise ValueError("it must be the path of one file, which may extend another.")
            if "://" not in (path := resolve_path(name, child.folder)):
                folder, file = os.path.split(path)
                path = os.path.join(os.path.realpath(folder), file)  # ".." may follow a link
            if _identity(path) in files:
                raise ValueError(f"{path} would extend itself. Take this key out of one file.")
            if len(documents) == _MAX_CHAIN:
                raise ValueError(f"a chain may have {_MAX_CHAIN} configs at most. Merge some.")
            files.append(_identity(path))
            documents.append(Document(path, tally))
            if not isinstance(documents[-1].data, dict):
                raise ValueError(f"{path} is no config, since it is not a mapping of keys.")
    return documents[::-1]


def _identity(path: str) -> str:
    return path if "://" in path else os.path.realpath(path)


def _value_at(data: Any, place: Place) -> Any:
    for key in place:
        if not isinstance(data, dict) or key not in data:
            return _ABSENT
        data = data[key]
    return data


def _mapping_at(data: Any, key: str) -> Keys:
    """Gives none for a value of another type, which is left for the schema to refuse."""
    value = _value_at(data, (key,))
    return value if isinstance(value, dict) else {}


def _is_section(place: Place) -> bool:
    """Whether a place is the top, or a source at any depth."""
    return len(place) % 2 == 0 and all(key in _OF_SOURCES for key in place[::2])


def _merge(old: Any, new: Any, place: Place = ()) -> Any:
    if not isinstance(new, dict) or place[-2:] == ("megatron", "data_path"):  # which needs nulls
        return new
    if len(place) == 1 and place[0] in _SCHEDULES and not isinstance(old, dict | None):
        old = {"0": old}
    if not isinstance(old, dict):
        return new
    if old and not new:
        raise Refusal(
            place,
            "this key has no effect, since mappings merge. Leave it out, or to take away what it "
            "inherits, write null.",
        )
    if len(place) > 1 and place[-2] in _OF_STAGES and _is_section(place[:-2]):
        old, new = _in_long_form(old), _in_long_form(new)
    kept = _without_outdated(old, new, is_top=not place) if _is_section(place) else dict(old)
    holds_names = bool(place) and place[-1] in (*_OF_SOURCES, *_OF_STAGES, *_SCHEDULES, "exclude")
    for key, value in new.items():
        if value is None and key in old:
            kept.pop(key, None)
        elif value is None and holds_names and _is_section(place[:-1]):
            hint = suggestion(key, old) or " Leave it out."
            raise Refusal((*place, key), f"there is no such key to take away.{hint}")
        else:
            kept[key] = _merge(kept.get(key), value, (*place, key))
    return kept


def _in_long_form(stage: Keys) -> Keys:
    """A stage may be written as just its weights, or to change an inherited one, just its ramp."""
    is_long = isinstance(stage.get("weights"), dict) or stage.keys() == {"ramp"}
    return stage if is_long else {"weights": stage}


def _without_outdated(old: Keys, new: Keys, is_top: bool) -> Keys:
    """Returns the keys of the run or of a source, less those that its new keys put out of date."""
    given = {key for key, value in new.items() if value is not None}
    if is_top:
        outdated = {"steps", "tokens"} if given & {"steps", "tokens"} else set()
    else:
        outdated = schema.keys_of_former_kind(old, new)
    if (_mapping_at(new, "weights").keys() - _mapping_at(old, "weights").keys()) - {"rows"}:
        outdated.add("weights")  # it is another rule
    kept = {key: value for key, value in old.items() if key not in outdated}
    if "weights" in given and (sources := _mapping_at(kept, "sources")):
        kept["sources"] = {name: _without(each, {"weight"}) for name, each in sources.items()}
    if exclude := _mapping_at(kept, "exclude"):
        kept["exclude"] = {step: _with_source(each, old) for step, each in exclude.items()}
    return _without_sources(kept, set(_retired_by(new)))


def _with_source(excluded: Any, run: Keys) -> Any:
    """Bare numbers are documents of a run's only source, whatever sources it has later."""
    items = excluded if isinstance(excluded, list) else [excluded]
    if not all(isinstance(item, int) for item in items):
        return excluded
    leaves = [path for path, each in _sources_within(run) if not _mapping_at(each, "sources")]
    return {leaves[0]: excluded} if len(leaves) == 1 else excluded


def _without_sources(blend: Keys, retired: set[str]) -> Keys:
    """Leaves out what a mixture's keys say of some sources, and each stage that says no more."""
    if not retired:
        return blend
    kept = dict(blend)
    for key in _OF_STAGES:
        if stages := _mapping_at(blend, key):
            rest = {start: _stage_without(stage, retired) for start, stage in stages.items()}
            kept[key] = {start: stage for start, stage in rest.items() if stage is not _ABSENT}
    if exclude := _mapping_at(blend, "exclude"):
        kept["exclude"] = {step: _without(each, retired) for step, each in exclude.items()}
    if "max_epochs" in blend:
        kept["max_epochs"] = _without(blend["max_epochs"], retired)
    return kept


def _stage_without(stage: Any, retired: set[str]) -> Any:
    if not isinstance(stage, dict) or not (weights := _in_long_form(stage).get("weights")):
        return stage
    rest = _without(weights, retired)
    return _in_long_form(stage) | {"weights": rest} if rest else _ABSENT


def _without(keys: Any, names: set[str]) -> Any:
    if not isinstance(keys, dict):
        return keys
    return {key: value for key, value in keys.items() if not is_within(key, names)}


def is_within(path: str, sources: set[str]) -> bool:
    """Whether a path such as "web/de" is one of some sources, or lies in one."""
    return not sources.isdisjoint(paths_down_to(path))


def paths_down_to(path: str) -> Iterator[str]:
    """Yields "web" and then "web/de" for "web/de"."""
    return itertools.accumulate(path.split("/", _MAX_NESTING), "{}/{}".format)


def _sources_within(blend: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    for name, source in _mapping_at(blend, "sources").items():
        yield f"{path}{name}", source
        yield from _sources_within(source, f"{path}{name}/")


def _retired_by(blend: Any) -> Iterator[str]:
    return (path for path, source in _sources_within(blend) if source is None)


def _nulls(section: Any) -> Keys:
    """Returns a config that has only the sources of this one that are null."""
    nulls: Keys = {}
    for key in _OF_SOURCES:
        for name, source in _mapping_at(section, key).items():
            if (within := _nulls(source)) or source is None:
                nulls.setdefault(key, {})[name] = within or None
    return nulls
