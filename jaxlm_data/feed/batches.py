"""`Batches`: the global batch of every step, as a grain dataset.

This is the public face of a `Schedule`, which does the work. They are apart because importing grain
imports JAX, and the commands need neither.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import grain
from numpy.typing import ArrayLike

from jaxlm_data.arrays import Batch
from jaxlm_data.feed.derived import BatchDataset
from jaxlm_data.feed.exclusions import Exclude
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.feed.seen import Seen
from jaxlm_data.feed.state import State
from jaxlm_data.feed.step_plan import read_step
from jaxlm_data.feed.trace import TokenRange, Trace, locate, row_at
from jaxlm_data.io.finding import PathLike
from jaxlm_data.reprs import call_text
from jaxlm_data.rows.base import ENDLESS, Rows
from jaxlm_data.rows.index_rows import Repeat


class Batches(BatchDataset):
    """The global batch of every training step, as a `grain.MapDataset`. `batches[step]` reads that
    step's dict of NumPy arrays directly, without going through the steps before it.

    >>> train = jd.Batches(jd.Windows(jd.Corpus.from_documents([range(17)]), 4), size=2)
    >>> len(train), train[1]["tokens"].tolist()
    (2, [[8, 9, 10, 11], [12, 13, 14, 15]])
    >>> rows = jd.Examples(jd.Corpus.from_documents([range(3), range(4), range(8)]), 8)
    >>> [batch["tokens"].shape for batch in jd.Batches(rows, size=2, epochs=2, buckets=[4, 8])]
    [(2, 4), (2, 8), (2, 4), (2, 8)]

    Args:
        rows: The rows to batch, in order. Shuffle, repeat and mix them first.
        size: The global batch size in rows, or {step: size} to change it during the run.
        steps: The number of steps; by default as many as the rows fill, which may be infinite.
        remainder: What to do with a last batch that is not full: "pad" it with *filler rows*, whose
            `mask` is 0, or "drop" it.
        skip: Ranges of steps whose rows are left out, such as `[range(100, 110)]` after a loss
            spike. Later rows move up, so step numbers have no gaps. Each range uses the step
            numbers that result from the skips before it.
        microbatches: For gradient accumulation, gives arrays of shape [microbatches, size /
            microbatches, length]. The real rows of a padded last batch are spread evenly over them.
        length: A sequence-length schedule, as {step: length}. From that step on, each row is split
            into shorter rows of that length, so the tokens in a step stay the same.
        filler: {column: value} for other columns to overwrite in filler rows, such as weights that
            a `map` has made. Built-in rows need none.
        exclude: {step: {source: documents}} turns those documents into padding from that step on,
            and changes nothing else. Documents are given by their numbers in the corpus as it was
            opened. Without a mixture, write {step: documents}.
        tokens: A token budget, in place of `steps`: the run has the fewest steps that hold this
            many tokens, padding included. It may be written as 2e12 or "2T".
        after: Makes this a later *phase* of a run, after a `Seen` or the path of one. Its first
            step is `seen.step`, and `steps`, `tokens` and every schedule count from the start of
            the whole run. An unchanged source goes on in its own order. Any other first reads what
            its epoch has left unread, and then whole epochs.
        epochs: How many passes to make over the rows, up to 100,000. Unlike with `rows.repeat`,
            each ends on a batch, by `remainder`, so a finished run can resume with more.
        buckets: Sequence lengths. Each global batch has its padding cut off, to the shortest that
            holds all its rows, or else stays whole. Use it with `shuffle(seed, group=size)`.

    Attributes:
        rows: The rows that are batched, through all `epochs`.

    Raises:
        TypeError: `rows` is not rows, or another argument has the wrong type.
        ValueError: The rows fill no batch, or fewer than `steps` or `tokens`; the run would exceed
            a mixture's `max_epochs`; `microbatches` does not divide the batch size; a `length` does
            not divide the rows' length; `filler` or `exclude` names something that does not
            exist; `epochs` has infinite rows; or `buckets` has rows whose padding is not known.
        ResumeError: With `after`, a source has changed that has no epoch of tokens.
        DataError: The file of `after` is missing or damaged.
        IndexError: In `batches[step]`, the step is out of range, or of an earlier phase.
    """

    def __init__(
        self,
        rows: Rows,
        size: int | Mapping[int, int],
        *,
        steps: int | None = None,
        remainder: str = "pad",
        skip: Iterable[range] = (),
        microbatches: int | None = None,
        length: int | Mapping[int, int] | None = None,
        filler: Mapping[str, float] | None = None,
        exclude: Exclude | None = None,
        tokens: float | str | None = None,
        after: Seen | PathLike | None = None,
        epochs: int | None = None,
        buckets: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.schedule = Schedule(
            rows,
            size,
            steps=steps,
            remainder=remainder,
            skip=skip,
            microbatches=microbatches,
            length=length,
            filler=filler,
            exclude=exclude,
            tokens=tokens,
            after=after,
            epochs=epochs,
            buckets=buckets,
        )
        self.rows = self.schedule.rows

    def __len__(self) -> int:
        return len(self.schedule)

    def __getitem__(self, step: int | slice) -> Any:
        if isinstance(step, slice):
            return self.slice(step)
        return read_step(self.schedule, self.schedule.step_at(step))

    @property
    def steps_per_epoch(self) -> int:
        """The number of steps in one whole epoch, such as for a learning-rate schedule.

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(21)]), 4)
        >>> train = jd.Batches(rows.shuffle(0), size=2, epochs=4)
        >>> len(rows), train.steps_per_epoch, len(train)
        (5, 3, 12)

        Raises:
            ValueError: The rows are infinite, or are repeated without `epochs`; or the batch size
                changes.
        """
        return self.schedule.steps_per_epoch()

    def shard(self, host: int, hosts: int, *, pad: bool = False) -> Self:
        """Returns one host's contiguous part of every batch, or of every microbatch. A `Loader`
        with a `sharding` does this by itself.

        >>> train = jd.Batches(jd.Windows(jd.Corpus.from_documents([range(17)]), 4), size=4)
        >>> train.shard(host=1, hosts=2)[0]["tokens"].tolist()
        [[8, 9, 10, 11], [12, 13, 14, 15]]
        >>> [train.shard(host, 3, pad=True)[0]["mask"][:, 0].tolist() for host in range(3)]
        [[1, 1], [1, 1], [0, 0]]

        Args:
            host: This host's index, such as `jax.process_index()`.
            hosts: The number of hosts, such as `jax.process_count()`.
            pad: Ends a batch that does not divide among the hosts with filler rows, whose `mask` is
                0. The real rows and the state are unchanged.

        Raises:
            TypeError: An argument is not an integer.
            ValueError: `host` is not from 0 to `hosts` - 1, or the batch size at some step does not
                divide among the hosts; or with `pad`, the rows have no mask.
        """
        return self.with_schedule(self.schedule.shard(host, hosts, pad))

    @classmethod
    def of(cls, schedule: Schedule) -> Self:
        batches = cls.__new__(cls)
        BatchDataset.__init__(batches)
        return batches.with_schedule(schedule)

    def with_schedule(self, schedule: Schedule) -> Self:
        changed = copy.copy(self)
        changed.schedule, changed.rows = schedule, schedule.rows
        return changed

    def replay(self, state: State) -> Self:
        """Returns these batches with every `reweight` that a saved state records, so that they are
        the batches that its run really saw.

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(99)]), 4)
        >>> train = jd.Batches(jd.Mixture({"a": rows, "b": rows}, {"a": 1, "b": 0}), size=2)
        >>> with iter(jd.Loader(train, start=5)) as iterator:
        ...     iterator.reweight({"b": 1})
        ...     state = iterator.get_state()
        >>> train.trace(5, 0).source, train.replay(state).trace(5, 0).source
        ('a', 'b')

        Args:
            state: A dict from an iterator's `get_state`, or from `state`.

        Raises:
            ResumeError: The state is malformed, or these batches differ from its run's before its
                step.
        """
        return self.with_schedule(self.schedule.replay(state))

    @property
    def reweights(self) -> dict[int, dict[str, float]]:
        """The weights of each `reweight` that these batches follow, as {step: {source: weight}}.
        Weights of zero are left out.

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(99)]), 4)
        >>> train = jd.Batches(jd.Mixture({"a": rows, "b": rows}, {"a": 1, "b": 1}), size=2)
        >>> with iter(jd.Loader(train, start=5)) as iterator:
        ...     iterator.reweight({"a": 0, "b": 1})
        ...     iterator.batches.reweights
        {5: {'b': 1.0}}
        """
        return {step: dict(weights) for step, _, weights in self.schedule.history.reweights}

    def delivered(self) -> Rows:
        """Returns the rows of all the steps as `Rows`, in order, without skipped or filler rows.

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(99)]), 4)
        >>> len(jd.Batches(rows, size=2, steps=3).delivered())
        6

        Raises:
            ValueError: The run is infinite, or excludes documents.
        """
        return self.schedule.delivered()

    def state(self, step: int) -> dict[str, Any]:
        """Returns the checkpoint state that resumes at a step, as a small JSON dict. It holds the
        step, and the settings and data fingerprints that decided the steps before it.

        >>> train = jd.Batches(jd.Windows(jd.Corpus.from_documents([range(17)]), 4), size=2)
        >>> next(iter(jd.Loader(train, state=train.state(1))))["tokens"].tolist()
        [[8, 9, 10, 11], [12, 13, 14, 15]]

        Args:
            step: The next step to train on, which is the number of steps done.

        Raises:
            TypeError: `step` is not an integer.
            ValueError: `step` is negative, or more than the number of steps.
        """
        return self.schedule.state(step)

    def check(self, state: State) -> int:
        """Checks that a saved state can resume exactly with these batches, and returns its step.
        Settings that affect only later steps may differ.

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(99)]), 4)
        >>> state = jd.Batches(rows, size=2).state(3)
        >>> jd.Batches(rows, size={0: 2, 3: 4}).check(state)
        3

        Args:
            state: A dict from an iterator's `get_state`, or from `state`.

        Raises:
            ResumeError: The state is malformed, or these batches differ from its run's before its
                step.
        """
        self.schedule.replay(state)
        return state["step"]

    def seen(self, step: int | State) -> Seen:
        """Returns what the steps before one have read, for a later phase of the run to go on
        `after`. It follows the order by arithmetic, and reads no batch.

        >>> corpus = jd.Corpus.from_documents([range(99)])
        >>> seen = jd.Batches(jd.Windows(corpus, 4).shuffle(0).repeat(), size=2).seen(5)
        >>> later = jd.Batches(jd.Windows(corpus, 16).shuffle(0).repeat(), 1, steps=9, after=seen)
        >>> [batch["tokens"].shape for batch in later]
        [(1, 16), (1, 16), (1, 16), (1, 16)]

        Args:
            step: The number of steps done; or better, the run's saved state. That is checked
                against these batches, and its reweights are followed.

        Raises:
            TypeError: `step` is neither an integer nor a state.
            ValueError: `step` is before these batches' first, or more than the number of steps.
            ResumeError: The state is malformed, or these batches differ from its run's.
        """
        return self.schedule.seen(step)

    def position(self, step: int) -> int:
        """Returns the index in `rows` of a step's first row, allowing for skips and changes of
        batch size. Use it to turn a step into a row for `stages_by_row`.

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(99)]), 4).repeat()
        >>> jd.Batches(rows, size={0: 4, 10: 8}).position(12)
        56

        Args:
            step: Any step, even one beyond the end of the run.

        Raises:
            TypeError: `step` is not an integer.
            ValueError: `step` is negative.
        """
        return self.schedule.position(step)

    def tokens_seen(self, step: int) -> dict[str, int]:
        """Counts the tokens that all hosts together get before a step, padding included, as a dict
        by source.

        The keys are the paths in `Mixture.leaves`, such as "web/de". Without a mixture, the one key
        is "rows". Skipped rows and filler rows do not count. Earlier phases do, and a source that
        only they had keeps its key. With `buckets`, a row counts at its full length.

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(99)]), 4)
        >>> train = jd.Batches(jd.Mixture({"a": rows, "b": rows}, {"a": 1, "b": 3}), 8, tokens=1000)
        >>> len(train), train.tokens_seen(10)
        (32, {'a': 80, 'b': 240})

        Args:
            step: The number of steps done.

        Raises:
            TypeError: `step` is not an integer.
            ValueError: `step` is negative or more than the number of steps, or the rows' columns do
                not show a sequence length.
        """
        return self.schedule.tokens_seen(step)

    def trace(self, step: int, row: int) -> Trace:
        """Returns where one row of a batch comes from: its source, epoch, documents and positions
        in files. It helps to find the data behind a loss spike.

        >>> corpus = jd.Corpus.from_documents([[1, 2, 3], [4, 5], [6, 7, 8]])
        >>> trace = jd.Batches(jd.Windows(corpus, 4).repeat(), size=2).trace(step=1, row=1)
        >>> trace.epoch, trace.documents, trace.spans
        (1, [1, 2], [('<memory>', 4, 8)])

        Args:
            step: The step.
            row: The row's index in that step's batch, counted through all microbatches. After
                `shard`, it is the index in that host's part.

        Returns:
            A `Trace`, with `source`, `epoch`, `spans`, `padding` and `documents`.

        Raises:
            IndexError: `step` or `row` is out of range.
            TypeError: One of them is not an integer.
        """
        return row_at(self.schedule, step, row).trace()

    def locate(
        self,
        source: str | None = None,
        *,
        document: ArrayLike | None = None,
        tokens: TokenRange | None = None,
        steps: range | None = None,
    ) -> list[tuple[int, int]]:
        """Returns the sorted (step, row) pairs at which the run sees a document or some tokens,
        without reading any batch. It is the inverse of `trace`.

        >>> corpus = jd.Corpus.from_documents([[1, 2, 3], [4, 5], [6, 7, 8]])
        >>> jd.Batches(jd.Examples(corpus, 4).repeat(2), size=2).locate(document=1)
        [(0, 1), (2, 0)]

        Args:
            source: The source's name, or a path such as "web/de" in nested mixtures. Leave it out
                if there is only one.
            document: A document's number in the corpus as it was opened, or several numbers.
            tokens: In place of `document`: a token's position in the corpus as it was opened, or a
                `range` of positions.
            steps: The range of steps to search; by default all. An infinite run needs it.

        Raises:
            TypeError: The documents or the position are not integers.
            ValueError: There is no such source, document or token; the source is not made from a
                corpus; both or neither of `document` and `tokens` are given; or the run is infinite
                and `steps` is None.
        """
        return locate(self.schedule, source, document, tokens, steps)

    def __repr__(self) -> str:
        schedule, rows, sizes = self.schedule, self.rows, self.schedule.steps.sizes.by_start
        call = call_text(
            Batches,
            repr(rows.parent if schedule.epochs and isinstance(rows, Repeat) else rows),
            size=sizes if len(sizes) > 1 else sizes[0],
            steps=None if len(self) == ENDLESS else len(self),
            **({"gaps": gaps} if (gaps := schedule.steps.skipped_before(ENDLESS)) else {}),
            microbatches=schedule.microbatches,
            length=schedule.lengths and schedule.lengths.by_start,
            exclude=schedule.exclusions.describe(ENDLESS) or None,
            **({"reweights": schedule.history.digest[:16]} if schedule.history.reweights else {}),
            filler=schedule.given_filler or None,
            after=schedule.after,
            epochs=schedule.epochs,
            remainder=schedule.remainder if schedule.epochs else "pad",
            buckets=schedule.buckets and schedule.buckets.lengths,
        )
        for host, hosts, multiple in schedule.shards:
            if hosts > 1:
                call += f".shard({host}, {hosts}{', pad=True' if multiple > 1 else ''})"
        return call

    def __str__(self) -> str:
        return "Batches"

    def __iter__(self) -> Iterator[Batch]:
        from jaxlm_data.feed.loader import Loader

        return iter(Loader(self))

    @property
    def _element_spec(self) -> dict[str, Any]:  # what grain's `get_element_spec` reads
        spec = grain.experimental.ShapeDtypeStruct
        return {name: spec(*column) for name, column in self.schedule.columns().items()}

    def repeat(
        self,
        num_epochs: int | None = None,
        *,
        epochs: int | None = None,
        reseed_each_epoch: bool = False,
    ) -> grain.MapDataset:
        """Returns a grain dataset that gives the very same batches again. For a new order in each
        epoch, or for a `Loader`, repeat the rows instead.

        >>> train = jd.Batches(jd.Windows(jd.Corpus.from_documents([range(17)]), 4), size=2)
        >>> [int(batch["tokens"][0, 0]) for batch in train.repeat(2)]
        [0, 8, 0, 8]

        Args:
            num_epochs: How many passes to make. None repeats forever.
            epochs: Another name for `num_epochs`, as in `Rows.repeat`.
            reseed_each_epoch: Accepted as in grain, but has no effect.

        Raises:
            ValueError: `num_epochs` is not positive, or the batches are already infinite.
        """
        passes = epochs if num_epochs is None else num_epochs
        return super().repeat(passes, reseed_each_epoch=False)
