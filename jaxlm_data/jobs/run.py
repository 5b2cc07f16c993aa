"""Runs a job: independent tasks that each write one shard, and then the manifest.

A task ends by leaving a receipt in the folder (see `folder.py`). So a job that is run again keeps
what is finished, and any process that finds every receipt can write the manifest.
"""

import concurrent.futures
import contextlib
import dataclasses
import datetime
import functools
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from jaxlm_data import cache
from jaxlm_data.checks import integer
from jaxlm_data.errors import CALLER, Caller, DataError, called_from, optional
from jaxlm_data.formats import manifest
from jaxlm_data.formats.base import Writer
from jaxlm_data.io.finding import PathLike
from jaxlm_data.io.urls import unsigned
from jaxlm_data.jobs.folder import Claimant, JobFolder, check_free, claim, other_job
from jaxlm_data.jobs.identity import code_digest, surroundings_digest
from jaxlm_data.jobs.output import Output
from jaxlm_data.terminal import progress

_AGAIN = "run the same command again"
_RESUME = f"{_AGAIN}, without any --overwrite, which keeps the finished shards"
_RECHECKED, _RECHECKED_PARTS = 4, 64  # shards of an earlier run, and of an array's other parts

Fill = Callable[[Writer, int], dict[str, int]]  # writes a task's shard, and counts; must pickle


@dataclasses.dataclass(frozen=True)
class Execution:
    """Where a job's tasks run, and what it may replace."""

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
        part = self.part or (0, 1)
        text = part if isinstance(part, str) else f"{part[0]}/{part[1]}"
        found = re.fullmatch(r"(\d+)/(\d+)", text)
        if not found or int(found[1]) >= int(found[2]):
            raise ValueError(f"shard must be I/N with I from 0 to N - 1, but is {text!r}.")
        return int(found[1]), int(found[2])

    @contextlib.contextmanager
    def pool(self, tasks: int) -> Iterator[concurrent.futures.Executor | None]:
        if self.scheduler and tasks:
            dask = optional("distributed", "dask", "--scheduler")
            with dask.Client(self.scheduler, set_as_default=False) as client:
                yield client.get_executor(pure=False)
        elif min(self.workers, tasks) > 1:
            import loky  # its processes need no `if __name__ == "__main__"` in the user's script

            workers, parent = min(self.workers, tasks), (os.getpid(),)
            threads = max(1, loky.cpu_count() // workers)  # for a tokenizer in each
            shared = {"RAYON_NUM_THREADS": os.environ.get("RAYON_NUM_THREADS", str(threads))}
            pool = loky.ProcessPoolExecutor(
                workers, initializer=_die_with, initargs=parent, env=shared
            )
            try:
                yield pool
            except concurrent.futures.BrokenExecutor as error:
                raise OSError(
                    "a worker was killed, perhaps because it ran out of memory"
                ) from error
            finally:
                pool.shutdown(kill_workers=True)
        else:
            yield self.executor


def _die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@dataclasses.dataclass
class Job:
    output: Output
    tasks: int
    fill: Fill
    identity: object  # of the input, so that two jobs' shards are never mixed
    inputs: Iterable[str] = ()
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)  # for the manifest
    assets: Mapping[str, bytes] = dataclasses.field(default_factory=dict)  # small files beside it
    code: Sequence[object] = ()  # the user's functions, objects and classes that it runs
    # In place of `fill`, for work that asks for the date and must get the same after a restart.
    dated_fill: Callable[[datetime.datetime], Fill] | None = None
    # For a job that runs a user's code: `recheck.is_reproduced`, less its first argument.
    is_reproduced: Callable[[Path, int, datetime.datetime, bool], bool] | None = None

    def shard_names(self) -> list[str]:
        digits, suffix = max(5, len(str(self.tasks))), self.output.suffix
        return [f"shard-{n:0{digits}}-of-{self.tasks:0{digits}}{suffix}" for n in range(self.tasks)]


def run(jobs: Mapping[Path, Job], execution: Execution) -> list[manifest.Manifest | None]:
    """Fills each folder. Returns each one's manifest, or None while a job array is unfinished.

    All are claimed first, so that the two sides of pairs never come from different rounds.
    """
    claimants = {folder: _claimant(folder, job, execution) for folder, job in jobs.items()}
    for folder, claimant in claimants.items():
        check_free(folder, claimant)
    claimed = []
    for folder, claimant in claimants.items():
        with _advising(f"Cannot begin {folder}", _AGAIN):  # any --overwrite is yet to be done
            claimed.append(claim(folder, claimant))
    # Both sides of pairs have one date.
    claimed = [dataclasses.replace(held, began=claimed[0].began) for held in claimed]
    for held, job in zip(claimed, jobs.values(), strict=True):
        _recheck(held, job, range(job.tasks), _RECHECKED)
    manifests = []
    for held, job in zip(claimed, jobs.values(), strict=True):
        if job.dated_fill:
            job = dataclasses.replace(job, fill=job.dated_fill(held.began))
        with _advising(f"Cannot finish {held.path}", _RESUME):
            manifests.append(_fill_folder(held, job, execution))
    return manifests


