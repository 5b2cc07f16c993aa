"""Runs a job: independent tasks that each write one shard, and then the manifest.

A task ends by leaving a receipt in the folder's hidden `.job`. So a job that is run again keeps
what is finished, and any process that finds every receipt can write the manifest.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import os
import re
import threading
import time
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from jaxlm_data import cache
from jaxlm_data.checks import integer
from jaxlm_data.errors import DataError, optional
from jaxlm_data.formats import manifest
from jaxlm_data.formats.base import Writer
from jaxlm_data.io.atomic import atomic, write_json
from jaxlm_data.io.finding import PathLike
from jaxlm_data.jobs.output import Output
from jaxlm_data.terminal import progress

_OURS = re.compile(r"\.?shard-\d+-of-\d+\..*")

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
        self.mine(0)

    def mine(self, tasks: int) -> range:
        part = self.part or (0, 1)
        text = part if isinstance(part, str) else f"{part[0]}/{part[1]}"
        found = re.fullmatch(r"(\d+)/(\d+)", text)
        if not found or int(found[1]) >= int(found[2]):
            raise ValueError(f"shard must be I/N with I from 0 to N - 1, but is {text!r}.")
        return range(int(found[1]), tasks, int(found[2]))

    @contextlib.contextmanager
    def pool(self, tasks: int) -> Iterator[concurrent.futures.Executor | None]:
        if self.scheduler and tasks:
            dask = optional("distributed", "dask", "--scheduler")
            with dask.Client(self.scheduler, set_as_default=False) as client:
                yield client.get_executor(pure=False)
        elif min(self.workers, tasks) > 1:
            import loky  # its processes need no `if __name__ == "__main__"` in the user's script

            workers, parent = min(self.workers, tasks), (os.getpid(),)
            pool = loky.ProcessPoolExecutor(workers, initializer=_die_with, initargs=parent)
            try:
                yield pool
            except concurrent.futures.BrokenExecutor as error:
                raise OSError("a worker was killed, perhaps for want of memory") from error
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


def code_mark(fn: object) -> object:
    """Returns what tells a function from an edited one, and is the same in every process."""
    if isinstance(fn, functools.partial):
        return [code_mark(part) for part in (fn.func, fn.args, sorted(fn.keywords.items()))]
    if isinstance(fn, types.FunctionType):
        return [code_mark(fn.__code__), code_mark(fn.__defaults__)]
    if isinstance(fn, types.CodeType):
        return [fn.co_code.hex(), fn.co_names, code_mark(fn.co_consts)]
    if isinstance(fn, tuple | list):
        return [code_mark(item) for item in fn]
    return repr(fn) if isinstance(fn, str | bytes | int | float) else type(fn).__name__


def run(job: Job, destination: PathLike, execution: Execution) -> dict[str, Any] | None:
    """Returns the manifest, or None while other parts of a job array are unfinished."""
    if "://" in os.fspath(destination):
        raise ValueError(f"Only local folders are written, not {destination}. Upload afterwards.")
    folder = Path(destination).expanduser().absolute()
    _claim(folder, job, execution)
    names = [_name(job, number) for number in range(job.tasks)]
    mine = execution.mine(job.tasks)
    todo = [n for n in mine if execution.overwrite or _receipt(folder, names[n]) is None]
    if todo:
        (folder / manifest.NAME).unlink(missing_ok=True)
    work = job.fill, job.output
    try:
        with progress("Writing", len(todo), "shard") as bar, execution.pool(len(todo)) as pool:
            if pool is None:
                for number in todo:
                    _write_shard(work, folder / names[number], number)
                    bar.update()
            else:
                _on_pool(
                    pool,
                    cloudpickle.dumps(work),
                    [(folder / names[n], n) for n in todo],
                    bar.update,
                )
        receipts = [_receipt(folder, name) for name in names]
        if None in receipts and execution.part is None:
            raise OSError("shards are missing here, so the workers do not share this folder")
        return None if None in receipts else _finish(folder, job, receipts)
    except OSError as error:
        raise OSError(
            f"Cannot finish {folder}: {error.strerror or error}. Mend that and run the same "
            "command again, which keeps the finished shards."
        ) from error


def _on_pool(
    pool: concurrent.futures.Executor,
    work: bytes,
    shards: list[tuple[Path, int]],
    advance: Callable[[], object],
) -> None:
    """Keeps a bounded number of tasks submitted, since each carries a copy of `work`."""
    waiting: set[concurrent.futures.Future[None]] = set()
    try:
        while shards or waiting:
            while shards and len(waiting) < 1024:
                waiting.add(pool.submit(_write_sent_shard, work, *shards.pop(0)))
            done, waiting = concurrent.futures.wait(waiting, return_when="FIRST_COMPLETED")
            for future in done:
                future.result()
                advance()
    finally:
        for future in waiting:
            future.cancel()


def _name(job: Job, number: int) -> str:
    digits = max(5, len(str(job.tasks)))
    return f"shard-{number:0{digits}}-of-{job.tasks:0{digits}}{job.output.suffix}"


def _claim(folder: Path, job: Job, execution: Execution) -> None:
    """Makes the folder this job's, unless it holds anything else."""
    homes = {home for p in map(Path, job.inputs) for home in (p.parent, p.resolve().parent)}
    if folder.resolve() in {home.resolve() for home in homes}:
        raise DataError(f"{folder} holds the input, which is never written beside. Use another.")
    if folder.is_file():
        raise DataError(f"{folder} is a file, but the output must be a folder. Use another name.")
    record = folder / manifest.JOB / "job.json"
    identity = cache.digest([job.identity, job.output.identity(), job.notes])
    described = {
        "version": manifest.VERSION,
        "files": job.output.name,
        "tasks": job.tasks,
        "job": identity,
    }

    def earlier() -> Any:
        with contextlib.suppress(OSError, ValueError):
            return json.loads(record.read_bytes())

    def check() -> None:
        taken = folder.is_dir() and any(name[0] != "." for name in os.listdir(folder))
        if taken and earlier() != described and not execution.overwrite:
            what = "the output of another input or other options" if earlier() else "other files"
            raise DataError(f"{folder} already holds {what}. Use a new folder, or --overwrite.")

    check()
    record.parent.mkdir(parents=True, exist_ok=True)
    with cache.lock(record.with_name("lock")):
        check()
        # Parts of a job array start at different times, and must not clear each other's work.
        if earlier() != described:
            (folder / manifest.NAME).unlink(missing_ok=True)
            for path in [*record.parent.iterdir(), *folder.iterdir()]:
                if _OURS.fullmatch(path.name):
                    path.unlink()
            write_json(record, described)


