"""The data card in `plan`'s report: which data each source is, for the record of a run."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.digests import digest
from jaxlm_data.inspect.runs import InspectedRun
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.samples import Samples
from jaxlm_data.rows.span_rows import SpanRows
from jaxlm_data.rows.tree import UNMIXED, ends, leaves_of
from jaxlm_data.urls import public_name

_MOST_SCANNED = 1 << 28  # tokens, only to count their documents


def add_data_card(report: dict[str, Any], run: InspectedRun) -> None:
    parts = [(report, run), *((report["evals"][name], each) for name, each in run.evals.items())]
    for part, each in parts:
        for name, leaf in leaves_of(each.schedule.given_rows).items():
            named = each.tokenizer_named("" if name == UNMIXED else name)
            part["sources"][name] |= _card_of(leaf, named)


def _card_of(leaf: Rows, named_tokenizer: str | None) -> dict[str, Any]:
    """Of a row's several corpora, it gives all the paths, and the first one's documents."""
    kinds = [node.rows for node in ends(leaf) if isinstance(node.rows, SpanRows)]
    corpora = [corpus for kind in kinds for corpus in kind.corpora]
    data = [each for k in kinds for each in ([k] if isinstance(k, Samples) else k.corpora)]
    fingerprints = list(dict.fromkeys(each.fingerprint for each in data))
    recorded = next(filter(None, (corpus.tokenizer for corpus in corpora)), None)
    stores = {corpus.store: None for corpus in corpora if corpus.store.identity is not None}
    paths = (
        shard.path for store in stores for shard in store.shards if shard.path not in store.lost
    )
    return {
        "paths": list(dict.fromkeys(paths)),
        "lost": [path for store in stores for path in store.lost],
        "fingerprint": digest(fingerprints) if fingerprints[1:] else next(iter(fingerprints), None),
        "tokenizer": recorded or (named_tokenizer and {"name": public_name(named_tokenizer)}),
        "documents": _count_documents(kinds[0], corpora[0]) if kinds else None,
    }


def _count_documents(kind: SpanRows, corpus: Corpus) -> int | None:
    """Returns None where they are unknown, or where only this count would need a long scan."""
    is_needed = corpus.has_stored_ends or "segment_ids" in kind.shapes
    if kind.stores_padding or not (is_needed or len(corpus.whole) <= _MOST_SCANNED):
        return None
    if corpus.store.lost and corpus.has_documents:  # whose placeholders are empty
        return int(np.count_nonzero(corpus.document_lengths))
    return corpus.num_documents
