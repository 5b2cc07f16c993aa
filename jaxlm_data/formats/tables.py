"""Files of records with named columns: what a format gives, and which columns hold a corpus."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn, Protocol

from jaxlm_data.arrays import Ints
from jaxlm_data.errors import DataError
from jaxlm_data.formats import meanings
from jaxlm_data.formats.meanings import Lists, Run

IDS, TEXT = "ids", "text"  # kinds of column. Any other kind is a word for error messages.
RUN = 1 << 20  # about how many bytes a format takes at a time

_USUAL = ("input_ids", "tokens", "token_ids", "ids", "text")
_READ_IN_PLACE = ("loss_mask", "completion_mask", "assistant_masks")  # ours, and two of TRL's


class Table(Protocol):
    """An opened file.

    Attributes:
        kinds: Of its columns, by name.
        lists: The columns that may have several numbers in a record.
        streams: How many parts it has that can each be read only from their start.
        in_place: Whether its `Lists` have blocks, so that no stream is needed after one scan.
        has_schema: Whether `kinds` has the columns of all records, and not only of the first.
    """

    kinds: dict[str, str]
    lists: list[str]
    streams: int
    in_place: bool
    has_schema: bool

    def runs(self, names: Sequence[str], stream: int) -> Iterator[Run]:
        """Yields some of `lists`, a few megabytes at a time, or raises `DataError`.

        A format without a schema adds any other column to the run in which it first has values.
        """

    def sample(self, name: str) -> Lists | None:
        """Returns a column of the first records, or None if it cannot be read."""


def first_run(table: Table, name: str) -> Lists | None:
    runs = (run[name] for stream in range(table.streams) for run in table.runs([name], stream))
    try:
        return next((lists for lists in runs if len(lists.ends)), None)
    except DataError:
        return None


class Choice(NamedTuple):
    tokens: str
    mask: str | None  # the column that is read as `loss_mask`, unless others add to it
    known: dict[str, str]  # the meaning of each column that is honoured
    empty: list[str]  # the columns that have no values in the first records

    @property
    def arrays(self) -> dict[str, str]:
        """The column of each array of the corpus."""
        return {"tokens": self.tokens} | ({"loss_mask": self.mask} if self.mask else {})


def related(
    table: Table, tokens: str, ignore: Collection[str], more: Sequence[str] = ()
) -> dict[str, str]:
    """As `meanings.related`, for a table's columns and some `more`."""
    masks = filter(meanings.is_mask, table.kinds)
    return meanings.related(tokens, [*table.lists, *masks, *more], ignore, _usual(table.kinds))


def choose(path: str, table: Table, tokens: str, words: Mapping[str, str]) -> Choice:
    """Finds what the `related` columns mean for `tokens`, or refuses them."""
    first = table.sample(tokens) if words else None
    if first is None:  # there are no records, or the scan will say what is wrong with them
        return Choice(tokens, None, {}, [])
    sample = {name: table.sample(name) if name in table.lists else None for name in words}
    known = meanings.understand(path, first, sample, words)
    is_main = tokens == _usual(table.kinds) or tokens.endswith("input_ids")
    masks = {words[name]: name for name in known if is_main and table.kinds[name] == IDS}
    mask = next((masks[word] for word in _READ_IN_PLACE if word in masks), None)
    empty = [name for name, each in sample.items() if each and not each.size and name not in known]
    return Choice(tokens, mask, known, empty if table.has_schema else [])


def column_of_tokens(what: str, kinds: Mapping[str, str], key: str | None, for_text: str) -> str:
    """Takes `key`, else a usual name, else the only column of ids where there is no text."""
    ids = [name for name, kind in kinds.items() if kind == IDS]
    has_text = TEXT in kinds.values()
    tokens = key or _usual(kinds)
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
    return tokens


def _usual(kinds: Mapping[str, str]) -> str | None:
    """Returns the column that is meant as the tokens. If that is unfit, no other stands in."""
    ids = [name for name, kind in kinds.items() if kind == IDS]
    if "input_ids" in kinds:
        return "input_ids"
    if named := [name for name in _USUAL if name in ids]:
        return named[0]
    if TEXT in kinds.values():
        return None
    if unfit := [name for name in ("tokens", "token_ids") if name in kinds]:
        return unfit[0]
    if len(ids) == 1 and (ids[0] == "targets" or not meanings.says_more(ids[0])):
        return ids[0]
    return None


def damaged(path: str, cause: object) -> DataError:
    return DataError(f"{path} is truncated or damaged ({cause}). Copy or write it again.")


def with_nulls(path: str, name: str, ends: Ints) -> Lists:
    """Returns a column whose values cannot be read, which matters only if they are needed."""

    def refuse() -> NoReturn:
        raise DataError(
            f"{path} has nulls in its column {name!r}. Filter those rows out and save it again, or "
            "give it to `jaxlm-data prepare --task tokens --skip-bad`."
        )

    return Lists(ends, "", refuse)
