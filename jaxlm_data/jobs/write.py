"""`write`: a corpus or rows, to a folder of shards."""

import concurrent.futures
import functools
import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxlm_data import cache
from jaxlm_data.errors import integer, one_of
from jaxlm_data.jobs import export
from jaxlm_data.jobs.run import Execution, Job, code_mark, run
from jaxlm_data.rows.base import Rows, as_rows
from jaxlm_data.rows.views import Map
from jaxlm_data.storage.corpus import Corpus
from jaxlm_data.terminal import progress
from jaxlm_data.text import tokenizers

_STRETCH = 1 << 20  # values that are read and written at a time
_BYTES_A_VARINT = 2.5  # for sizing ArrayRecord shards


def write(
    source: Corpus | Rows,
    folder: Any,
    format: str = "array_record",
    *,
    shard_size: float = 256,
    compress: bool = False,
    record_tokens: int = 2048,
    inverted_mask: bool = False,
    tokenizer: Any = None,
    workers: int = 1,
    shard: str | tuple[int, int] | None = None,
    scheduler: str | None = None,
    executor: concurrent.futures.Executor | None = None,
    overwrite: bool = False,
) -> dict[str, Any] | None:
    """Writes shards and then a manifest. Called again, it finishes an interrupted job.

    Args:
        source: A corpus, or rows that end.
        folder: Where to write.
        format: "array_record" or "hdf5"; for rows also "jsonl" or "tsv".
        shard_size: About how many megabytes a shard has, before compression.
        compress: zstd for ArrayRecord, gzip for HDF5.
        record_tokens: The longest ArrayRecord record of a corpus.
        inverted_mask: Stores HDF5 rows' mask with 1 for ignore.
        tokenizer: For text formats, adds the tokens' strings beside their ids.
        workers: How many local processes to use.
        shard: "I/N" does only part I, from 0, of a job array of N.
        scheduler: The address of a Dask scheduler to run on.
        executor: Any other executor to run on.
        overwrite: Replaces another job's output in `folder`.

    Returns:
        The manifest, or None while other parts of a job array are unfinished.
    """
    one_of("format", format, "array_record", "hdf5", "jsonl", "tsv")
    execution = Execution(workers, shard, scheduler, executor, overwrite)
    settings = writer_settings(compress, record_tokens) | {"inverted_mask": bool(inverted_mask)}
    as_text, is_corpus = format in ("jsonl", "tsv"), isinstance(source, Corpus)
    if as_text and (is_corpus or compress):
        raise ValueError(f"{format} is for rows, uncompressed. Make rows with Windows or Packed.")
    if tokenizer is not None and not as_text:
        raise ValueError("tokenizer= adds token strings, which only jsonl and tsv can hold.")
    if inverted_mask and (is_corpus or format != "hdf5"):
        raise ValueError("inverted_mask applies only to rows that are written as HDF5.")
    if not len(source):
        raise ValueError(f"There is nothing to write: {source!r} is empty.")
    if isinstance(source, Corpus):
        job = _corpus_job(source, format, settings, megabytes(shard_size))
    else:
        if tokenizer is not None:
            loaded = tokenizers.load_tokenizer(tokenizer)
            settings |= {"tokenizer": loaded, "recorded": loaded.record()}
        job = _rows_job(as_rows("source", source), format, settings, megabytes(shard_size))
    return run(job, folder, execution)


def writer_settings(compress: bool, record_tokens: int) -> dict[str, Any]:
    return {"compress": bool(compress), "record_tokens": integer("record_tokens", record_tokens, 1)}


def megabytes(size: float) -> int:
    if not 0 < size < math.inf:
        raise ValueError(f"shard_size must be a positive number of megabytes, but is {size!r}.")
    return max(1, int(size * 1e6))


def narrowest(low: int, high: int) -> str:
    names = ("|u1", "<u2", "<u4") if low >= 0 else ("|i1", "<i2", "<i4")
    return next(name for name in names if np.iinfo(name).min <= low and high <= np.iinfo(name).max)


def _dtype_for(corpus: Corpus) -> str:
    """Reads until it is clear which type holds every id. All shards must have the same."""
    stored = np.result_type(*{a.dtype for a in corpus._store.columns["tokens"].arrays})

    def scan() -> Iterator[tuple[str, Any]]:
        low = high = 0
        with progress("Finding the widest id", len(corpus), "token") as bar:
            for start in range(0, len(corpus), _STRETCH):
                tokens = corpus[start : start + _STRETCH]
                low, high = min(low, int(tokens.min())), max(high, int(tokens.max()))
                bar.update(len(tokens))
                if (
                    stored.kind == "u"
                    and np.dtype(narrowest(low, high)).itemsize >= stored.itemsize
                ):
                    break
        yield "range", np.array([low, high])

    found = cache.cached(corpus._cache_key("range"), scan, corpus._store.cache, optional=True)
    return narrowest(*found["range"].tolist())


