"""`Seen`: what a run has read before some step, and the file that holds it.

The file is a line of JSON with the format, the version and a hash of all that follows; a second
line with the `Progress` and the state; and then the packed ranges, to which the second line refers
by number.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm_data.arrays import Ints
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.known_shards import KnownShards, meets, places_of
from jaxlm_data.corpus.layout import require_corpus
from jaxlm_data.corpus.unread import Pieces, Unread
from jaxlm_data.digests import digest
from jaxlm_data.errors import DataError
from jaxlm_data.feed import progress as progresses
from jaxlm_data.feed.progress import Fate, MixtureProgress, Progress, SourceProgress, Tokens
from jaxlm_data.formats.base import check_version
from jaxlm_data.io.atomic import atomic
from jaxlm_data.io.files import require_file
from jaxlm_data.io.finding import PathLike, StorageOptions, look_up
from jaxlm_data.io.text import picking_apart, try_json
from jaxlm_data.order.ranges import Intervals, count_below, join_ranges, subtract_ranges
from jaxlm_data.order.steps import Past
from jaxlm_data.urls import public_name

MARK, VERSION = "jaxlm_data.seen", 1
_HEAD = 256  # bytes, which hold the first line
_AT_ONCE = 1 << 20  # documents
_REMEDY = "Restore it, or make it again with `jaxlm-data seen`."
_TOKEN_FIELDS = ("used", "excluded")


class Seen:
    """What a run has read before some step: for each source, its finished epochs, and which tokens
    of its current epoch have been scored. Give it to `Batches` as `after`, to go on with other
    data, rows or lengths, and neither lose nor repeat a token.

    Get one from `Batches.seen` or `Seen.load`, and do not construct it yourself. It knows a shard
    by its content, so the files may move, and others may join them.

    >>> corpus = jd.Corpus.from_documents([range(1, 10)])
    >>> seen = jd.Batches(jd.Windows(corpus, 2), size=1).seen(step=1)
    >>> later = jd.Batches(jd.Windows(corpus, 6), size=1, after=seen)
    >>> seen.step, later[1]["targets"].tolist()
    (1, [[4, 5, 6, 7, 8, 9]])

    Args:
        progress: How far the run has got, as `Batches.seen` works it out.
        state: The run's state at that step, which is also the attribute `state`.
    """

    def __init__(self, progress: Progress, state: dict[str, Any]) -> None:
        self.progress, self.state = progress, state

    def __repr__(self) -> str:
        return f"Seen(step={self.step}, sources={list(self.epochs)!r:.200})"

    @property
    def step(self) -> int:
        """The number of steps done, which is the first step of the next phase.

        >>> jd.Batches(jd.Windows(jd.Corpus.from_documents([range(9)]), 4), size=1).seen(1).step
        1
        """
        return self.progress.past.step

    @property
    def epochs(self) -> dict[str, int | None]:
        """How many epochs each source has finished, by paths such as "web/de". Without a mixture,
        the one key is "rows". It is None for a source that has no epoch of tokens, such as draws
        with replacement.

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(9)]), 4).repeat()
        >>> jd.Batches(rows, size=1).seen(5).epochs
        {'rows': 2}
        """
        present = (each for each in self.progress.sources if not each.is_retired)
        return {each.name: each.finished_epochs for each in present}

    def tokens(self, corpus: Corpus, *, source: str | None = None) -> Ints:
        """Counts, for each document of a corpus, how many of its tokens have been scored in the
        current epoch. Skipped rows do not count. A stored loss mask and transforms are not looked
        at, so a token counts even if they have masked it.

        >>> corpus = jd.Corpus.from_documents([[1, 2, 3], [4, 5, 6], [7, 8]])
        >>> jd.Batches(jd.Windows(corpus, 4), size=1).seen(1).tokens(corpus)
        array([2, 2, 0])

        Args:
            corpus: Any corpus or view that has documents. Shards that the run has not had count 0.
            source: One of `epochs`, to count only what that source has scored. By default, all do.

        Raises:
            TypeError: `corpus` is not a `Corpus`.
            ValueError: The corpus has no documents, there is no such source, or the source has no
                epoch of tokens.
        """
        require_corpus("corpus", corpus).require_documents("seen.tokens")
        used, table = self._used(corpus, source)
        with_firsts, inner = (
            progresses.in_whole((each for each in used if each.fate == Fate(True, firsts)), table)
            for firsts in (True, False)
        )
        scored, inner = join_ranges([with_firsts, inner]), subtract_ranges(inner, with_firsts)
        counts = np.empty(corpus.view.count, np.int64)
        for at in range(0, len(counts), _AT_ONCE):
            ids, starts, stops = corpus.view.extents(np.arange(at, min(at + _AT_ONCE, len(counts))))
            has_first = (starts < stops) & (starts == corpus.whole.bounds[ids])
            counts[at : at + _AT_ONCE] = _count_between(scored, starts, stops) - _count_between(
                inner, starts, starts + has_first
            )
        return counts

    def unread(self, corpus: Corpus, *, source: str | None = None, context: bool = True) -> Corpus:
        """Returns a view of the tokens that the current epoch has neither scored nor skipped.

        The unread rest of a half-read document is a document of its own. It begins with the token
        before it, as context, which rows of this view do not score again.

        >>> corpus = jd.Corpus.from_documents([[1, 2, 3], [4, 5, 6], [7, 8]])
        >>> rest = jd.Batches(jd.Windows(corpus, 4), size=1).seen(1).unread(corpus)
        >>> rest[:].tolist(), rest.document_ids.tolist()
        ([5, 6, 7, 8], [1, 2])

        Args:
            corpus: Any corpus or view. Shards that the run has not had are all unread.
            source: One of `epochs`, to go only by what that source has read. By default, all count.
            context: False leaves out the tokens of context, for rows without next-token targets.

        Raises:
            TypeError: `corpus` is not a `Corpus`.
            ValueError: Nothing is left, there is no such source, or the source has no epoch of
                tokens.
        """
        used, table = self._used(require_corpus("corpus", corpus), source)
        if not used:
            return corpus
        view = _unread_view(corpus, used, table, bool(context) and "labels" not in corpus.columns)
        if not view.size:
            raise ValueError(
                f"The run has read all of {corpus!r} in its current epoch. Use the corpus itself "
                "for another epoch."
            )
        return corpus._through(view)

    def _used(self, corpus: Corpus, source: str | None) -> tuple[list[Tokens], Ints]:
        """Returns what bears on a corpus, and the run table from it to the known shards."""
        table, sources = self.progress.shards.copy().add(corpus), self.progress.sources
        if source is not None:
            if source not in self.epochs:
                raise ValueError(f"source must be one of {list(self.epochs)}, but is {source!r}.")
            sources = [each for each in sources if each.name == source and not each.is_retired]
        holders = _holders(sources, corpus, table)
        for each in sources if source is not None else holders:
            if each.no_epoch and each.position:
                raise ValueError(
                    f"Source {each.name!r} has no epoch of tokens, since {each.no_epoch}. Use "
                    "batches.locate to find its documents, or give another source=."
                )
        return [some for each in holders if not each.is_finished for some in each.used], table

    def count_read(self, corpus: Corpus) -> int:
        """Counts the tokens of a view that are known to have been read, which are those of each
        source's latest epoch."""
        table = self.progress.shards.copy().add(corpus)
        holders = _holders(self.progress.sources, corpus, table)
        scored = [some for each in holders for some in each.used if some.fate.is_scored]
        return len(corpus) - _unread_view(corpus, scored, table, False).size if scored else 0

    def save(self, path: PathLike) -> None:
        """Writes the one file that a later phase needs of the earlier ones.

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(99)]), 4)
        >>> jd.Batches(rows, size=2).seen(3).save("seen-3")
        >>> jd.Seen.load("seen-3").step
        3

        Args:
            path: A local file, which is written whole or not at all.

        Raises:
            ValueError: `path` is a URL.
            OSError: The file cannot be written.
        """
        if "://" in os.fspath(path):
            raise ValueError(
                f"{public_name(os.fspath(path))} is a URL. Save to a local file, and upload that."
            )
        blocks: dict[bytes, int] = {}

        def refer(tokens: Sequence[Tokens]) -> list[list[Any]]:
            return [[*fate, blocks.setdefault(packed, len(blocks))] for fate, packed in tokens]

        past, shards, sources, mixtures, tokens_seen, exclusions, lists = self.progress
        facts = {
            "past": past._asdict(),
            "shards": shards.shards,
            "corpora": shards.corpora,
            "sources": [
                each._asdict() | {field: refer(getattr(each, field)) for field in _TOKEN_FIELDS}
                for each in sources
            ],
            "mixtures": {name: each._asdict() for name, each in mixtures.items()},
            "tokens_seen": tokens_seen,
            "exclusions": exclusions,
            "lists": lists,
            "state": self.state,
            "blocks": list(map(len, blocks)),
        }
        body = [json.dumps(facts).encode(), b"\n", *blocks]
        head = {"format": MARK, "version": VERSION, "sha256": _sha256(body)}
        with atomic(Path(path)) as temporary, open(temporary, "wb") as file:
            file.writelines([json.dumps(head).encode(), b"\n", *body])

    @classmethod
    def load(cls, path: PathLike, *, storage_options: StorageOptions = None) -> Seen:
        """Reads a file that `save` or `jaxlm-data seen` has written.

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(99)]), 4)
        >>> jd.Batches(rows, size=2).seen(3).save("seen-3")
        >>> jd.Seen.load("seen-3")
        Seen(step=3, sources=['rows'])

        Args:
            path: A file or a URL.
            storage_options: Passed to fsspec for a URL.

        Raises:
            DataError: The file is missing, damaged, of a later version, or no such file at all.
        """
        system, name = look_up(path, storage_options)
        file = require_file(system, name, _REMEDY)
        line = file.head(_HEAD).partition(b"\n")[0]
        if not _is_ours(line):
            raise DataError(
                f"{name} is not a file from `jaxlm-data seen` or seen.save, or is damaged. For a "
                f"loader's state, run that command on it first. {_REMEDY}"
            )
        with picking_apart(name, _REMEDY):
            head, body = json.loads(line), file.head(file.size)[len(line) + 1 :]
            check_version(name, head["version"], VERSION)
            if head != {"format": MARK, "version": VERSION, "sha256": _sha256([body])}:
                raise ValueError("it fails its checksum")
            return cls(*_parse(body))


