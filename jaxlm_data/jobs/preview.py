"""The first documents of a job, as text that is safe to print."""

import itertools
import os

import numpy as np

from jaxlm_data.jobs.encode import Encoder
from jaxlm_data.terminal import harmless, inert
from jaxlm_data.text.base import BaseTokenizer, Ids
from jaxlm_data.text.encoding import Counts
from jaxlm_data.text.recipe import Recipe
from jaxlm_data.text.records import Reader

_EDGE = 500  # tokens that are shown at each end of a long text, which may be a whole book


def preview_text(reader: Reader, recipe: Recipe, count: int) -> str:
    """Decodes the very ids that would be stored, and marks those that would be scored."""
    sides = []
    for name, task in recipe.outputs.items():
        encoder, shown = Encoder(reader, [], task, recipe.encoding), []
        documents = reader.documents(reader.files, task.parse, Counts())
        for placed in itertools.islice((each for each in documents if each[2] is not None), count):
            (columns, _), _ = encoder.encode([placed])
            tokens, (piece, number, _) = columns["tokens"], placed
            mask = columns.get("loss_mask", np.ones_like(tokens))
            title = " ".join(filter(None, [inert(piece.place(number)), name]))
            if "loss_mask" in columns or len(tokens) <= 4 * _EDGE:
                text = _marked(tokens, mask, recipe.encoding.tokenizer)
            else:
                text = _ends(tokens, recipe.encoding.tokenizer)
            lines = text.split("\n")
            shown.append(
                f"{title}: {len(tokens):,} tokens, {mask.sum():,} scored\n"
                + "\n".join(f"  | {line}" for line in lines)
            )
        sides.append(shown)
    return "\n".join(itertools.chain(*zip(*sides, strict=True))) or "There are no documents."


def _ends(tokens: Ids, tokenizer: BaseTokenizer) -> str:
    first, last = (
        harmless(tokenizer.decode(e.tolist())) for e in (tokens[:_EDGE], tokens[-_EDGE:])
    )
    return f"⟦scored⟧{first}\n⟦{len(tokens) - 2 * _EDGE:,} more tokens⟧\n{last}⟦/scored⟧"


def _marked(tokens: Ids, mask: Ids, tokenizer: BaseTokenizer) -> str:
    """Each run is decoded with all before it, which keeps the space at its start."""
    parts, before, stop = [], "", 0
    for is_scored, run in itertools.groupby(mask.tolist()):
        stop += len(list(run))
        text = tokenizer.decode(tokens[:stop].tolist())
        added = harmless(text[len(os.path.commonprefix([before, text])) :])  # noqa: RUF071
        parts.append(f"⟦scored⟧{added}⟦/scored⟧" if is_scored else added)
        before = text
    return "".join(parts)
