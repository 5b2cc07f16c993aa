"""A folder that has its manifest, as a job finds it when it is run again.

The job may then only *mend* it: write the files that are lost, exactly as the manifest lists them.
The manifest itself is never touched, so a mend that is killed or refused loses nothing.

By then `.job` may have gone, and the input may have been copied or touched, so paths and times
cannot tell whose folder it is. The manifest does: its `job` is a digest of the options and the
code, and each shard's `input` is a checksum of what that shard was made from. Comparing those takes
a pass over the input, which is saved where `.job` shows that it is the very input of the first run.
"""

import contextlib
import datetime
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxlm_data.digests import digest
from jaxlm_data.errors import DataError, spell
from jaxlm_data.formats import manifest
from jaxlm_data.io.atomic import atomic
from jaxlm_data.io.files import LOCAL
from jaxlm_data.jobs.folder import (
    Claimant,
    Receipt,
    has_files,
    is_same_job,
    is_sound,
    other_job_error,
    read_note,
    remove_abandoned_drafts,
    turn_in,
)
from jaxlm_data.owners import owned_name


class FinishedFolder:
    """A folder whose manifest has the options and the code of the job that claims it.

    Attributes:
        began: When its job did, as nearly as is still known.
        has_same_surroundings: As in `JobFolder`. False if that is no longer known.
    """

    def __init__(self, path: Path, listed: manifest.Manifest, claimant: Claimant) -> None:
        if listed["job"] != claimant.portable_digest:
            raise other_job_error(path)
        self.path, self.listed, self._claimant = path, listed, claimant
        self._entries = dict(zip(claimant.shards, listed["shards"], strict=True))
        first_run = read_note(path, "round.json") or {}
        began, date = first_run.get("began", ""), listed.get("date", "")
        began = began if began.startswith(date) else date
        self.began = datetime.datetime.fromisoformat(began) if began else datetime.datetime.now()
        self.has_same_surroundings = first_run.get("surroundings") == claimant.surroundings
        self._has_own_notes = is_same_job(path, claimant)
        self._attempt = digest([claimant.digest, listed, claimant.part[1]])

    def receipt(self, name: str) -> Receipt | None:
        """Returns a shard's entry, unless one of its files is missing or has another size."""
        return self._entries[name] if has_files(self.path, self._entries[name]) else None

    def is_input_known(self, name: str, number: int) -> bool:
        """Whether `.job` shows that this job has the input which a shard was made from."""
        noted = read_note(self.path, f"{name}.json") if self._has_own_notes else None
        is_noted = noted is not None and noted.get("input") == self._entries[name]["input"]
        return is_noted or self._mark_of(number % self._claimant.part[1]).exists()

    def _mark_of(self, part: int) -> Path:
        return self.path / manifest.JOB / f"compared-{self._attempt}-{part}"

    def mark_compared(self) -> None:
        """Tells the other parts of a job array that this one's input is the manifest's."""
        (self.path / manifest.JOB).mkdir(exist_ok=True)
        self._mark_of(self._claimant.part[0]).touch()

    def check_input(self, name: str, checksum: str) -> None:
        if checksum != self._entries[name]["input"]:
            raise other_job_error(self.path)

    def check_draft(self, name: str, files: Sequence[Mapping[str, Any]]) -> None:
        listed = self._entries[name]["files"]
        if [file["sha256"] for file in files] != [file["sha256"] for file in listed]:
            raise DataError(
                f"Cannot mend {self.path / name}: written again, it does not match the manifest's "
                "checksum. The job's code is random or has changed, or a library that it uses has. "
                f"Restore the shard, or write the folder anew with {spell('overwrite', True)}."
            )

    @contextlib.contextmanager
    def mending(self, lost: Sequence[str]) -> Iterator[Path]:
        """Yields the prefix for drafts of the lost shards. If the block ends well, moves them up,
        and restores the small files beside them. Otherwise it leaves the folder as it was."""
        prefix = self.path / manifest.JOB / owned_name()
        try:
            if lost:
                prefix.parent.mkdir(exist_ok=True)
                remove_abandoned_drafts(self.path)
            yield prefix
            self._restore(prefix, lost)
        except FileNotFoundError:  # a job that takes over removes the drafts
            self._check_not_overtaken()
            raise
        finally:
            for draft in prefix.parent.glob(f"{prefix.name}.*"):
                draft.unlink(missing_ok=True)
            if lost:
                with contextlib.suppress(OSError):
                    os.rmdir(prefix.parent)  # only if it is empty, as it is after a refusal

    def _check_not_overtaken(self) -> None:
        if manifest.read(LOCAL, str(self.path)) != self.listed:
            raise DataError(
                f"Another job has taken over {self.path}. Give this one a folder of its own."
            )

    def _restore(self, prefix: Path, lost: Sequence[str]) -> None:
        # A shard that has lost only its index or its metadata keeps its other files.
        files = (file for name in lost for file in self._entries[name]["files"])
        drafted = [file["name"] for file in files if not is_sound(self.path, file)]
        assets = [file["name"] for file in self.listed["assets"] if not is_sound(self.path, file)]
        if not drafted and not assets:
            return
        with turn_in(self.path) as turn:
            self._check_not_overtaken()
            for name in drafted:
                turn.renew()
                Path(f"{prefix}.{name}").replace(self.path / name)
            for name in assets:
                with atomic(self.path / name) as temporary:
                    temporary.write_bytes(self._claimant.assets[name])


def find_finished(folder: Path, claimant: Claimant) -> FinishedFolder | None:
    """Returns the folder if it is this job's to mend, and raises if it is another job's.

    It returns None if the job is to overwrite it, or it has no manifest that says whose it is.
    """
    try:
        listed = None if claimant.overwrite else manifest.read(LOCAL, str(folder))
    except DataError:  # a damaged manifest can be written again from the receipts
        return None
    return FinishedFolder(folder, listed, claimant) if listed and "job" in listed else None
