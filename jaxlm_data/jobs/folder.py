"""A job's hold on its output folder, so that a finished folder has the whole output of one job.

Jobs get killed, are started twice, run as arrays on many hosts, and meet other jobs in the same
folder, often on a file system without locks. The hidden `.job` folder keeps them apart:

- `job.json` says which job the folder is for, and `round.json` which *round* of it. A round is one
  attempt with all its restarts, and `overwrite` begins a new one.
- A shard is written in there as a *draft*. It is moved up only while its round lasts, and leaves a
  *receipt*, which is its entry for the manifest.
- Each change is made in a `Turn`, which one process has at a time.
- Each of these notes has a checksum, and one that fails it counts as none.

The folder may also hold a user's files, under any names. So a job notes each file before it writes
it, and removes or replaces only those that some note names.

Once the folder has its manifest, a job that comes again goes by that instead (see `mend.py`).
"""

import contextlib
import dataclasses
import datetime
import os
import re
import socket
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from jaxlm_data.digests import digest
from jaxlm_data.errors import DataError, spell
from jaxlm_data.formats import manifest, metadata
from jaxlm_data.formats.hdf5.format import layout_of
from jaxlm_data.formats.hdf5.layout import MARK
from jaxlm_data.io.atomic import Turn, atomic, sync, write_json
from jaxlm_data.io.files import LOCAL
from jaxlm_data.io.text import try_json
from jaxlm_data.owners import has_ended, owned_name

_NOTE = re.compile(r"([\w-]*\.)?shard-\d+-of-\d+\..*")  # a receipt, or an unfinished shard
_SHARD = re.compile(r"(shard-\d{5,}-of-\d{5,})\.(h5|array_record|index)(\.metadata)?")
_CHECKSUM = "checksum_of_note"
_STALE = "stale.json"  # what an overwrite has yet to remove
# Raise this whenever the same input and options give other shards, so that no job keeps old ones.
_VERSION = 4

Receipt = dict[str, Any]  # a shard's entry for the manifest


@dataclasses.dataclass(frozen=True)
class Claimant:
    """A job that wants a folder."""

    digest: str  # of all that decides its output, with its input's paths and times
    portable_digest: str  # of all that but the input, for the manifest
    surroundings: str  # a digest of the closures and globals of the user's code
    part: tuple[int, int]  # I and N of a job array
    overwrite: bool
    shards: Sequence[str]  # their names
    assets: Mapping[str, bytes]  # the small files that it puts beside them

    @property
    def note(self) -> dict[str, Any]:
        return {"version": _VERSION, "job": self.digest}


@dataclasses.dataclass(frozen=True)
class JobFolder:
    """A folder that a job has claimed for one round. It is sent to the workers."""

    path: Path
    round: str
    began: datetime.datetime  # when the round did, in the local time of the host that began it
    has_same_surroundings: bool  # whether `Claimant.surroundings` is as when the round began

    def check(self) -> None:
        """Raises if the folder has passed to another job."""
        now = read_note(self.path, "round.json")
        if now is None:
            raise OSError(f"its {manifest.JOB} has gone, or the workers do not share this folder")
        if now["round"] != self.round:
            raise DataError(
                f"Another job has taken over {self.path}: {now['by']}. Give this one a folder of "
                "its own."
            )

    def receipt(self, name: str) -> Receipt | None:
        """Returns a shard's receipt, if the shard is finished."""
        with contextlib.suppress(OSError):
            receipt = read_note(self.path, f"{name}.json")
            if receipt and has_files(self.path, receipt):
                return receipt
        return None

    @contextlib.contextmanager
    def draft(self, name: str) -> Iterator[Path]:
        """Yields a path to write a shard to. What is not committed is removed."""
        self.check()
        owner, drafts = owned_name(), self.path / manifest.JOB
        try:
            yield drafts / f"{owner}.{name}"
        except BaseException as error:
            for path in drafts.glob(f"{owner}.*"):
                path.unlink(missing_ok=True)
            if isinstance(error, OSError | DataError):  # a job that takes over removes the drafts
                with contextlib.suppress(OSError), turn_in(self.path):
                    pass  # waits until that job has written its round
                self.check()
            raise

    def commit(self, name: str, drafts: Sequence[Path], facts: Mapping[str, Any]) -> None:
        """Moves a shard's files up, unless the same job, started twice, has done so already."""
        names = [draft.name.partition(".")[2] for draft in drafts]
        files = []
        for draft, final in zip(drafts, names, strict=True):
            sync(draft)
            files.append(manifest.entry(draft) | {"name": final})
            if layout := layout_of(draft):
                files[-1]["layout"] = layout
        with self._turn() as turn:
            if self.receipt(name) is not None:
                for draft in drafts:
                    draft.unlink()
                return
            # A receipt is valid once its files exist, so those of an earlier try must go first.
            for final in names:
                turn.renew()
                (self.path / final).unlink(missing_ok=True)
            _write_note(self.path, f"{name}.json", {"files": files, **facts})
            for draft, final in zip(drafts, names, strict=True):
                turn.renew()
                draft.replace(self.path / final)

    def finish(
        self, head: manifest.Manifest, assets: Mapping[str, bytes], receipts: list[Receipt]
    ) -> manifest.Manifest:
        with self._turn() as turn:
            for name, data in assets.items():
                with atomic(self.path / name) as temporary:
                    temporary.write_bytes(data)
            entries = [manifest.entry(self.path / name) for name in assets]
            listed = manifest.sealed({**head, "assets": entries, "shards": receipts})
            turn.renew()
            write_json(self.path / manifest.NAME, listed)
        return listed

    @contextlib.contextmanager
    def _turn(self) -> Iterator[Turn]:
        with turn_in(self.path) as turn:
            self.check()
            yield turn