def _recheck(folder: JobFolder, job: Job, numbers: Iterable[int], most: int) -> None:
    """Raises unless the job's code gives what some of these shards hold, if they are finished."""
    if job.is_reproduced is None:
        return
    names = job.shard_names()
    finished = [number for number in numbers if folder.receipt(names[number])]
    places = {i * (len(finished) - 1) // (most - 1) for i in range(most)} if finished else ()
    for number in (finished[place] for place in sorted(places)):
        shard = folder.path / names[number]
        if not job.is_reproduced(shard, number, folder.began, folder.has_same_surroundings):
            raise other_job(folder.path)


def output_folder(destination: PathLike) -> Path:
    if "://" in os.fspath(destination):
        url = unsigned(os.fspath(destination))
        raise ValueError(f"Only local folders are written, not {url}. Upload afterwards.")
    return Path(destination).expanduser().absolute()


def _claimant(folder: Path, job: Job, execution: Execution) -> Claimant:
    homes = {home for p in map(Path, job.inputs) for home in (p.parent, p.resolve().parent)}
    if folder.resolve() in {home.resolve() for home in homes}:
        raise DataError(f"{folder} holds the input, which is never written beside. Use another.")
    described = {
        "version": manifest.VERSION,
        "files": job.output.name,
        "tasks": job.tasks,
        "job": cache.digest([job.identity, job.output.identity(), job.notes]),
    }
    return Claimant(
        described,
        code_digest(*job.code),
        surroundings_digest(*job.code) if job.is_reproduced else "",
        execution.place(),
        execution.overwrite,
        job.shard_names(),
        job.assets,
    )


@contextlib.contextmanager
def _advising(fault: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"{fault}: {error.strerror or error}. Fix that and {remedy}.") from error


def _fill_folder(folder: JobFolder, job: Job, execution: Execution) -> manifest.Manifest | None:
    names, (part, parts) = job.shard_names(), execution.place()
    todo = [(names[n], n) for n in range(part, job.tasks, parts) if not folder.receipt(names[n])]
    if todo:
        folder.mark_unfinished()
    task = functools.partial(_draft_shard, folder, job.output, job.fill)
    with progress("Writing", len(todo), "shard") as bar, execution.pool(len(todo)) as pool:
        if pool is None:
            _in_this_process(task, todo, bar.update)
        else:
            _on_pool(pool, cloudpickle.dumps(task), todo, bar.update)
    receipts = list(filter(None, map(folder.receipt, names)))
    folder.check()
    if len(receipts) < len(names):
        if execution.part is None:
            raise OSError("shards are missing here, so the workers do not share this folder")
        return None
    others = [number for number in range(min(parts, job.tasks)) if number != part]
    _recheck(folder, job, others, _RECHECKED_PARTS)  # which may have begun after this part did
    keys = dict.fromkeys(key for receipt in receipts for key in receipt if key != "files")
    totals = {key: sum(receipt.get(key, 0) for receipt in receipts) for key in keys}
    if not totals.get("tokens") and not totals.get("rows"):
        raise DataError(
            f"The input gave no tokens ({totals}). Check it, --field and --format, and run the "
            "command again with --overwrite."
        )
    head = {"format": manifest.MARK, "version": manifest.VERSION, "files": job.output.name}
    return folder.finish({**head, **totals, **job.notes}, job.assets, receipts)


def _in_this_process(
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


def _on_pool(
    pool: concurrent.futures.Executor,
    task: bytes,
    shards: list[tuple[str, int]],
    advance: Callable[[], object],
) -> None:
    """Keeps a bounded number of shards submitted, since each carries a copy of `task`."""
    waiting: set[concurrent.futures.Future[None]] = set()
    try:
        while shards or waiting:
            while shards and len(waiting) < 1024:
                waiting.add(pool.submit(_run_sent, task, CALLER.get(), *shards.pop(0)))
            done, waiting = concurrent.futures.wait(waiting, return_when="FIRST_COMPLETED")
            for future in done:
                future.result()
                advance()
    finally:
        for future in waiting:
            future.cancel()


_unpickled = functools.lru_cache(maxsize=1)(cloudpickle.loads)


def _run_sent(task: bytes, caller: Caller, name: str, number: int) -> None:
    with called_from(caller):
        commit = _unpickled(task)(name, number)
        commit()


def _draft_shard(
    folder: JobFolder, output: Output, fill: Fill, name: str, number: int
) -> Callable[[], None]:
    """Writes a shard, and returns the step that puts it in its place."""
    if folder.receipt(name):  # the same job may have been started twice
        return lambda: None
    with contextlib.ExitStack() as stack:
        with contextlib.closing(output.writer(stack.enter_context(folder.draft(name)))) as writer:
            counts = fill(writer, number)
            writer.finish()
        drafted = stack.pop_all()

    def commit() -> None:
        with drafted:
            folder.commit(name, writer.paths, counts)

    return commit