def _has_ends(corpus: Corpus) -> bool:
    return corpus.has_documents or len(corpus._ranges) > 1  # a seam ends a document


def _corpus_job(corpus: Corpus, format: str, settings: dict[str, Any], size: int) -> Job:
    settings["dtype"] = _dtype_for(corpus) if format == "hdf5" else None
    width = np.dtype(settings["dtype"]).itemsize if format == "hdf5" else _BYTES_A_VARINT
    each, bounds, cuts = max(1, int(size / width)), corpus._bounds, [0]
    while cuts[-1] + each < len(corpus):  # between documents, unless that leaves half a shard
        cut = cuts[-1] + each
        before = int(bounds[bounds.searchsorted(cut, "right") - 1])
        unit = (
            settings["record_tokens"]
            if format != "hdf5" and each > settings["record_tokens"]
            else 1
        )
        cuts.append(before if before > cut - (each + 1) // 2 else cut - (cut - before) % unit)
    cuts.append(len(corpus))
    source = [corpus.fingerprint, corpus._cache_key("corpus") or _in_memory(corpus), cuts]
    fill = functools.partial(_fill_tokens, corpus, cuts)
    job = Job(format, settings, len(cuts) - 1, fill, source, _files(corpus), {"holds": "corpus"})
    if record := corpus.tokenizer:
        job.assets = tokenizers.recorded_files(record, corpus._store.systems)
        job.notes["tokenizer"] = {key: value for key, value in record.items() if key != "folder"}
    return job


def _in_memory(corpus: Corpus) -> str:
    total = hashlib.sha256(corpus._bounds.tobytes())
    for name in corpus.columns:
        total.update(corpus.read(name, slice(None)).data)
    return total.hexdigest()


def _files(holder: Any) -> list[str]:
    return [] if holder._store.identity is None else list(holder._store.files)


def _fill_tokens(corpus: Corpus, cuts: list[int], writer: Any, number: int) -> dict[str, int]:
    counts = {"tokens": cuts[number + 1] - cuts[number]}
    for start in range(cuts[number], cuts[number + 1], _STRETCH):
        stop, ends = min(start + _STRETCH, cuts[number + 1]), None
        if _has_ends(corpus):
            first, last = corpus._bounds.searchsorted([start, stop], "right")
            ends = corpus._bounds[first if start else 1 : last] - start
            counts["documents"] = counts.get("documents", 0) + len(ends)
        writer.add_tokens({n: corpus.read(n, slice(start, stop)) for n in corpus.columns}, ends)
    return counts


def _rows_job(rows: Rows, format: str, settings: dict[str, Any], size: int) -> Job:
    count, values = rows._finite("write"), sum(map(math.prod, rows.shapes.values()))
    if settings["inverted_mask"] and "mask" not in rows.shapes:
        raise ValueError("inverted_mask needs a mask column, but these rows have none.")
    some = rows.take(np.unique(np.arange(33) * (count - 1) // 32))
    width = values * (4 if format == "hdf5" else _BYTES_A_VARINT)
    if format in ("jsonl", "tsv"):
        width = max(map(len, export.lines(some, format, settings.get("tokenizer"))))
    each = max(1, int(size // width))
    holders = [holder for part in rows._lineage() for holder in part._holders()]
    source = [
        rows._describe(count),
        [code_mark(part._fn) for part in rows._lineage() if isinstance(part, Map)],
        [holder._store.identity or _in_memory(holder) for holder in holders],
        {name: hashlib.sha256(column.data).hexdigest() for name, column in some.items()},
        each,
    ]
    fill = functools.partial(_fill_rows, rows, each, max(1, _STRETCH // values))
    notes = {"holds": "rows", "columns": {name: list(shape) for name, shape in rows.shapes.items()}}
    inputs = [path for holder in holders for path in _files(holder)]
    return Job(format, settings, -(-count // each), fill, source, inputs, notes)


def _fill_rows(rows: Rows, each: int, step: int, writer: Any, number: int) -> dict[str, int]:
    first, last = number * each, min((number + 1) * each, len(rows))
    for start in range(first, last, step):
        batch = rows.take(np.arange(start, min(start + step, last)))
        if (shapes := {name: values.shape[1:] for name, values in batch.items()}) != rows.shapes:
            raise ValueError(f"All rows must have columns {rows.shapes}, but some have {shapes}.")
        writer.add_rows({name: batch[name] for name in rows.shapes})
    return {"rows": last - first}
