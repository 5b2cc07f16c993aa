"""The files that Hugging Face's `save_to_disk` writes beside its data."""

import json
import posixpath

from jaxlm_data.errors import DataError

INFO, STATE, SPLITS = "dataset_info.json", "state.json", "dataset_dict.json"


def is_metadata(path: str) -> bool:
    return posixpath.basename(path) in (INFO, STATE, SPLITS)


def is_cache(path: str) -> bool:
    return posixpath.basename(path).startswith("cache-")


def files_in(folder: str, state_text: str | bytes) -> list[str]:
    """Returns the data files that a folder's `state.json` lists, in order."""
    try:
        state = json.loads(state_text)
        names = [posixpath.basename(file["filename"]) for file in state["_data_files"]]
    except (ValueError, RecursionError, KeyError, TypeError) as error:
        raise DataError(
            f"{folder}/{STATE} does not list the data files ({error!r:.200}). Restore it, or save "
            "the data set again."
        ) from error
    if state.get("_indices_data_files"):
        raise DataError(
            f"{folder} keeps its order apart from its rows, as datasets 1.x did. Load it with "
            "that version, call flatten_indices(), and save it again."
        )
    return [f"{folder}/{name}" for name in names]
