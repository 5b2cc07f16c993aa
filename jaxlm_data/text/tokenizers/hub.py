"""Fetching a tokenizer's files from the Hugging Face hub."""

import fnmatch
import os
import warnings
from types import ModuleType

import numpy as np

from jaxlm_data import cache
from jaxlm_data.errors import DataError, optional
from jaxlm_data.text.tokenizers.config import CONFIG

# ----
# Fetching a tokenizer's files from the Hugging Face hub.
#
# Most of the files are optional, so one that could not be fetched must not pass for one that the
# repository lacks: the EOS or the chat template would change without a word.


# What may define a tokenizer, best first.
DEFINITIONS = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.txt")
_OTHERS = (
    CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


def download(repository: str) -> str:
    """Returns the path of the file that defines a tokenizer, with its other files beside it."""
    hub = optional("huggingface_hub", "tokenizers", "A tokenizer from the hub")
    try:
        # Mirrors answer for a missing file as for a failure, so only a listing tells them apart.
        listed = hub.list_repo_files(repository)
    except Exception as error:  # the hub's client has many kinds
        return _without_listing(hub, repository, type(error).__name__)
    definition = next((name for name in DEFINITIONS if name in listed), DEFINITIONS[0])
    path = _defining_file(hub, repository, definition)
    commit = os.path.basename(os.path.dirname(path))
    for pattern in _OTHERS:
        for name in fnmatch.filter(listed, pattern):
            try:
                hub.hf_hub_download(repository, name, revision=commit)
            except Exception as error:
                raise _not_fetched(repository, name, type(error).__name__) from error
    _listing(path, listed)
    return path


def _listing(path: str, listed: list[str] | None = None) -> list[str] | None:
    """Remembers the files of the commit that a path belongs to, or returns those remembered."""

    def build() -> cache.Pieces:
        if listed is None:
            raise LookupError
        return [("names", np.frombuffer("\n".join(listed).encode(), np.uint8))]

    try:
        names = cache.cached({"kind": "hub", "path": path}, build)["names"]
    except LookupError:
        return None
    return names.tobytes().decode().split("\n")


def _defining_file(hub: ModuleType, repository: str, name: str) -> str:
    try:
        return hub.hf_hub_download(repository, name)
    except Exception as error:
        raise DataError(
            f"The tokenizer {repository!r} is not 'bytes', 'characters', a file or module:name, "
            f"and the hub gave no {name} for it ({type(error).__name__}). Check the name and your "
            "access."
        ) from error


def _without_listing(hub: ModuleType, repository: str, reason: str) -> str:
    """Makes do with the hub's cache, and says so unless the user has asked for that."""
    cached = [name for name in DEFINITIONS if isinstance(_cached(hub, repository, name), str)]
    path = _defining_file(hub, repository, (cached or DEFINITIONS)[0])
    is_offline, listed = hub.constants.HF_HUB_OFFLINE, _listing(path)
    if listed is not None:
        needed = [name for pattern in _OTHERS for name in fnmatch.filter(listed, pattern)]
    else:  # offline, the user vouches for the cache, as with transformers
        needed = [] if is_offline else [name for name in _OTHERS if "*" not in name]
    for name in needed:
        if _cached(hub, repository, name) is None:  # the cache also remembers a true absence
            try:
                hub.hf_hub_download(repository, name)
            except Exception as error:
                if _cached(hub, repository, name) is None:
                    raise _not_fetched(repository, name, type(error).__name__) from error
    if not is_offline:
        warnings.warn(
            f"The hub did not list the files of {repository} ({reason}), so the copy in its cache "
            "is used.",
            stacklevel=2,
        )
    return path


def _cached(hub: ModuleType, repository: str, name: str) -> object:
    try:
        return hub.try_to_load_from_cache(repository, name)
    except ValueError:  # not a repository's name
        return None


def _not_fetched(repository: str, name: str, reason: str) -> DataError:
    return DataError(
        f"The hub gave no {name} for the tokenizer {repository!r} ({reason}). Try again when "
        "the hub can be reached."
    )
