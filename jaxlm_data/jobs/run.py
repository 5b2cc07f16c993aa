"""Runs a job: writes each shard that is not finished yet, and then the manifest.

A job may run in this process, on local workers, on a cluster, or as the parts of a job array that
never hear of each other, and it may be killed at any point. All of these give the same bytes,
because a shard depends only on its number, and the folder holds the only state (see `folder.py`).
So a rerun keeps what is finished, and any process that finds every receipt can write the manifest.
A folder that has its manifest already is only mended (see `mend.py`).
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import datetime
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from jaxlm_data.checks import integer
from jaxlm_data.digests import digest
from jaxlm_data.errors import DataError, spell
from jaxlm_data.formats import manifest
from jaxlm_data.formats.base import Writer
from jaxlm_data.io.atomic import sync
from jaxlm_data.io.finding import PathLike
from jaxlm_data.jobs.folder import Claimant, JobFolder, check_free, claim, is_sound, other_job_error
from jaxlm_data.jobs.identity import InputChecksum, code_digest, surroundings_digest
from jaxlm_data.jobs.mend import FinishedFolder, find_finished
from jaxlm_data.jobs.output import DigestingWriter, Output
from jaxlm_data.jobs.workers import Pool, on_dask, on_executor, on_processes
from jaxlm_data.log import progress
from jaxlm_data.urls import public_name

_RECHECKED, _RECHECKED_PARTS = 4, 64  # shards of an earlier run, and of an array's other parts

T = TypeVar("T")

# Takes a writer, the shard's number, when the job began, and a checksum to add its input to.
# Returns counts for the manifest.
Fill = Callable[[Writer, int, datetime.datetime, InputChecksum], dict[str, int]]
# Takes a shard's number, and adds that shard's input to the checksum as it is iterated over.
ReadInput = Callable[[int, InputChecksum], Iterable[object]]


@dataclasses.dataclass(frozen=True)
class Execution:
    """Where a job's shards are written, and what it may replace."""

    workers: int = 1
    part: str | tuple[int, int] | None = None  # of a job array
    scheduler: str | None = None
    executor: concurrent.futures.Executor | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        chosen = [integer("workers", self.workers, 1) > 1, self.scheduler, self.executor]
        if sum(map(bool, chosen)) > 1:
            raise ValueError("Give only one of workers, scheduler and executor.")
        self.place()

    def place(self) -> tuple[int, int]:
        """Returns I and N of the job array, which are 0 and 1 if there is none."""
        part = self.part or (0, 1)
        text = part if isinstance(part, str) else f"{part[0]}/{part[1]}"
        found = re.fullmatch(r"(\d+)/(\d+)", text)
        if not found or int(found[1]) >= int(found[2]):
            raise ValueError(f"shard must be I/N with I from 0 to N - 1, but is {text!r}.")
        return int(found[1]), int(found[2])

    def open_pool(
        self, work: Callable[[str, int], object], shards: int
    ) -> contextlib.AbstractContextManager[Pool | None]:
        """Gives None if so many shards are to be done in this process."""
        if self.scheduler and shards:
            return on_dask(work, self.scheduler)
        if self.executor is not None and shards:
            return on_executor(work, self.executor)
        if min(self.workers, shards) > 1:
            return on_processes(work, min(self.workers, shards))
        return contextlib.nullcontext()


@dataclasses.dataclass(frozen=True)
class Job:
    """All that goes into one folder.

    Attributes:
        fill: Writes one shard. It is sent to the workers, so it must pickle.
        read_input: Only reads what `fill` would, for a mend. It is sent there too.
        identity: JSON for the input as it is now, so that two jobs' shards are never mixed.
        inputs: The user's files, beside which nothing may be written.
        facts: For the manifest.
        assets: Small files to put beside the shards.
        options: JSON for all else that turns the input into shards, with no paths or times.
        code: The user's functions, objects and classes that turn the input into shards.
        is_dated: Whether its shards depend on the day on which it began.
        is_reproduced: If that code can be checked by running it: see `RecordEncoder.is_reproduced`.
    """

    output: Output
    shard_count: int
    fill: Fill
    read_input: ReadInput
    identity: object
    inputs: Iterable[str]
    facts: Mapping[str, Any]
    assets: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    options: object = None
    code: Sequence[object] = ()
    is_dated: bool = False
    is_reproduced: Callable[[Path, int, datetime.datetime, bool], bool] | None = None

    def shard_names(self) -> list[str]:
        count, digits = self.shard_count, max(5, len(str(self.shard_count)))
        return [
            f"shard-{n:0{digits}}-of-{count:0{digits}}{self.output.suffix}" for n in range(count)
        ]


