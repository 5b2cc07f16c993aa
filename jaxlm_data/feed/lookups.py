"""What `Batches` can say of its steps without reading them."""

from __future__ import annotations

from numpy.typing import ArrayLike

from jaxlm_data.feed.locating import Tokens, locate
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.feed.tracing import Trace


class StepLookups:
    """The part of `Batches` that maps steps to rows, tokens and documents, and back."""

    schedule: Schedule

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
        is "rows". Skipped rows and the filler rows of a last batch do not count.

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
        return self.schedule.trace(step, row)

    def locate(
        self,
        source: str | None = None,
        *,
        document: ArrayLike | None = None,
        tokens: Tokens | None = None,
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