def check_free(folder: Path, claimant: Claimant) -> None:
    """Raises if the folder holds anything but this job's output, and may not be overwritten."""
    if folder.is_file():
        raise DataError(f"{folder} is a file, but the output must be a folder. Use another name.")
    if _is_taken(folder) and not (claimant.overwrite or is_same_job(folder, claimant)):
        raise other_job_error(folder)


def claim(folder: Path, claimant: Claimant) -> JobFolder:
    """Joins the folder's round if it is this job's, and else begins a new one."""
    with turn_in(folder) as turn:
        check_free(folder, claimant)
        _check_names(folder, claimant)
        current, (part, parts) = read_note(folder, "round.json"), claimant.part
        # The parts of a job array start at different times, and must not clear each other's work.
        # But a part that comes with `overwrite` for a second time means to begin again.
        is_sibling = (
            current is not None and current["parts"] == parts and part not in current["begun"]
        )
        if not is_same_job(folder, claimant) or (claimant.overwrite and not is_sibling):
            _clear(folder, turn, claimant.assets.keys())
            current = None
        current = current or {
            "round": uuid.uuid4().hex,
            "by": f"process {os.getpid()} on {socket.gethostname()}",
            "began": datetime.datetime.now().isoformat(),
            "surroundings": claimant.surroundings,
            # Only a round that began with `overwrite` can be joined with it.
            "parts": parts if claimant.overwrite else None,
            "begun": [],
        }
        current["assets"] = sorted(claimant.assets)
        if current["parts"] == parts:
            current["begun"] = sorted({*current["begun"], part})
        else:
            current["parts"] = None
        turn.renew()
        _write_note(folder, "round.json", current)
        _write_note(folder, "job.json", claimant.note)
        (folder / manifest.JOB / _STALE).unlink(missing_ok=True)
    remove_abandoned_drafts(folder)
    began = datetime.datetime.fromisoformat(current["began"])
    is_alike = current["surroundings"] == claimant.surroundings
    return JobFolder(folder, current["round"], began, is_alike)


def remove_abandoned_drafts(folder: Path) -> None:
    for name in filter(has_ended, os.listdir(folder / manifest.JOB)):
        (folder / manifest.JOB / name).unlink(missing_ok=True)


def has_files(folder: Path, receipt: Receipt) -> bool:
    """Whether all of a shard's files are there, each with its size."""
    with contextlib.suppress(FileNotFoundError):
        return all((folder / f["name"]).stat().st_size == f["bytes"] for f in receipt["files"])
    return False


def is_sound(folder: Path, listed: Mapping[str, Any]) -> bool:
    """Reads a whole file, to tell whether it is as its entry in a receipt or a manifest says."""
    path = folder / listed["name"]
    return path.exists() and manifest.entry(path)["sha256"] == listed["sha256"]


def other_job_error(folder: Path) -> DataError:
    note, began, listed = _load_note(folder, "job.json"), read_note(folder, "round.json"), None
    with contextlib.suppress(DataError):
        listed = manifest.read(LOCAL, str(folder))
    what = "the output of another input, other options or other code"
    is_older = "job" not in listed if listed else note and note.get("version") != _VERSION
    if is_older:
        what = "the output of another release of jaxlm_data"
    elif not listed and not note:
        what = "other files"
    elif not listed and not (began and read_note(folder, "job.json")):
        what = f"the output of a job whose notes in {manifest.JOB} are damaged"
    what += f", from {began['by']}" if began and note else ""
    return DataError(
        f"{folder} already holds {what}. Use a new folder, or {spell('overwrite', True)}."
    )