def output_folder(destination: PathLike) -> Path:
    if "://" in os.fspath(destination):
        url = public_name(os.fspath(destination))
        raise ValueError(f"Only local folders are written, not {url}. Upload afterwards.")
    return Path(destination).expanduser().absolute()


def run(jobs: Mapping[Path, Job], execution: Execution) -> list[manifest.Manifest | None]:
    """Fills each folder. Returns each one's manifest, or None while a job array is unfinished.

    All are claimed first, so that the two sides of pairs never come from different rounds. Mends
    come even before that, since only they can show that the finished side is another job's.
    """
    claimants = {folder: _make_claimant(folder, job, execution) for folder, job in jobs.items()}
    finished = list(filter(None, map(find_finished, claimants, claimants.values())))
    others = [folder for folder in jobs if all(folder != each.path for each in finished)]
    for folder in others:
        check_free(folder, claimants[folder])
    manifests = {}
    for each in finished:
        with _adding_remedy(f"Cannot mend {each.path}", "run the same command again"):
            manifests[each.path] = _mend_folder(each, jobs[each.path], execution)
    claimed = []
    for folder in others:
        with _adding_remedy(f"Cannot begin {folder}", "run the same command again"):
            claimed.append(claim(folder, claimants[folder]))
    # The two sides of a preference must get the same date from a chat template.
    began = (finished or claimed)[0].began
    claimed = [dataclasses.replace(held, began=began) for held in claimed]
    for held in claimed:
        _recheck(held, jobs[held.path], range(jobs[held.path].shard_count), _RECHECKED)
    resume = (
        f"run the same command again, without any {spell('overwrite', True)}, which keeps the "
        "finished shards"
    )
    for held in claimed:
        job, portable_digest = jobs[held.path], claimants[held.path].portable_digest
        with _adding_remedy(f"Cannot finish {held.path}", resume):
            manifests[held.path] = _fill_folder(held, job, portable_digest, execution)
    return [manifests[folder] for folder in jobs]


