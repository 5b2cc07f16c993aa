"""Fetching a tokenizer's files from the Hugging Face hub."""

import fnmatch
import os
import warnings
from types import ModuleType

from jaxlm_data.errors import DataError, optional

# What may define a tokenizer, best first.
DEFINITIONS = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.txt")
_CONFIG = "tokenizer_config.json"
_OTHERS = (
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
    path = _definition(hub, repository, definition)
    commit = os.path.basename(os.path.dirname(path))
    for pattern in (_CONFIG, *_OTHERS):
        for name in fnmatch.filter(listed, pattern):
            try:
                hub.hf_hub_download(repository, name, revision=commit)
            except Exception as error:
                raise _not_fetched(repository, name, type(error).__name__) from error
    return path


def _definition(hub: ModuleType, repository: str, name: str) -> str:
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
    path = _definition(hub, repository, (cached or DEFINITIONS)[0])
    if hub.constants.HF_HUB_OFFLINE:
        return path
    try:
        hub.hf_hub_download(repository, _CONFIG)
    except Exception as error:
        if _cached(hub, repository, _CONFIG) is None:  # the cache also remembers a true absence
            raise _not_fetched(repository, _CONFIG, type(error).__name__) from error
    warnings.warn(
        f"The hub did not list the files of {repository} ({reason}), so only those in its cache "
        "are used, and a chat template or added tokens may be missing. Set HF_HUB_OFFLINE=1 if "
        "the cache is whole.",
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
        f"The hub gave no {name} for the tokenizer {repository!r} ({reason}). Try again, or set "
        "HF_HUB_OFFLINE=1 to use only the files in its cache."
    )
