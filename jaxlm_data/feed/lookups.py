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
        """Returns the number, in `rows`, of a step's first row."""
        return self.schedule.position(step)

    def tokens_seen(self, step: int) -> dict[str, int]:
        """Counts the slots that all hosts get before `step`, by the path of each leaf.

        Skipped and filler rows do not count. Without a mixture, the one path is "rows".

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(99)]), 4)
        >>> train = jd.Batches(jd.Mixture({"a": rows, "b": rows}, {"a": 1, "b": 3}), 8, tokens=1000)
        >>> len(train), train.tokens_seen(10)
        (32, {'a': 80, 'b': 240})
        """
        return self.schedule.tokens_seen(step)

    def trace(self, step: int, row: int) -> Trace:
        """Returns where a row comes from. `row` counts through all microbatches."""
        return self.schedule.trace(step, row)

    def locate(
        self,
        source: str | None = None,
        *,
        document: ArrayLike | None = None,
        tokens: Tokens | None = None,
        steps: range | None = None,
    ) -> list[tuple[int, int]]:
        """Returns the sorted (step, row) pairs that show a document or some tokens. It reads none.

        >>> corpus = jd.Corpus.from_documents([[1, 2, 3], [4, 5], [6, 7, 8]])
        >>> jd.Batches(jd.Examples(corpus, 4).repeat(2), size=2).locate(document=1)
        [(0, 1), (2, 0)]

        Args:
            source: A path such as "web/de", if there are several sources.
            document: Its number in the corpus as it was opened, or several numbers.
            tokens: A position or a range of them, in the corpus as it was opened.
            steps: Where to look. An infinite run needs it.

        Raises:
            ValueError: There is no such source, document or token.
        """
        return locate(self.schedule, source, document, tokens, steps)
