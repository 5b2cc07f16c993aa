"""Refuses the keys of a config that would have no effect.

The schema knows every key, but not which ones count where. Most of that follows from a source's
kind and its other keys. But `seed`, `length` and `tokenizer` serve whatever needs them, so those
are handed out by `Defaults`, which notes whether anything asked.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from jaxlm_data.checks import suggestion
from jaxlm_data.config import schema
from jaxlm_data.config.stages import sources_within
from jaxlm_data.config.yaml import Document, Place

ANY_SOURCE = {"weight", "seed", "tokenizer", "ngram_filter", "masked", "map", "wrap"}
ANY_SOURCE |= {"shuffle", "block", "window", "sample", "repeat", "max_epochs"}
ANY_SOURCE |= schema.Evaluation.model_fields.keys() - schema.Source.model_fields.keys()

_NOT_ON_A_SIDE = ("shuffle", "block", "window", "sample", "weight", "tokenizer")
_EOD_FLAGS = {"eod_mask_loss", "reset_position_ids", "reset_attention_mask"}
_ASK_FOR_LENGTHS = {"max_epochs", "weights", "weights_by", "cerebras"}
_DOWN = "Give it to each of them, or leave it out."
_UNUSED = {
    "seed": "the source is read in order, or its parts have their own",
    "length": "the parts of the source have their own",
    "tokenizer": "the source has no text to show",
}
_UNHEEDED = {
    "seed": "a Megatron run takes only its own",
    "length": "the ready-made rows have another",
}


class Defaults:
    """The `seed`, `length` and `tokenizer` of the run, or of a source, which has an `outer`."""

    def __init__(self, keys: schema.Run | schema.Source, outer: Defaults | None = None) -> None:
        self._keys, self._outer = keys, outer
        self._taken: set[str] = set()
        self._passed_over: set[str] = set()

    def _giver(self, key: str) -> Defaults:
        is_given = getattr(self._keys, key) is not None
        return self if is_given or self._outer is None else self._outer._giver(key)

    def peek(self, key: str) -> Any:
        """Returns a value for something on which it has no effect."""
        return getattr(self._giver(key)._keys, key)

    def take(self, key: str) -> Any:
        self._giver(key)._taken.add(key)
        return self.peek(key)

    def pass_over(self, key: str) -> None:
        """Notes that a source goes its own way, though no key of its own says so."""
        self._giver(key)._passed_over.add(key)

    def is_from_top(self, key: str) -> bool:
        return self._giver(key)._outer is None

    def refuse_unused(self, document: Document, place: Place) -> None:
        """A default at the top may go unneeded, but not unheeded."""
        for key in sorted(_UNUSED.keys() & self._keys.stated - self._taken):
            if self._outer is None:
                if key in self._passed_over:
                    _refuse(document, (key,), _UNHEEDED[key])
                continue
            if self._keys.sources is not None:
                _refuse(document, (*place, key), f"a mixture's sources do not get its {key}", _DOWN)
            _refuse(document, (*place, key), _UNUSED[key])


def _refuse(document: Document, place: Place, cause: str, remedy: str = "Leave it out.") -> None:
    with document.at(*place):
        raise ValueError(f"this key has no effect, since {cause}. {remedy}")


def refuse_blanks(document: Document) -> None:
    """Such as `ngram_filter:` alone, which reads like a switch that is on."""
    for place in document.blanks[:1]:
        _refuse(document, place, "it has no value", "Give it one, such as {} or true, or null.")


def check_source(
    document: Document, place: Place, source: schema.Source, kind: str, allowed: set[str]
) -> None:
    """`allowed` are the keys of the source's `kind`, beyond those that any source may have."""
    for key in sorted(source.stated - allowed - ANY_SOURCE):
        with document.at(*place, key):
            near = suggestion(key, allowed | ANY_SOURCE)
            raise ValueError(f"this key does not apply to {kind}.{near}")
    if source.sources is None and source.max_epochs is not None:
        with document.at(*place, "max_epochs"):
            if place[-2] != "sources" or isinstance(source.max_epochs, dict):
                raise ValueError("it must be one number, on a source of a mixture.")
    for key, *why in _idle_keys(source, place):
        _refuse(document, (*place, *key.split(".")), *why)


def check_last_batch(
    document: Document, place: Place, run: schema.Run | schema.Evaluation, is_endless: bool
) -> None:
    """An evaluation set's `remainder` is that of its windows, so its batches' has another name."""
    remainder = "batch_remainder" if place else "remainder"
    for key in sorted(run.stated & {remainder, "filler"}):
        if is_endless:
            _refuse(document, (*place, key), "these rows never end, so no batch is short")
        if key == "filler" and getattr(run, remainder) == "drop":
            _refuse(document, (*place, key), "a short last batch is dropped")


def check_repeats(document: Document, run: schema.Run) -> None:
    """Weights draw a source for as long as they need, so its length counts only where it is asked.

    Each key that asks may reach far down, so any of them, anywhere, is taken to do so.
    """
    sources = dict(sources_within(run))
    for each in [run, *sources.values()]:
        if each.size == "epoch" or each.stated & _ASK_FOR_LENGTHS:
            return
    for path, source in sources.items():
        if source.repeat and source.weight is not None:
            place = (part for name in path.split("/") for part in ("sources", name))
            remedy = "Leave it out. To limit its epochs, give max_epochs."
            _refuse(document, (*place, "repeat"), "its weight says how much is drawn", remedy)


def check_side(side: schema.Source) -> None:
    if side.sources is not None:
        raise ValueError("A side cannot be a mixture. Mix the zips instead.")
    for key in _NOT_ON_A_SIDE:
        if getattr(side, key):
            raise ValueError(f"A side takes no {key}. Give it to the zip, beside sides.")


def _idle_keys(source: schema.Source, place: Place) -> Iterator[tuple[str, ...]]:
    """Yields each key that its neighbours undo, with the cause, and any remedy but to drop it."""
    for key in ("shuffle", "block", "window"):
        if source.sample and key in source.stated:
            yield key, "sample draws each row at random"
    if source.shuffle is False and source.block:
        yield "shuffle", "block makes a shuffle", "Leave out block, or to keep that shuffle, this."
    if source.window and not source.block:
        yield "window", "it counts blocks", "Give block too, or leave it out."
    if source.weight is not None and place[-2] != "sources":
        yield "weight", "this is no source of a mixture", "Leave it out, or write null."
    if source.documents and source.documents.missing and not source.documents.where:
        yield "documents.missing", "there is no condition under where"
    for key in sorted(source.stated & (source.options or {}).keys() - _UNUSED.keys()):
        yield key, "options gives it too", "Keep one."
    megatron = source.megatron
    if megatron and megatron.eod_id is not None and not megatron.stated & _EOD_FLAGS:
        remedy = "Give the flags that the run had, or leave it out."
        yield "megatron.eod_id", f"it serves only {', '.join(sorted(_EOD_FLAGS))}", remedy
    if source.sources is None:
        return
    within = [each for _, each in sources_within(source)]
    is_shuffled = place[0] != "evals" and source.cerebras is None
    leaves = [each for each in within if each.sources is None and each.megatron is None]
    if source.shuffle is False and is_shuffled and any(s.shuffle is None for s in leaves):
        yield "shuffle", "it is the sources of a mixture that are shuffled", _DOWN
    has_weights = any(each.weights or each.stages_by_row for each in [source, *within])
    if source.weights_by and not has_weights and all(each.weight is None for each in within):
        yield "weights_by", "this mixture has no weights"
