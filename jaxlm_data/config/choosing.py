"""A source's `documents`: from its keys to a view of its corpus."""

from collections.abc import Callable

import numpy as np

from jaxlm_data.arrays import NO_INTS
from jaxlm_data.config import schema
from jaxlm_data.config.conditions import Condition
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.id_files import read_ids
from jaxlm_data.rows.records import placeholders


class ForSides(schema.Documents):
    """A zip's `documents`, as each of its sides gets them."""

    sides: list[schema.Source]


def inherited(zipped: schema.Source, side: schema.Source) -> dict[str, ForSides]:
    """All sides choose the same documents, in the same order, or their rows would not match."""
    if side.documents is not None:
        raise ValueError("A side cannot choose its own documents. Move the key up to the zip.")
    if zipped.documents is None:
        return {}
    sides = list((zipped.sides or {}).values())
    if any(each.seed is not None for each in sides) and zipped.documents.shuffle:
        raise ValueError("The sides' documents are shuffled alike. Move seed up to the zip.")
    return {"documents": ForSides(**dict(zipped.documents), sides=sides)}


def chosen(
    corpus: Corpus,
    keys: schema.Documents,
    together: list[Corpus],
    resolved: Callable[[str], str],
) -> Corpus:
    """Returns a view of `corpus`. A condition must hold in all the corpora that go `together`."""
    conditions = [Condition(text) for text in keys.where or ()]
    for each in together:
        each.require_documents("The key documents")
    if len(counts := {each.num_documents for each in together}) > 1:
        raise ValueError(
            f"The sides need as many documents each, but have {counts}. Prepare them from the same "
            "records."
        )
    view, total = corpus.view, corpus.whole.view.count
    is_kept = np.ones(view.count, bool)
    for path in keys.drop or ():
        is_kept[view.places_of(read_ids(resolved(path), total))] = False
    listed = None
    if keys.select is not None:
        numbers = [read_ids(resolved(path), total) for path in keys.select]
        listed = view.places_of(np.concatenate([NO_INTS, *numbers]))
        is_listed = np.zeros(view.count, bool)
        is_listed[listed] = True
        is_kept &= is_listed
    for condition in conditions:
        having = [each for each in together if condition.applies_to(each)]
        for each in having or together:
            is_kept[placeholders(each)] = False  # a bad record has no values to judge
            is_kept[is_kept] = condition.holds(each, is_kept, keys.missing)
    if not is_kept.any():
        raise ValueError(f"documents leaves none of the {view.count} documents. Loosen it.")
    return corpus.select(is_kept if listed is None else listed[is_kept[listed]])
