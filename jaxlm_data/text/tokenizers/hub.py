"""Fetches a tokenizer's files from the Hugging Face hub, or finds them in the hub's cache.

Most of the files are optional, so one that could not be fetched must not pass for one that the
repository lacks: the EOS or the chat template would change without a word. In an outage,
`snapshot_download` may return a folder that an interrupted download left half filled. So the list
of each commit's files is kept, and the folder is checked against it.
"""

import fnmatch
import warnings
from pathlib import Path
from typing import Any

from jaxlm_data import cache
from jaxlm_data.errors import DataError, optional
from jaxlm_data.text.tokenizers.config import COMPANIONS, DEFINITIONS


def download(given: str) -> str:
    """Returns the path of the file that defines a tokenizer, with its companions beside it.

    Args:
        given: "org/name", or "org/name@revision" for a branch, a tag or a commit.
    """
    repository, at, named = given.partition("@")
    if at and not named:  # as from an unset variable, which must not pass for the main branch
        raise DataError(f"The tokenizer {given!r} has no revision after its @. Give one.")
    revision = named or None
    hub = optional("huggingface_hub", "tokenizers", "A tokenizer from the hub")
    outage, wanted = None, list(COMPANIONS)
    try:
        model = hub.model_info(repository, revision=revision)
    except Exception as error:  # the hub's client has many kinds
        outage = type(error).__name__
    else:
        wanted = _choose_files([file.rfilename for file in model.siblings])
        if not set(wanted) & set(DEFINITIONS):
            raise _no_tokenizer(given, None)
        _keep_names(repository, model.sha, wanted)  # first, in case the download is interrupted
    try:
        folder = hub.snapshot_download(
            repository,
            revision=revision,
            allow_patterns=wanted,
            local_files_only=bool(outage),
            tqdm_class=_without_bar(hub.utils.tqdm),
        )
    except Exception as error:
        if outage and not hasattr(error, "snapshot_path"):  # no part of it is in the cache
            raise _no_tokenizer(given, outage) from error
        raise _not_fetched(given, "a file", outage or type(error).__name__) from error

    is_offline, needed = hub.constants.HF_HUB_OFFLINE, _keep_names(repository, Path(folder).name)
    if needed is None:  # another program filled the cache. Offline, the user vouches for it.
        needed = [] if is_offline else [name for name in COMPANIONS if "*" not in name]
    for name in needed:
        # A file that is known to be absent does not give None.
        if hub.try_to_load_from_cache(repository, name, revision=revision) is None:
            raise _not_fetched(given, name, outage)
    found = [path for name in DEFINITIONS if (path := Path(folder, name)).is_file()]
    if not found:
        raise _no_tokenizer(given, outage)
    if outage and not is_offline:
        warnings.warn(
            f"The hub did not list the files of {given} ({outage}), so the copy in its cache "
            "is used.",
            stacklevel=2,
        )
    return str(found[0])


def _choose_files(listed: list[str]) -> list[str]:
    best = [name for name in DEFINITIONS if name in listed][:1]
    return [*best, *(name for pattern in COMPANIONS for name in fnmatch.filter(listed, pattern))]


def _keep_names(repository: str, commit: str, names: list[str] | None = None) -> list[str] | None:
    """Stores the files that a commit's tokenizer needs, if given, and returns what is stored."""

    def build() -> cache.Pieces:
        if names is None:
            raise LookupError
        return [("names", cache.json_piece(names))]

    try:
        entry = cache.cached({"kind": "hub", "repository": repository, "commit": commit}, build)
    except LookupError:
        return None
    return cache.json_in(entry["names"])


def _without_bar(tqdm: Any) -> type:
    """The hub's client would draw a progress bar at each load, even if it fetches nothing."""

    class Silent(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    return Silent


def _no_tokenizer(repository: str, reason: str | None) -> DataError:
    return DataError(
        f"The tokenizer {repository!r} is not 'bytes', 'characters', a file or module:name, and "
        f"the hub gave no {DEFINITIONS[0]} for it ({reason or 'it lists none'}). Check the name "
        "and your access."
    )


def _not_fetched(repository: str, name: str, reason: str | None) -> DataError:
    return DataError(
        f"The hub did not give {name} of the tokenizer {repository!r} ({reason or 'it failed'}). "
        "Try again when the hub can be reached. If the model is gated, check your access."
    )
