"""Works out which pieces of which documents share a row of `Packed`."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlm_data import cache
from jaxlm_data.arrays import Array, Int32s, Ints, count_up
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.gather import read
from jaxlm_data.order import hashing
from jaxlm_data.order.packing import pack

_AT_ONCE = 1 << 15  # documents, so that the CPU caches all that is worked out for them


class PackingRules(NamedTuple):
    length: int
    long: str
    targets: bool
    min_length: int
    short_prob: float
    max_segments: int | None


@dataclasses.dataclass(frozen=True)
class PackingStats:
    """What a packing holds, and what each option left out."""

    documents: int  # in the corpus
    rows: int
    real_slots: int
    padding_slots: int
    folded_documents: int
    dropped_short_documents: int  # by min_length
    dropped_short_tokens: int
    shortened_documents: int  # by short_prob
    shortened_tokens: int
    dropped_long_documents: int  # by long="drop"
    dropped_long_tokens: int
    truncated_documents: int  # by long="truncate"
    truncated_tokens: int
    dropped_no_loss_pieces: int  # where the loss mask is all zeros
    dropped_no_loss_slots: int

    def __str__(self) -> str:
        """Leaves out the counts that are 0, among which a loss would be easy to miss."""
        counts = dataclasses.asdict(self).items()
        return ", ".join(f"{name}={n}" for name, n in counts if n or name == "rows")

    @property
    def padding(self) -> float:
        """The share of all slots that is padding."""
        return self.padding_slots / max(1, self.real_slots + self.padding_slots)


def pack_corpus(corpus: Corpus, rules: PackingRules, shift: int, seed: int) -> cache.Pieces:
    """Each text fills some whole rows, and its `rest` is an item to pack into `bins`.

    `whole` counts the whole rows before each text. A text is a document; with a loss mask, it is a
    piece that has some loss, and `starts` says where that lies.
    """
    bounds, length, tally = corpus.bounds, rules.length, collections.Counter[str]()
    whole, rest = np.zeros(len(bounds), np.int64), np.empty(len(bounds) - 1, np.int32)
    for first in range(0, len(rest), _AT_ONCE):
        sizes = np.diff(bounds[first : first + _AT_ONCE + 1])
        slots = _kept_slots(sizes, first, rules, shift, seed, tally)
        rows = slots // length
        rest[first : first + len(slots)] = slots - rows * length
        whole[first + 1 : first + 1 + len(slots)] = whole[first] + rows.cumsum()
    if "loss_mask" in corpus.columns:
        starts, piece_sizes = _pieces(bounds, whole, rest, length)
        scored = _has_loss(corpus, starts + shift, piece_sizes, length)
        tally["dropped_no_loss_pieces"] = int(np.count_nonzero(~scored))
        tally["dropped_no_loss_slots"] = piece_sizes[~scored].sum()
        yield "starts", starts[scored]
        whole, rest = np.zeros(1, np.int64), piece_sizes[scored]
    items, bins = pack(rest, length, min(rules.max_segments or length, length))
    tally["documents"], tally["rows"] = len(bounds) - 1, whole[-1] + len(bins) - 1
    tally["real_slots"] = whole[-1] * length + rest.sum(dtype=np.int64)
    tally["padding_slots"] = tally["rows"] * length - tally["real_slots"]
    yield "stats", np.array([tally[field.name] for field in dataclasses.fields(PackingStats)])
    yield from (("whole", whole), ("rest", rest), ("items", items), ("bins", bins))


def _kept_slots(
    sizes: Ints,
    first: int,
    rules: PackingRules,
    shift: int,
    seed: int,
    tally: collections.Counter[str],
) -> Ints:
    """Returns the slots that each document from number `first` on fills, and counts the losses."""

    def count(fate: str, lost: Array) -> None:
        tally[f"{fate}_documents"] += len(lost)
        tally[f"{fate}_tokens"] += lost.sum()

    short = (sizes < rules.min_length).nonzero()[0]
    count("dropped_short", sizes[short])
    if rules.short_prob:
        choices = np.minimum(sizes, rules.length + shift) - rules.min_length
        numbers = first + np.arange(len(sizes))
        keys = hashing.row_keys(seed, hashing.SHORTEN, np.zeros_like(numbers), numbers)
        cut = (choices > 0) & (hashing.chance(keys) < rules.short_prob)
        kept = rules.min_length + hashing.below(hashing.combine(keys[cut], 0), choices[cut])
        count("shortened", sizes[cut] - kept)
        sizes[cut] = kept
    slots = sizes - shift
    slots[short] = 0
    is_long = slots > rules.length
    if rules.long == "fold":
        tally["folded_documents"] += int(np.count_nonzero(is_long))
    elif rules.long == "drop":
        count("dropped_long", sizes[is_long])
        slots[is_long] = 0
    else:
        count("truncated", slots[is_long] - rules.length)
        slots[is_long] = rules.length
    return slots


def _pieces(bounds: Ints, whole: Ints, rest: Int32s, length: int) -> tuple[Ints, Int32s]:
    """Returns the start and the slots of each piece of each document."""
    has_rest = rest > 0
    counts = np.diff(whole) + has_rest
    starts = bounds[:-1].repeat(counts) + count_up(0, counts) * length
    sizes = np.full(len(starts), length, np.int32)
    sizes[counts.cumsum()[has_rest] - 1] = rest[has_rest]
    return starts, sizes


def _has_loss(corpus: Corpus, starts: Ints, sizes: Int32s, length: int) -> NDArray[np.bool_]:
    scored, step = np.zeros(len(starts), bool), max(1, (1 << 23) // length)
    for first in range(0, len(starts), step):
        some = slice(first, first + step)
        mask = read(corpus.streams["loss_mask"], starts[some], starts[some] + sizes[some])
        scored[some] = np.maximum.reduceat(mask, sizes[some].cumsum() - sizes[some])
    return scored