def _check_names(folder: Path, claimant: Claimant) -> None:
    """Raises if a file that no job wrote has a name that this one needs."""
    shards = set(claimant.shards)
    if is_same_job(folder, claimant):  # so that the parts of a large job read no receipts here
        shards -= {name.removesuffix(".json") for name in os.listdir(folder / manifest.JOB)}
    indexes = (name.replace(".array_record", ".index") for name in shards)
    beside = (name + metadata.SUFFIX for name in shards)
    taken = {manifest.NAME, *claimant.assets, *shards, *indexes, *beside} & set(os.listdir(folder))
    unknown = sorted(taken and taken - _find_written(folder))
    if others := [name for name in unknown if not _is_own_asset(folder, name, claimant)]:
        more = f", and likewise {len(others) - 1} more up to {others[-1]}" if others[1:] else ""
        raise DataError(
            f"{folder / others[0]} would be replaced, but no job is known to have written it. Move "
            f"it out of the folder{more}; or use a new folder."
        )


def _is_own_asset(folder: Path, name: str, claimant: Claimant) -> bool:
    """Whether a folder of ours that has lost its notes has the very file that the job writes."""
    is_equal = name in claimant.assets and (folder / name).read_bytes() == claimant.assets[name]
    return is_equal and bool(_find_marked_shards(folder, os.listdir(folder)))


def _is_taken(folder: Path) -> bool:
    """Whether it has files, or a job that is still writing its first shard."""
    if not folder.is_dir():
        return False
    drafts = (folder / manifest.JOB).glob("[!.]*.shard-*")
    is_in_use = not all(has_ended(draft.name) for draft in drafts)
    return is_in_use or any(name[0] != "." for name in os.listdir(folder))


def is_same_job(folder: Path, claimant: Claimant) -> bool:
    return (
        read_note(folder, "job.json") == claimant.note
        and read_note(folder, "round.json") is not None
    )


def _clear(folder: Path, turn: Turn, new_assets: Set[str]) -> None:
    """Removes what earlier jobs wrote. `job.json` goes first, so that none resumes from a part."""
    notes, written = folder / manifest.JOB, _find_written(folder)
    _write_note(folder, _STALE, {"files": [{"name": name} for name in sorted(written)]})
    receipts = [path for path in notes.iterdir() if _NOTE.fullmatch(path.name)]
    stale = [folder / name for name in sorted(written - new_assets)]  # the others may be in use
    first = [folder / manifest.NAME] if manifest.NAME in written else []
    for path in [notes / "job.json", *first, *receipts, *stale]:
        turn.renew()
        path.unlink(missing_ok=True)


def _find_written(folder: Path) -> set[str]:
    """Returns the names of the folder's files that jobs have written."""
    names = set(_read_for_names(folder, "round.json").get("assets", ()))
    listed = None
    try:
        listed = manifest.read(LOCAL, str(folder))
    except DataError:
        names.add(manifest.NAME)  # it is ours, but damaged
    if listed:
        names |= {manifest.NAME, *manifest.entries(listed, assets=True)}
    receipts = [] if listed else [p.name for p in (folder / manifest.JOB).glob("shard-*.json")]
    for note in (*receipts, _STALE):
        with contextlib.suppress(KeyError, TypeError):  # a broken note counts as none
            names.update(file["name"] for file in _read_for_names(folder, note)["files"])
    if not listed:
        names |= _find_marked_shards(folder, set(os.listdir(folder)) - names)
    path = folder / manifest.NAME
    if names and not listed and path.is_file() and manifest.is_garbled(path.read_bytes()):
        names.add(manifest.NAME)
    return names & set(os.listdir(folder))


def _find_marked_shards(folder: Path, among: Iterable[str]) -> set[str]:
    """Finds our shards by the mark in their HDF5 files, for when their notes are lost."""
    names = set()
    for shard in filter(None, map(_SHARD.fullmatch, among)):
        if _has_mark(folder / f"{shard[1]}.{'h5' if shard[2] == 'h5' else 'index'}"):
            names.add(shard[0])
    return names


def _has_mark(path: Path) -> bool:
    """Looks for the attribute's name among the bytes, since libhdf5 may crash on a damaged file."""
    name, data = f"{MARK}\0".encode(), b""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        while more := file.read(1 << 16):
            if name in (data := data[-len(name) :] + more):
                return True
    return False


def turn_in(folder: Path) -> Turn:
    return Turn(folder / manifest.JOB / "turns")


def _write_note(folder: Path, name: str, note: Mapping[str, Any]) -> None:
    write_json(folder / manifest.JOB / name, {**note, _CHECKSUM: digest([name, note])})


def read_note(folder: Path, name: str) -> dict[str, Any] | None:
    """Returns a note, unless it is missing or damaged."""
    note = _load_note(folder, name)
    return note if note.pop(_CHECKSUM, None) == digest([name, note]) else None


def _read_for_names(folder: Path, name: str) -> dict[str, Any]:
    """Also takes an older release's note, which has no checksum, for the files that it names."""
    note = _load_note(folder, name)
    return (read_note(folder, name) or {}) if _CHECKSUM in note else note


def _load_note(folder: Path, name: str) -> dict[str, Any]:
    """Only a missing or broken note counts as empty. A failed read must not pass for one."""
    try:
        note = try_json((folder / manifest.JOB / name).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    return note if isinstance(note, dict) else {}
