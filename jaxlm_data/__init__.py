"""Exact, fast, resumable token batches for language-model training in JAX.

Names are imported when first used, so commands that need no grain or JAX start quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxlm_data.config import Config as Config
    from jaxlm_data.config import load_config as load_config
    from jaxlm_data.errors import DataError as DataError
    from jaxlm_data.errors import ResumeError as ResumeError
    from jaxlm_data.feed.batches import Batches as Batches
    from jaxlm_data.feed.loader import Loader as Loader
    from jaxlm_data.feed.model import bidirectional_mask as bidirectional_mask
    from jaxlm_data.feed.model import causal_mask as causal_mask
    from jaxlm_data.feed.model import to_maxtext as to_maxtext
    from jaxlm_data.jobs.look import info as info
    from jaxlm_data.jobs.look import verify as verify
    from jaxlm_data.jobs.prepare import prepare as prepare
    from jaxlm_data.jobs.write import write as write
    from jaxlm_data.review.report import plan as plan
    from jaxlm_data.review.show import show as show
    from jaxlm_data.rows.base import Rows as Rows
    from jaxlm_data.rows.masked import Masked as Masked
    from jaxlm_data.rows.mixture import Mixture as Mixture
    from jaxlm_data.rows.packed import Packed as Packed
    from jaxlm_data.rows.pairs import Pairs as Pairs
    from jaxlm_data.rows.samples import Samples as Samples
    from jaxlm_data.rows.windows import RandomWindows as RandomWindows
    from jaxlm_data.rows.windows import Windows as Windows
    from jaxlm_data.storage.corpus import Corpus as Corpus
    from jaxlm_data.text.characters import Characters as Characters
    from jaxlm_data.text.characters import load_graphcore as load_graphcore
    from jaxlm_data.text.tokenizers import Tokenizer as Tokenizer
    from jaxlm_data.text.tokenizers import load_tokenizer as load_tokenizer

__version__ = "0.1.0"

_EXPORTS = {
    "config": ("Config", "load_config"),
    "errors": ("DataError", "ResumeError"),
    "feed.batches": ("Batches",),
    "feed.loader": ("Loader",),
    "feed.model": ("bidirectional_mask", "causal_mask", "to_maxtext"),
    "jobs.look": ("info", "verify"),
    "jobs.prepare": ("prepare",),
    "jobs.write": ("write",),
    "review.report": ("plan",),
    "review.show": ("show",),
    "rows.base": ("Rows",),
    "rows.masked": ("Masked",),
    "rows.mixture": ("Mixture",),
    "rows.packed": ("Packed",),
    "rows.pairs": ("Pairs",),
    "rows.samples": ("Samples",),
    "rows.windows": ("RandomWindows", "Windows"),
    "storage.corpus": ("Corpus",),
    "text.characters": ("Characters", "load_graphcore"),
    "text.tokenizers": ("Tokenizer", "load_tokenizer"),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxlm_data' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"jaxlm_data.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