def _receipt(folder: Path, name: str) -> Any:
    """Returns a finished shard's entry for the manifest, or None."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        receipt = json.loads((folder / manifest.JOB / f"{name}.json").read_bytes())
        if all((folder / f["name"]).stat().st_size == f["bytes"] for f in receipt["files"]):
            return receipt
    return None


_unpacked = functools.lru_cache(maxsize=1)(cloudpickle.loads)


def _write_sent_shard(work: bytes, path: Path, number: int) -> None:
    _write_shard(_unpacked(work), path, number)


def _write_shard(work: tuple[Fill, Output], path: Path, number: int) -> None:
    fill, output = work
    for abandoned in path.parent.glob(f".{path.stem}.*.tmp"):
        abandoned.unlink(missing_ok=True)
    with contextlib.closing(output.writer(path)) as writer:
        counts = fill(writer, number)
        writer.finish()
    receipt = {"files": [manifest.entry(written) for written in writer.paths], **counts}
    write_json(path.parent / manifest.JOB / f"{path.name}.json", receipt)


def _finish(folder: Path, job: Job, receipts: list[Any]) -> dict[str, Any]:
    totals = {key: sum(r[key] for r in receipts) for key in receipts[0] if key != "files"}
    if not totals.get("tokens") and not totals.get("rows"):
        raise DataError(f"The input gave no tokens ({totals}). Check it, --field and --format.")
    for name, data in job.assets.items():
        with atomic(folder / name) as temporary:
            temporary.write_bytes(data)
    head = {"format": manifest.MARK, "version": manifest.VERSION, "files": job.output.name}
    assets = [manifest.entry(folder / name) for name in job.assets]
    listed = {**head, **totals, **job.notes, "assets": assets, "shards": receipts}
    write_json(folder / manifest.NAME, listed)
    return listed
