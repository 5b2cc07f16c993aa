"""What the kinds share that give each record a row of its own: `Examples` and `Pairs`.

A record is a document, known by its number in the corpus as it was opened. That number must lead
back to the record and, where several corpora were made from the same records, to the same record
in each. So `prepare` writes an empty document, a *placeholder*, for a record that it leaves out.
"""

from collections.abc import Hashable

import numpy as np

from jaxlm_data.arrays import NO_INTS, Ints
from jaxlm_data.corpus.corpus import Corpus


class KeptDocuments:
    """Numbers the documents that are left when some, given in order, get no row."""

    def __init__(self, dropped: Ints) -> None:
        self.dropped = dropped
        self._kept_before = dropped - np.arange(len(dropped))

    def of_rows(self, rows: Ints) -> Ints:
        return rows + self._kept_before.searchsorted(rows, "right")

    def rows_of(self, documents: Ints) -> Ints:
        kept = np.setdiff1d(documents, self.dropped)
        return kept - self.dropped.searchsorted(kept)


def placeholders(corpus: Corpus) -> Ints:
    """Returns their places. In other tools' files, an empty document is a record like any other."""
    if not corpus.store.has_placeholders:
        return NO_INTS
    return np.flatnonzero(corpus.document_lengths == 0)


def require_whole_documents(corpus: Corpus, kind: str) -> None:
    if corpus is corpus.whole:
        return
    numbers = corpus.document_ids
    starts, stops = corpus.whole.document_bounds(numbers)
    if len(cut := numbers[corpus.document_lengths < stops - starts]):
        raise ValueError(
            f"{kind} needs whole documents, but a subset of the corpus cuts document {cut[0]} in "
            "two. Use split, which cuts between documents. A run that began on such a part can go "
            "on with a copy of it, from jd.write(part, folder)."
        )


def files_of(corpus: Corpus) -> Hashable:
    """Returns what is equal for all views and openings of the same stored tokens."""
    store = corpus.store
    return store if store.identity is None else store.identity["files"]
