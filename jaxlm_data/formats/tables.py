"""Files of records with named columns: what a format gives, and which columns hold a corpus."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxlm_data.arrays import Array, Ints, count_up
from jaxlm_data.errors import DataError
from jaxlm_data.formats.base import PLAIN

IDS, TEXT = "ids", "text"  # kinds of column. Any other kind is a word for error messages.
MASKS = ("loss_mask", "completion_mask", "assistant_masks")  # ours, and two of TRL's
RUN = 1 << 20  # about how many bytes a format takes at a time

_USUAL = ("input_ids", "tokens", "token_ids", "ids", "text")
_SAYS_MORE = re.compile(
    r"(?!special_tokens_mask)(.*_)?(labels|targets|masks?|weights|segmentation)"
    r"|seq_lengths|position_ids|segment_ids"
)


class Lists(NamedTuple):
    """One column of a run of records, each of which has a list of integers in it.

    Attributes:
        ends: Of each record's values, counted from the start of the run.
        dtype: Of the values.
        values: Returns them, joined. A format that reads in place need not fetch them before.
        blocks: As in `StoredArray`, with values counted from the start of the run.
        encoding: Of those blocks.
    """

    ends: Ints
    dtype: str
    values: Callable[[], Array]
    blocks: Ints | None = None
    encoding: str = PLAIN

    @classmethod
    def of(cls, values: Array, ends: Ints) -> "Lists":
        return cls(ends, values.dtype.str, lambda: values)

    @property
    def size(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0


Run = dict[str, Lists]  # by column


class Table(Protocol):
    """An opened file.

    Attributes:
        kinds: Of its columns, by name.
        streams: How many parts it has that can each be read only from their start.
        in_place: Whether its `Lists` have blocks, so that no stream is needed after one scan.
    """

    kinds: dict[str, str]
    streams: int
    in_place: bool

    def runs(self, names: Sequence[str], stream: int) -> Iterator[Run]:
        """Yields some columns of ids, a few megabytes at a time, or raises `DataError`."""


class Choice(NamedTuple):
    tokens: str
    mask: str | None  # the column that is read as `loss_mask`
    others: list[str]  # unread, though they may say what is scored, padding or another document

    @property
    def arrays(self) -> dict[str, str]:
        """The column of each array of the corpus."""
        return {"tokens": self.tokens} | ({"loss_mask": self.mask} if self.mask else {})


def choose(what: str, kinds: Mapping[str, str], key: str | None, for_text: str) -> Choice:
    """Takes `key`, else a usual name, else the only column of ids where there is no text."""
    ids = [name for name, kind in kinds.items() if kind == IDS]
    has_text = TEXT in kinds.values()
    usual = _usual(kinds, ids)
    tokens = key or usual
    if (tokens is None and has_text) or kinds.get(tokens or "") == TEXT:
        other = f", or name a column of ids with key= ({', '.join(ids)})" if ids else ""
        raise DataError(f"{what} of raw text, not token ids. {for_text}{other}.")
    if tokens is None or tokens not in ids:
        remedy = f"Name one of {ids} with key="
        if not ids or tokens in kinds:
            remedy = "Store the ids as flat arrays of integers"
            remedy += ", or name another column with key=" if ids else ""
        wanted = tokens or _USUAL[0]
        raise DataError(
            f"{what} without a column of ids {wanted!r}. It has {dict(kinds)}. {remedy}."
        )
    if tokens != usual and _SAYS_MORE.fullmatch(tokens):  # such a column is wanted for itself
        return Choice(tokens, None, [])
    prefix = tokens.removesuffix("input_ids") if tokens.endswith("input_ids") else ""
    masks = [prefix + name for name in MASKS if prefix + name in ids]
    mask = masks[0] if masks and (prefix or tokens == usual) else None
    others = [name for name in kinds if name.startswith(prefix) and _SAYS_MORE.fullmatch(name)]
    return Choice(tokens, mask, [name for name in others if name not in (tokens, mask)])


def _usual(kinds: Mapping[str, str], ids: Sequence[str]) -> str | None:
    """Returns the column that is meant as the tokens. If that is unfit, no other stands in."""
    if "input_ids" in kinds:
        return "input_ids"
    if named := [name for name in _USUAL if name in ids]:
        return named[0]
    if TEXT in kinds.values():
        return None
    if unfit := [name for name in ("tokens", "token_ids") if name in kinds]:
        return unfit[0]
    if len(ids) == 1 and (ids[0] == "targets" or not _SAYS_MORE.fullmatch(ids[0])):
        return ids[0]
    return None


def adds_nothing(name: str, run: Run, choice: Choice) -> bool:
    """Whether the corpus says all that an unread column does, in a run of records."""
    column, tokens = run[name], run[choice.tokens]
    lengths = np.diff(tokens.ends, prepend=0)
    if name == "seq_lengths":
        return np.array_equal(column.values(), lengths)
    if not np.array_equal(column.ends, tokens.ends):
        return False
    if name == "position_ids":
        return np.array_equal(column.values(), count_up(0, lengths))
    if not name.endswith(("labels", "targets")):
        return bool((column.values() == 1).all())
    if choice.mask is None:
        return np.array_equal(column.values(), tokens.values())
    scored = np.where(run[choice.mask].values(), tokens.values().astype(np.int64), -100)
    return np.array_equal(column.values(), scored)


def damaged(path: str, cause: object) -> DataError:
    return DataError(f"{path} is truncated or damaged ({cause}). Copy or write it again.")


def has_nulls(path: str, name: str) -> DataError:
    return DataError(
        f"{path} has nulls in its column {name!r}. Filter those rows out and save it again, or "
        "give it to `jaxlm-data prepare --task tokens --skip-bad`."
    )