def check_destination(path: str, earlier: Seen | None) -> None:
    """Fails before the work, and keeps a slip from replacing a config, a state or `earlier`."""
    file = Path(path)
    if "://" not in path and not file.parent.is_dir():
        raise ValueError(f"There is no folder {file.parent} to save in. Make it first.")
    if file.is_dir():
        raise ValueError(f"{path} is a folder. Give --out the name of a file.")
    if file.exists() and file.stat().st_size:
        with open(file, "rb") as opened:
            if not _is_ours(opened.read(_HEAD)):
                raise ValueError(
                    f"{path} exists, and is no file that seen wrote. Give --out another name."
                )
        with contextlib.suppress(DataError):
            if earlier is not None and Seen.load(path).step <= earlier.step:
                raise ValueError(
                    f"{path} is what an earlier phase left, and this run's checkpoints need it to "
                    "resume. Give --out another name."
                )


def _is_ours(head: bytes) -> bool:
    first = try_json(head.partition(b"\n")[0])
    return isinstance(first, dict) and first.get("format") == MARK


def _sha256(parts: Sequence[bytes]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(part)
    return total.hexdigest()


def _parse(body: bytes) -> tuple[Progress, dict[str, Any]]:
    end = body.index(b"\n")
    facts = json.loads(body[:end])
    edges = itertools.accumulate(facts["blocks"], initial=end + 1)
    blocks = [body[start:stop] for start, stop in itertools.pairwise(edges)]
    for source, field in itertools.product(facts["sources"], _TOKEN_FIELDS):
        source[field] = tuple(Tokens(Fate(*fate), blocks[i]) for *fate, i in source[field])
    progress = Progress(
        Past(**facts["past"]),
        KnownShards(facts["shards"], facts["corpora"]),
        [SourceProgress(**each) for each in facts["sources"]],
        {name: MixtureProgress(**each) for name, each in facts["mixtures"].items()},
        facts["tokens_seen"],
        facts["exclusions"],
        facts["lists"],
    )
    return progress, facts["state"]


def _count_between(ranges: Intervals, starts: Ints, stops: Ints) -> Ints:
    below = count_below(ranges, np.concatenate([starts, stops]))
    return below[len(starts) :] - below[: len(starts)]


def _holders(
    sources: Sequence[SourceProgress], corpus: Corpus, table: Ints
) -> list[SourceProgress]:
    """Returns the sources that have had any shard of a corpus."""
    shards = places_of(corpus, table)
    return [each for each in sources if meets(each.shards, shards)]


def _unread_view(corpus: Corpus, used: Sequence[Tokens], table: Ints, has_context: bool) -> Unread:
    name = digest([progresses.digest_of(used), table.tolist(), has_context])
    return Unread(corpus.view, name, functools.partial(_rest_of, corpus, used, table, has_context))


def _rest_of(corpus: Corpus, used: Sequence[Tokens], table: Ints, has_context: bool) -> Pieces:
    """A piece that begins with its document needs no context, unless nothing precedes it here."""
    whole = np.array([0]), np.array([len(corpus)])
    starts, stops = subtract_ranges(whole, progresses.used_up(corpus, used, table))
    if has_context and len(starts) and (starts[0], stops[0]) == (0, 1):  # which is no target
        starts, stops = starts[1:], stops[1:]
    unread = int((stops - starts).sum())
    needs = (starts > 0) & has_context
    if corpus.has_documents:
        is_inside = corpus.bounds[corpus.bounds.searchsorted(starts)] != starts
        is_inside[:1] |= any(each.fate.has_firsts for each in used)
        needs &= is_inside
    starts = starts - needs
    return Pieces(starts, stops, starts[needs], unread, len(corpus))
