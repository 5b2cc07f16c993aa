"""The folders that Hugging Face's `save_to_disk` and TFDS write: which files are data, in order."""

import os
import re
from collections.abc import Sequence

from jaxlm_data.errors import DataError
from jaxlm_data.formats.saved_datasets import INFO, SPLITS, STATE, files_in
from jaxlm_data.io.files import LOCAL
from jaxlm_data.io.joining import TFDS_SHARD
from jaxlm_data.text.inputs import whole_text

_METADATA = re.compile(
    r"(dataset_info|state|features|metadata|nondeterministic_order)\.json|LICENSE|cache-.*\.arrow"
    r"|.*\.(labels|vocab)\.txt|.*\.(lock|subwords|tokens)|.*-of-\d+_index\.json"
)


class DatasetFolders:
    """Looks once at the folder of each file that it is asked about."""

    def __init__(self) -> None:
        self._is_dataset: dict[str, bool] = {}
        self._orders: dict[str, dict[str, int] | None] = {}

    def holds(self, path: str) -> bool:
        """Whether a file lies in such a folder."""
        folder = os.path.dirname(path)
        if folder not in self._is_dataset:
            names = _names(folder) if os.path.isfile(f"{folder}/{INFO}") else []
            shards = (n.endswith(".arrow") or TFDS_SHARD.fullmatch(n) for n in names)
            self._is_dataset[folder] = STATE in names or any(shards)
        return self._is_dataset[folder]

    def is_metadata(self, path: str) -> bool:
        name = os.path.basename(path)
        return name == SPLITS or (bool(_METADATA.fullmatch(name)) and self.holds(path))

    def _order(self, path: str) -> dict[str, int] | None:
        """Returns the place of each data file of the folder, if `save_to_disk` wrote it."""
        folder = os.path.dirname(path)
        if folder not in self._orders:
            is_saved = self.holds(path) and os.path.isfile(f"{folder}/{STATE}")
            self._orders[folder] = _saved_files(folder) if is_saved else None
        return self._orders[folder]

    def is_stray(self, path: str) -> bool:
        order = self._order(path)
        return order is not None and path not in order

    def sort_key(self, path: str) -> list[str]:
        """Sorts as `path_order` does, but for the files that a `state.json` lists."""
        parts, order = path.split("/"), self._order(path) or {}
        return [*parts[:-1], f"{order[path]:09}"] if path in order else parts

    def check_whole(self, paths: Sequence[str]) -> None:
        """Raises unless the folders of `paths` have every file that they list."""
        for path in {os.path.dirname(path): path for path in paths}.values():
            for listed in self._order(path) or ():
                if not LOCAL.stamp(listed):
                    raise DataError(f"{listed} is missing, but {STATE} lists it. Restore it.")


def _names(folder: str) -> list[str]:
    (listing,) = LOCAL.list_many([folder])
    return [os.path.basename(entry.path) for entry in listing or ()]


def _saved_files(folder: str) -> dict[str, int]:
    paths = files_in(folder, whole_text(f"{folder}/{STATE}"))
    return {path: place for place, path in enumerate(paths)}
