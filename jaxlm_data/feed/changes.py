"""Says in words how two descriptions of a run differ.

A description knows data, and a few settings, only by hashes, and two hashes tell a user nothing.

A kind's key "data" has what every release has recorded: counts, and hashes of a sample. Its key
`IN_FULL` has, for each corpus, what only some states have: the digests of all of it, which count
where both sides have them, and more counts, which only help to explain a difference. A
corpus with a missing shard may lack even the hashes of its sample, and is held to all the rest.
"""

import json
import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from jaxlm_data.order.weights import Path
from jaxlm_data.rows.span_rows import IN_FULL

ABSENT = "not there"
ENDS, SELECTION = "other document ends", "another selection of documents"

_HASH = re.compile(r'"[0-9a-f]{16,}"')
_HASHED_SETTINGS = {
    "dropped": "other documents are left out as empty or too long",
    "sequences": "the sequences have other lengths",
    "float weights": "the weights differ in their last digits, or the sources in their order",
    "NumPy's shuffle": "NumPy shuffles in another way, as another version of it may",
    "exclude": "other documents are excluded, or they end elsewhere",
    "reweights": "the weights were changed at other steps, or to other values",
}


class Change(NamedTuple):
    """One way in which some data differs."""

    what: str  # such as "more shards"
    values: tuple[Any, Any] | None = None  # before and now, if they can be shown
    side: str = ""  # which corpus, if the kind has several

    def phrase(self, before: str, now: str) -> str:
        where = f" in {self.side}" if self.side else ""
        if self.values is None:
            return f"{self.what}{where}"
        old, new = (f"{v:,}" if type(v) is int else ", ".join(v) or "none" for v in self.values)
        return f"{self.what}{where} ({old} {before}, {new} {now})"


class Difference(NamedTuple):
    path: Path  # empty outside any mixture
    kind: str
    setting: str
    before: Any = None
    now: Any = None
    changes: tuple[Change, ...] = ()  # of the setting "data", in place of its values

    def phrase(self, before: str, now: str) -> str:
        owner = f"source {'/'.join(self.path)!r} ({self.kind})" if self.path else self.kind
        subject, values = f"{self.setting} of {owner}", [self.before, self.now]
        if self.changes:
            return f"{subject} has {' and '.join(c.phrase(before, now) for c in self.changes)}"
        if (self.kind, self.setting) == ("Mixture", "weights"):
            rounded = [_decimals(value, 6) for value in values]
            values = rounded if rounded[0] != rounded[1] else [_decimals(v, 17) for v in values]
        old, new = (v if v == ABSENT else _HASH.sub('"…"', json.dumps(v)) for v in values)
        if old == new:
            how = _HASHED_SETTINGS.get(self.setting, "it is recorded only as a hash")
            return f"{subject} is not the same {before} as {now} ({how})"
        return f"{subject} is {old:.400} {before}, but {new:.400} {now}"


def _decimals(shares: Any, digits: int) -> Any:
    """A state holds each share as an exact fraction, such as "7/10"."""
    if isinstance(shares, Mapping):
        return {key: _decimals(value, digits) for key, value in shares.items()}
    return shares if shares == ABSENT else float(f"{float(Fraction(shares)):.{digits}g}")


def data_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> tuple[Change, ...]:
    """Takes two descriptions of one kind of rows, and returns how their data differs, if at all."""
    if old.get("data") == new["data"] and old.get(IN_FULL) in (None, new[IN_FULL]):
        return ()
    before, now = _corpora_in(old), _corpora_in(new)
    if before.keys() != now.keys():
        return (_count_change("corpora", len(before), len(now)),)
    return tuple(
        change._replace(side=side)
        for side in now
        for change in _corpus_changes(*before[side], *now[side])
    )


def _corpora_in(described: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Returns each corpus's part of both keys, by what a message calls it."""
    data = described["data"]
    if isinstance(data, list):
        sides = {f"corpus {i}" if len(data) > 1 else "": each for i, each in enumerate(data)}
    else:
        sides = {f"the {side}": data[side] for side in data} if "inputs" in data else {"": data}
    in_full = described.get(IN_FULL, [{}] * len(sides))
    return dict(zip(sides, zip(sides.values(), in_full, strict=True), strict=True))


def _corpus_changes(old: Any, old_full: Any, new: Any, new_full: Any) -> Iterator[Change]:
    is_partial = "missing" in old_full or "missing" in new_full
    if is_partial:  # what needed a missing shard was left out
        shared = old.keys() & new.keys()
        left_out = {"content", "documents"} - shared
        old, new = ({k: v for k, v in each.items() if k not in left_out} for each in (old, new))

    def differs(*keys: str) -> bool:
        return any(old.get(key) != new.get(key) for key in keys)

    def differs_in_full(*keys: str) -> bool:
        return any(old_full[k] != new_full[k] for k in keys if k in old_full and k in new_full)

    edited, where = _edited_columns(old_full, new_full)
    if is_partial and "content" not in new and differs_in_full("listing"):
        edited, where = ["shards"], "its {}"
    if old == new and not edited and not differs_in_full("ends", "empty", "sequences"):
        return
    if differs_in_full("shards"):
        yield _count_change("shards", old_full["shards"], new_full["shards"])
    if differs_in_full("documents"):
        yield _count_change("documents", old_full["documents"], new_full["documents"])
    elif differs("document_count"):
        yield _count_change("documents", old["document_count"], new["document_count"])
    if is_resized := differs("tokens", "rows"):
        unit = "tokens" if "tokens" in new else "rows"
        yield _count_change(unit, old[unit], new[unit])
    if differs("selection"):  # which hashes where the documents lie, as well as their numbers
        has_same_steps = old_full.get("recipe", "") == new_full.get("recipe")
        if not (is_resized and differs_in_full("shards")):
            yield Change(ENDS if has_same_steps else SELECTION)
    if is_resized or differs("selection"):
        return  # every other hash has changed with it
    if differs_in_full("columns"):
        yield Change("other columns", (old_full["columns"], new_full["columns"]))
    elif differs("honoured"):
        yield Change("other columns honoured", (old.get("honoured", []), new.get("honoured", [])))
    elif edited or differs("content"):
        yield Change(
            "other content" + (f" in {where.format(' and '.join(edited))}" if edited else "")
        )
    if differs("documents", "alignment") or differs_in_full("ends", "empty"):
        yield Change(ENDS)
    elif differs_in_full("sequences"):
        yield Change("sequences of other lengths")


def _edited_columns(old: Any, new: Any) -> tuple[list[str], str]:
    """Returns the columns whose digests differ, and words for where they do.

    A view that lacks digests of its own goes by those of its whole corpus, unless that has grown or
    shrunk, which need not change the view.
    """
    where = "its {}"
    if not (old.get("content") and new.get("content")) and "whole" in old and "whole" in new:
        if old["whole"]["tokens"] != new["whole"]["tokens"]:
            return [], where
        old, new, where = old["whole"], new["whole"], "the {} of the corpus that it is a view of"
    before, now = old.get("content", {}), new.get("content", {})
    return [name for name, crc in before.items() if now.get(name, crc) != crc], where


def _count_change(unit: str, before: int, now: int) -> Change:
    return Change(f"{'more' if now > before else 'fewer'} {unit}", (before, now))
