"""Refuses the keys of a config that would have no effect.

A key that is passed over in silence lets a user believe in a run that is not the one they get. The
schema refuses the keys of other kinds. What is left here depends on the keys nearby, as `window`
does on `block`. `seed`, `length` and `tokenizer` are harder, since they serve whatever needs them.
So `Defaults` hands them out, and notes whether anything has asked.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from jaxlm_data.config import schema
from jaxlm_data.config.extends import Chain
from jaxlm_data.config.schema import sources_within
from jaxlm_data.config.yaml import Place, Refusal, locating

_NOT_ON_A_SIDE = ("shuffle", "block", "window", "group", "sample", "weight", "tokenizer")
_EOD_FLAGS = {"eod_mask_loss", "reset_position_ids", "reset_attention_mask"}
_USE_EPOCHS = {"max_epochs", "weights", "weights_by", "cerebras"}  # keys that read a source's size
_MOVE_DOWN = "Give it to each of them, or leave it out."
_WHY_UNUSED = {
    "seed": "the source is read in order, or its parts have their own",
    "length": "the parts of the source have their own",
    "tokenizer": "the source has no text to show",
}
_WHY_OVERRULED = {
    "seed": "a Megatron run takes only its own",
    "length": "the ready-made rows have another",
}


class Defaults:
    """The `seed`, `length` and `tokenizer` of the run or of a source.

    A source inherits them from `outer`, which is its zip if it is a side, and else the run.
    """

    def __init__(
        self, keys: schema.Run | schema.Source, place: Place = (), outer: Defaults | None = None
    ) -> None:
        self._keys, self._place, self._outer = keys, place, outer
        self._taken: set[str] = set()
        self._overruled: set[str] = set()

    def take(self, key: str) -> Any:
        """Returns a value, and notes that it has had an effect."""
        self._owner(key)._taken.add(key)
        return self.peek(key)

    def peek(self, key: str) -> Any:
        return self._owner(key)._keys.get(key)

    def overrule(self, key: str) -> None:
        """Notes that a source uses another value, though no key of its own says so."""
        self._owner(key)._overruled.add(key)

    def is_from_top(self, key: str) -> bool:
        return self._owner(key)._outer is None

    def place_of(self, key: str) -> Place:
        return (*self._owner(key)._place, key)

    def refuse_unused(self, chain: Chain) -> None:
        """A default at the top need not be used, unless a source has overruled it.

        Nor is it to blame if that source came later, in a config that extends its own. But a length
        that is meant to change the inherited sources must reach one.
        """
        for key in sorted(_WHY_UNUSED.keys() & self._keys.stated - self._taken):
            place = (*self._place, key)
            if self._outer is None:
                if key in self._overruled and not chain.predates(key, "sources"):
                    raise _no_effect(place, _WHY_OVERRULED[key])
                if key == "length" and chain.predates("sources", key):
                    raise _no_effect(place, "the inherited sources have their own", _MOVE_DOWN)
            elif isinstance(self._keys, schema.Nested):
                raise _no_effect(place, f"a mixture's sources do not get its {key}", _MOVE_DOWN)
            else:
                raise _no_effect(place, _WHY_UNUSED[key])

    def _owner(self, key: str) -> Defaults:
        is_given = self._keys.get(key) is not None
        return self if is_given or self._outer is None else self._outer._owner(key)


def check_blanks(chain: Chain) -> None:
    """Refuses such as `ngram_filter:` alone, which reads like a switch that is on."""
    for document in chain.documents:
        if document.blanks:
            remedy = "Give it one, such as {} or true, or null."
            with locating(document.explain):
                raise _no_effect(document.blanks[0], "it has no value", remedy)


def check_pieces(run: schema.Run, lengths: Mapping[int, int] | None, chain: Chain) -> None:
    """A schedule that ended at the old length would cut all the longer rows back to that."""
    last = lengths[max(lengths)] if lengths else run.length
    if last != run.length and chain.predates("piece_length", "length"):
        cause = f"the inherited piece_length cuts its rows to {last} for good"
        raise _no_effect(("length",), cause, "Add a later piece_length, or set that to null.")


def check_source(source: schema.Source, place: Place) -> None:
    is_mixed = place[-2] == "sources"
    has_limit = source.max_epochs is not None and not isinstance(source, schema.Nested)
    if has_limit and (not is_mixed or isinstance(source.max_epochs, dict)):
        raise Refusal((*place, "max_epochs"), "it must be one number, on a source of a mixture.")
    for key, *why in _idle_keys(source, is_mixed, is_eval=place[0] == "evals"):
        raise _no_effect((*place, *key.split(".")), *why)


def check_side(side: schema.Source, zipped: schema.OfSides) -> None:
    """The sides of a zip must give their rows in the same order, or those would not match."""
    if isinstance(side, schema.Nested):
        raise ValueError("A side cannot be a mixture. Mix the zips instead.")
    for key in _NOT_ON_A_SIDE:
        if side.get(key):
            raise ValueError(f"A side takes no {key}. Give it to the zip, beside sides.")
    if side.get("documents") is not None:
        raise ValueError("A side cannot choose its own documents. Move the key up to the zip.")
    if zipped.documents and not (isinstance(side, schema.OfCorpus) and side.path):
        raise ValueError(
            "The zip's documents does not apply to this side, which has no corpus of its own. "
            "Give it the path of one, or leave documents out."
        )
    if zipped.documents and zipped.documents.shuffle and side.seed is not None:
        raise ValueError("The sides' documents are shuffled alike. Move seed up to the zip.")


def check_last_batch(
    keys: schema.Run | schema.Evaluation, place: Place, is_endless: bool, chain: Chain
) -> None:
    remainder = "remainder" if isinstance(keys, schema.Run) else "batch_remainder"
    for key in sorted(keys.stated & {remainder, "filler"}):
        if not place and (chain.predates(key, "sources") or chain.predates(key, remainder)):
            continue  # it may have had an effect in the config that gave it
        if is_endless:
            raise _no_effect((*place, key), "these rows never end, so no batch is short")
        if key == "filler" and keys.get(remainder) == "drop":
            raise _no_effect((*place, key), "a short last batch is dropped")


def check_repeats(run: schema.Run) -> None:
    """Refuses `repeat` beside a weight, which draws a source for as long as it needs.

    `repeat` does count where something reads the source's size. The keys that do so may reach far
    down, so any of them, anywhere in the file, is taken to.
    """
    sources = dict(sources_within(run))
    for each in [run, *sources.values()]:
        if each.get("size") == "epoch" or each.stated & _USE_EPOCHS:
            return
    for path, source in sources.items():
        if source.repeat and source.weight is not None:
            place = (part for name in path.split("/") for part in ("sources", name))
            remedy = "Leave it out. To limit its epochs, give max_epochs."
            raise _no_effect((*place, "repeat"), "its weight says how much is drawn", remedy)


def _no_effect(place: Place, cause: str, remedy: str = "Leave it out.") -> Refusal:
    return Refusal(place, f"this key has no effect, since {cause}. {remedy}")


def _idle_keys(source: schema.Source, is_mixed: bool, is_eval: bool) -> Iterator[tuple[str, ...]]:
    """Yields each key that its neighbours undo, with the cause, and any special remedy."""
    for key in ("shuffle", "block", "window", "group"):
        if source.sample and key in source.stated:
            yield key, "sample draws each row at random"
    for key in source.given("block", "group") if source.shuffle is False else ():
        remedy = f"Leave out {key}, or to keep that shuffle, this."
        yield "shuffle", f"{key} makes a shuffle", remedy
    if source.window and not source.block:
        yield "window", "it counts blocks", "Give block too, or leave it out."
    if source.weight is not None and not is_mixed:
        yield "weight", "this is no source of a mixture", "Leave it out, or write null."
    documents = source.get("documents")
    if documents and documents.missing and not documents.where:
        yield "documents.missing", "there is no condition under where"
    if isinstance(source, schema.OwnKind):
        for key in sorted(source.stated & (source.options or {}).keys() - _WHY_UNUSED.keys()):
            yield key, "options gives it too", "Keep one."
    if isinstance(source, schema.FromMegatron):
        stated = source.megatron.stated
        if "eod_id" in stated and not stated & _EOD_FLAGS:
            remedy = "Give the flags that the run had, or leave it out."
            yield "megatron.eod_id", f"it serves only {', '.join(sorted(_EOD_FLAGS))}", remedy
    if isinstance(source, schema.Nested):
        within = [each for _, each in sources_within(source)]
        by_default = any(isinstance(each, schema.Leaf) and each.shuffle is None for each in within)
        if source.shuffle is False and by_default and not is_eval and source.cerebras is None:
            yield "shuffle", "it is the sources of a mixture that are shuffled", _MOVE_DOWN
        has_rule = any(
            each.get("weights") or each.get("stages_by_row") for each in [source, *within]
        )
        if source.weights_by and not has_rule and all(each.weight is None for each in within):
            yield "weights_by", "this mixture has no weights"