def _recheck(
    folder: JobFolder | FinishedFolder, job: Job, numbers: Iterable[int], most: int
) -> None:
    """Raises unless the job's code gives what some of these shards hold, if they are finished."""
    if job.is_reproduced is None:
        return
    names = job.shard_names()
    finished = [(n, receipt) for n in numbers if (receipt := folder.receipt(names[n]))]
    places = {i * (len(finished) - 1) // (most - 1) for i in range(most)} if finished else ()
    for number, receipt in (finished[place] for place in sorted(places)):
        for file in receipt["files"]:  # libhdf5 may crash on a damaged one
            if not is_sound(folder.path, file):
                raise DataError(
                    f"{folder.path / file['name']} does not match its checksum. Delete it, and run "
                    "the same command again."
                )
        shard = folder.path / names[number]
        if not job.is_reproduced(shard, number, folder.began, folder.has_same_surroundings):
            raise other_job_error(folder.path)


def _make_claimant(folder: Path, job: Job, execution: Execution) -> Claimant:
    homes = {home for p in map(Path, job.inputs) for home in (p.parent, p.resolve().parent)}
    if folder.resolve() in {home.resolve() for home in homes}:
        raise DataError(f"{folder} holds the input, which is never written beside. Use another.")
    settings = [job.options, job.shard_count, job.output.identity(), job.facts]
    portable = digest([settings, code_digest(job.assets, *job.code)])
    return Claimant(
        digest([portable, job.identity]),
        portable,
        surroundings_digest(*job.code) if job.is_reproduced else "",
        execution.place(),
        execution.overwrite,
        job.shard_names(),
        job.assets,
    )


@contextlib.contextmanager
def _adding_remedy(fault: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"{fault}: {error.strerror or error}. Fix that and {remedy}.") from error


def _fill_folder(
    folder: JobFolder, job: Job, portable_digest: str, execution: Execution
) -> manifest.Manifest | None:
    names, (part, parts) = job.shard_names(), execution.place()
    todo = [
        (names[n], n) for n in range(part, job.shard_count, parts) if not folder.receipt(names[n])
    ]
    draft = functools.partial(_draft_shard, folder, job.output, job.fill)
    with (
        progress("Writing", len(todo), "shard") as bar,
        execution.open_pool(lambda *shard: draft(*shard)(), len(todo)) as pool,
    ):
        if pool is None:
            _write_here(draft, todo, bar.update)
        else:
            pool.run(todo, lambda *_: bar.update())
    receipts = list(filter(None, map(folder.receipt, names)))
    folder.check()
    if len(receipts) < len(names):
        if execution.part is None:
            raise OSError("shards are missing here, so the workers do not share this folder")
        return None
    others = [number for number in range(min(parts, job.shard_count)) if number != part]
    _recheck(folder, job, others, _RECHECKED_PARTS)  # which may have begun after this part did
    keys = dict.fromkeys(key for each in receipts for key in each if type(each[key]) is int)
    totals = {key: sum(receipt.get(key, 0) for receipt in receipts) for key in keys}
    if not totals.get("tokens") and not totals.get("rows"):
        raise DataError(
            f"The input gave no tokens ({totals}). Check it, {spell('field')} and "
            f"{spell('format')}, and run the command again with {spell('overwrite', True)}."
        )
    head = {"format": manifest.MARK, "version": manifest.VERSION, "files": job.output.name}
    head |= {"job": portable_digest} | (
        {"date": folder.began.date().isoformat()} if job.is_dated else {}
    )
    return folder.finish({**head, **totals, **job.facts}, job.assets, receipts)


def _mend_folder(
    folder: FinishedFolder, job: Job, execution: Execution
) -> manifest.Manifest | None:
    """Makes sure that the folder is this job's, and then writes what it has lost."""
    shards = [(name, number) for number, name in enumerate(job.shard_names())]
    part, parts = execution.place()
    unknown = [shard for shard in shards[part::parts] if not folder.is_input_known(*shard)]
    lost = [(name, number) for name, number in shards[part::parts] if not folder.receipt(name)]
    with folder.mending([name for name, _ in lost]) as prefix:
        checksum = functools.partial(_checksum_input, job.read_input)
        _for_each("Comparing", execution, checksum, unknown, folder.check_input)
        _recheck(folder, job, range(job.shard_count), _RECHECKED)
        redraft = functools.partial(_redraft_shard, prefix, job.output, job.fill, folder.began)
        _for_each("Mending", execution, redraft, lost, folder.check_draft)
    if parts == 1:
        return folder.listed
    if unknown:
        folder.mark_compared()
    is_done = all(folder.is_input_known(name, n) and folder.receipt(name) for name, n in shards)
    return folder.listed if is_done else None


def _for_each(
    label: str,
    execution: Execution,
    work: Callable[[str, int], T],
    shards: list[tuple[str, int]],
    check: Callable[[str, T], None],
) -> None:
    """Does some work for each shard, here or on the pool, and checks each result here."""
    with (
        progress(label, len(shards), "shard") as bar,
        execution.open_pool(work, len(shards)) as pool,
    ):

        def take(name: str, result: T) -> None:
            check(name, result)
            bar.update()

        if pool is None:
            for name, number in shards:
                take(name, work(name, number))
        else:
            pool.run(shards, take)


def _write_here(
    draft: Callable[[str, int], Callable[[], None]],
    shards: list[tuple[str, int]],
    advance: Callable[[], object],
) -> None:
    """Each shard is synced and hashed on another thread, while the next is written."""
    with concurrent.futures.ThreadPoolExecutor(1) as committer:
        latest = committer.submit(lambda: None)
        for name, number in shards:
            earlier, latest = latest, committer.submit(draft(name, number))
            earlier.result()
            advance()
        latest.result()


def _write_shard(
    path: Path, output: Output, fill: Fill, number: int, began: datetime.datetime
) -> tuple[list[Path], dict[str, Any]]:
    """Returns the files that it wrote, and what the shard's receipt is to say beside them."""
    checksum = InputChecksum()
    with contextlib.closing(DigestingWriter(output.open_writer(path), output.fields)) as writer:
        counts = fill(writer, number, began, checksum)
        writer.finish()
    return writer.paths, {**counts, **writer.digests(), "input": str(checksum)}


def _draft_shard(
    folder: JobFolder, output: Output, fill: Fill, name: str, number: int
) -> Callable[[], None]:
    """Writes a shard, and returns the step that puts it in its place."""
    if folder.receipt(name):  # the same job may have been started twice
        return lambda: None
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(folder.draft(name))
        drafts, facts = _write_shard(path, output, fill, number, folder.began)
        drafted = stack.pop_all()

    def commit() -> None:
        with drafted:
            folder.commit(name, drafts, facts)

    return commit


def _redraft_shard(
    prefix: Path, output: Output, fill: Fill, began: datetime.datetime, name: str, number: int
) -> list[dict[str, Any]]:
    """Writes a lost shard as a draft, and returns the entry of each of its files."""
    drafts, _ = _write_shard(Path(f"{prefix}.{name}"), output, fill, number, began)
    for draft in drafts:
        sync(draft)
    return list(map(manifest.entry, drafts))


def _checksum_input(read_input: ReadInput, name: str, number: int) -> str:
    checksum = InputChecksum()
    collections.deque(read_input(number, checksum), 0)
    return str(checksum)
