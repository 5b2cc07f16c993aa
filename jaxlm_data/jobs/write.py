"""`write`: stores a corpus or rows as a folder of shards.

Shards are written apart from each other, so all that they must agree on is settled first: the type
of the ids, which may take a pass over the corpus, and where each shard begins, which is between
documents wherever that is possible.

A copy gives damage sound checksums, and so hides it for good. Hence a job checks more of its source
than a run does.
"""

from __future__ import annotations

import dataclasses
import datetime
import functools
import hashlib
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import Batch, Ints, in_chunks
from jaxlm_data.checks import name_list
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.store import Store
from jaxlm_data.errors import spell
from jaxlm_data.formats import manifest
from jaxlm_data.formats.base import Writer
from jaxlm_data.formats.manifest import Manifest
from jaxlm_data.formats.metadata import Value
from jaxlm_data.io.checksums import check_whole, checking_every_read
from jaxlm_data.io.files import require_file
from jaxlm_data.io.finding import PathLike, Systems
from jaxlm_data.jobs.identity import InputChecksum, code_digest
from jaxlm_data.jobs.output import (
    Output,
    add_metadata,
    field_names,
    make_output,
    megabytes,
    narrowest_dtype,
    text_lines,
)
from jaxlm_data.jobs.run import Execution, Job, output_folder, run
from jaxlm_data.log import progress
from jaxlm_data.rows.base import Rows, as_rows, columns_of, finite_length
from jaxlm_data.rows.columns import columns_in
from jaxlm_data.rows.reading import read
from jaxlm_data.rows.span_rows import corpora_of
from jaxlm_data.rows.transform import Map
from jaxlm_data.rows.tree import describe, lineage
from jaxlm_data.text.fields import FieldNames
from jaxlm_data.text.tokenizers import load
from jaxlm_data.text.tokenizers.load import TokenizerLike
from jaxlm_data.urls import public_name

_STRETCH = 1 << 20  # values that are read and written at a time
_ALWAYS_CHECKED = 1 << 26  # tokens, which take only seconds to read
_BYTES_A_VARINT = 2.5  # for sizing ArrayRecord shards

_Stretch = tuple[Batch, Ints | None, dict[str, list[Value]]]  # columns, document ends, metadata


def write(
    source: Corpus | Rows,
    folder: PathLike,
    format: str = "array_record",
    *,
    shard_size: float = 256,
    compress: bool = False,
    record_tokens: int = 2048,
    inverted_mask: bool = False,
    tokenizer: TokenizerLike | None = None,
    fields: FieldNames | None = None,
    workers: int = 1,
    shard: str | tuple[int, int] | None = None,
    scheduler: str | None = None,
    executor: Executor | None = None,
    overwrite: bool = False,
) -> Manifest | None:
    """Writes a corpus or rows to a folder, as ArrayRecord, HDF5, JSON Lines or TSV files. If it is
    interrupted, the same call finishes the job.

    The folder holds shards, which are the data files, and a manifest, which lists them. `Corpus`
    opens a written corpus, and `Samples` opens written rows.

    >>> corpus = jd.Corpus.from_documents([[1, 2, 3], [4, 5]])
    >>> jd.write(corpus, "tokens", "hdf5")["documents"]
    2
    >>> jd.write(jd.Windows(corpus, length=2), "rows")["rows"]
    2
    >>> jd.Samples("rows")[1]["tokens"].tolist()
    [3, 4]

    Args:
        source: A `Corpus`, or finite rows such as `Windows`.
        folder: The local folder to write.
        format: "array_record" or "hdf5". Rows may also be written as "jsonl" or "tsv".
        shard_size: Roughly how many megabytes a shard has, before compression.
        compress: Uses zstd for ArrayRecord, or gzip for HDF5.
        record_tokens: The most tokens in one ArrayRecord record of a corpus. Other readers take a
            record for a document, so for MaxText's own pipeline make it the length of a row.
        inverted_mask: For rows in HDF5, stores a mask in which 1 means no loss.
        tokenizer: For "jsonl" and "tsv", adds each token's string, in columns such as "tokens_str".
        fields: The columns of rows to write, in order, as a list or joined by commas. By default,
            all of them.
        workers: How many local processes to use.
        shard: "I/N" or (I, N) does only part I, counted from 0, of N. It is for a job array such as
            Slurm's, whose last part to finish writes the manifest.
        scheduler: The address of a Dask scheduler to run on, instead of `workers`.
        executor: Any `concurrent.futures.Executor` to run on, instead of `workers`.
        overwrite: Replaces any earlier output in the folder, instead of continuing or refusing it.

    Returns:
        The manifest, as a dict. It is None while other parts of a job array are unfinished.

    Raises:
        DataError: A source file is damaged, or `folder` holds anything but this job's output.
        ValueError: The source is empty or infinite, or an option does not suit it or the format.
        TypeError: `source` is neither a corpus nor rows.
        OSError: The folder cannot be written.
    """
    if isinstance(source, str | os.PathLike):
        shown = public_name(os.fspath(source))
        raise TypeError(
            f"source must be a Corpus or rows, but is {shown!r:.80}. Call "
            "jd.write(jd.Corpus(path), folder) for tokens, jd.write(jd.Samples(path), folder) for "
            "rows, or jd.prepare(path, folder, tokenizer) for text."
        )
    output = make_output(format, compress, record_tokens, inverted_mask)
    execution = Execution(workers, shard, scheduler, executor, overwrite)
    is_text, is_corpus = output.format is None, isinstance(source, Corpus)
    make_rows = "Make rows with Windows or Packed."
    if is_text and is_corpus:
        raise ValueError(f"{format} is for rows. {make_rows}")
    if is_text and compress:
        raise ValueError(f"{format} is written uncompressed. Leave {spell('compress', True)} out.")
    if tokenizer is not None and not is_text:
        raise ValueError(
            f"{spell('tokenizer')} adds token strings, which only jsonl and tsv can hold."
        )
    if inverted_mask and (is_corpus or format != "hdf5"):
        raise ValueError(
            f"{spell('inverted_mask', True)} applies only to rows that are written as HDF5."
        )
    if fields is not None and is_corpus:
        raise ValueError(f"{spell('fields')} picks columns of rows. {make_rows}")
    if not len(source):
        raise ValueError(f"There is nothing to write: {source!r} is empty.")
    if isinstance(source, Corpus):
        _check_version_1([source], len(source))
        job = _make_corpus_job(source, output, megabytes(shard_size))
    else:
        loaded = None if tokenizer is None else load.load_tokenizer(tokenizer)
        rows = as_rows("source", source)
        picked = None if fields is None else _pick_fields(fields, field_names(rows.shapes, loaded))
        output = dataclasses.replace(output, tokenizer=loaded, fields=picked)
        job = _make_rows_job(rows, output, megabytes(shard_size))
    return run({output_folder(folder): job}, execution)[0]


def _check_version_1(corpora: Sequence[Corpus], values: int) -> None:
    """Holds folders of version 1 to their manifests, since nothing checks them as they are read.

    Args:
        values: How many the job writes. A small part of a large corpus is not worth reading it for.
    """
    for whole in {corpus.store: corpus.whole for corpus in corpora}.values():
        store = whole.store
        listed = _files_of_version_1(store)
        if listed and len(whole) <= max(2 * values, _ALWAYS_CHECKED):
            # The cache saves the parts of a job array from each reading all.
            check = functools.partial(_check_files, store.systems, listed)
            cache.cached(whole.cache_key("checked"), check, store.cache, optional=True)


def _files_of_version_1(store: Store) -> dict[str, dict[str, Any]]:
    """Returns, by path, the entries of the opened shards' files, and of their folders' assets."""
    found = {}
    for folder, listed in store.manifests.items():
        if listed["version"] == 1:
            shards = (shard["files"] for shard in listed["shards"])
            opened = (files for files in shards if f"{folder}/{files[0]['name']}" in store.files)
            for entry in itertools.chain(listed["assets"], *opened):
                found[f"{folder}/{entry['name']}"] = entry
    return found


def _check_files(systems: Systems, listed: dict[str, dict[str, Any]]) -> cache.Pieces:
    def check(path: str) -> None:
        remedy = manifest.remedy_for(listed[path])
        check_whole(require_file(systems(path), path, remedy), listed[path]["sha256"], remedy)

    with progress("Checking", len(listed), "file") as bar, ThreadPoolExecutor() as pool:
        for _ in pool.map(check, listed):
            bar.update()
    yield "files", np.array([len(listed)])


def _make_corpus_job(corpus: Corpus, output: Output, shard_size: int) -> Job:
    if output.name == "array_record":
        per_shard = max(1, int(shard_size / _BYTES_A_VARINT))
        cuts = _cut_corpus(corpus, per_shard, output.options.record_tokens)
    else:
        output = output.with_dtype(dtype := _find_dtype(corpus))
        cuts = _cut_corpus(corpus, max(1, shard_size // np.dtype(dtype).itemsize), 1)
    content = corpus.cache_key("corpus") or _digest_in_memory(corpus)
    identity: list[object] = [corpus.fingerprint, content, corpus.columns, cuts]
    facts: dict[str, Any] = {"holds": "corpus"}
    assets = {}
    if corpus.store.has_placeholders:
        facts["placeholders"] = True
    if corpus.store.holds_prompts:
        facts["prompts"] = True
    if crossing := _crossing_documents(corpus, cuts):
        facts[manifest.CROSSING] = crossing
    if corpus.metadata_names:
        facts["metadata"] = list(corpus.metadata_names)
        identity.append(corpus.whole.stored_metadata.identity())
        for name in corpus.metadata_names:  # so that a fault shows before the folder is claimed
            corpus.whole.stored_metadata.values(name)
    if corpus.text_bytes is not None:
        facts["text_bytes"] = corpus.text_bytes
    if record := corpus.tokenizer:
        assets = load.recorded_files(record, corpus.store.read_asset)
        facts["tokenizer"] = {key: value for key, value in record.items() if key != "folder"}
    read_input = functools.partial(_read_tokens, corpus, cuts)
    fill = functools.partial(_fill_tokens, read_input)
    return Job(output, len(cuts) - 1, fill, read_input, identity, corpus.store.files, facts, assets)


def _cut_corpus(corpus: Corpus, per_shard: int, per_record: int) -> list[int]:
    """Returns the token at which each shard begins, and the corpus's end."""
    if per_shard <= per_record:
        per_record = 1
    bounds, cuts = corpus.bounds, [0]
    while (cut := cuts[-1] + per_shard) < len(corpus):
        document_start = int(bounds[bounds.searchsorted(cut, "right") - 1])
        if document_start > cut - (per_shard + 1) // 2:  # which leaves at least half a shard
            cuts.append(document_start)
        else:  # within a long document, after a whole record
            cuts.append(cut - (cut - document_start) % per_record)
    return [*cuts, len(corpus)]


def _crossing_documents(corpus: Corpus, cuts: list[int]) -> list[list[int]]:
    """Returns the documents that lie in several shards, so that their ends outlive any one."""
    if not corpus.has_documents:
        return []
    inner, bounds = np.array(cuts[1:-1], np.int64), corpus.bounds
    before = bounds.searchsorted(inner, "right") - 1
    indices = np.unique(before[bounds[before] < inner])
    return np.stack([bounds[indices], bounds[indices + 1]], 1).tolist()


def _find_dtype(corpus: Corpus) -> str:
    """Reads until it is clear which type holds every id. All shards must have the same."""
    stored = np.result_type(*{part.array.dtype for part in corpus.streams["tokens"].column.parts})

    def scan() -> cache.Pieces:
        high = 0
        with progress("Finding the widest id", len(corpus), "token") as bar:
            for start in range(0, len(corpus), _STRETCH):
                tokens = corpus[start : start + _STRETCH]
                high = max(high, int(tokens.max()))
                bar.update(len(tokens))
                width = np.dtype(narrowest_dtype(high)).itemsize
                if stored.kind == "u" and width >= stored.itemsize:
                    break
        yield "range", np.array([0, high])

    found = cache.cached(corpus.cache_key("range"), scan, corpus.store.cache, optional=True)
    return narrowest_dtype(int(found["range"][1]))


def _digest_in_memory(corpus: Corpus) -> str:
    total = hashlib.sha256(corpus.bounds[:].tobytes())
    for name in corpus.columns:
        total.update(corpus.read(name, slice(None)).data)
    return total.hexdigest()


def _read_tokens(
    corpus: Corpus, cuts: list[int], number: int, checksum: InputChecksum
) -> Iterator[_Stretch]:
    for start in range(cuts[number], cuts[number + 1], _STRETCH):
        stop, ends, kept = min(start + _STRETCH, cuts[number + 1]), None, {}
        # Where a view joins two ranges of tokens a document ends, even if the files have none.
        if corpus.has_documents or len(corpus.ranges) > 1:
            first, last = corpus.bounds.searchsorted([start, stop], "right")
            first = first if start else 1
            ends = corpus.bounds[first:last] - start
            kept = _read_metadata(corpus, first - 1, last - 1)
            checksum.add_arrays({"ends": ends})
            checksum.add(kept)
        with checking_every_read():
            columns = {name: corpus.read(name, slice(start, stop)) for name in corpus.columns}
        checksum.add_arrays(columns)
        yield columns, ends, kept


def _fill_tokens(
    read_input: Callable[[int, InputChecksum], Iterator[_Stretch]],
    writer: Writer,
    number: int,
    began: datetime.datetime,
    checksum: InputChecksum,
) -> dict[str, int]:
    counts = {"tokens": 0}
    for columns, ends, kept in read_input(number, checksum):
        counts["tokens"] += len(columns["tokens"])
        if ends is not None:
            counts["documents"] = counts.get("documents", 0) + len(ends)
        add_metadata(writer, kept)
        writer.add_tokens(columns, ends)
    return counts


def _read_metadata(corpus: Corpus, first: int, stop: int) -> dict[str, list[Value]]:
    if not corpus.metadata_names:
        return {}
    stored, ids = corpus.whole.stored_metadata, corpus.ids_of(np.arange(first, stop))
    return {name: stored.values(name).exact(ids).tolist() for name in stored.names}


def _pick_fields(fields: FieldNames, known: list[str]) -> tuple[str, ...]:
    names = name_list("fields", fields, "columns")
    if not names or len(set(names)) < len(names) or not set(names) <= set(known):
        raise ValueError(
            f"fields must be distinct names among {known}, but is {fields!r}. The tokens' strings, "
            "such as tokens_str, need a tokenizer and jsonl or tsv."
        )
    return names


def _make_rows_job(rows: Rows, output: Output, shard_size: int) -> Job:
    count, values = finite_length(rows, "write"), sum(map(math.prod, rows.shapes.values()))
    corpora = corpora_of(rows)
    _check_version_1(corpora, count * values)
    shapes = {
        name: rows.shapes[name] for name in output.fields or rows.shapes if name in rows.shapes
    }
    if output.options.inverted_mask and "mask" not in shapes:
        raise ValueError(
            f"{spell('inverted_mask', True)} needs a mask column, but these rows have none."
        )
    # A few rows from all over tell the width of a line, and tell these rows from others.
    sample = rows.take(np.unique(np.arange(33) * (count - 1) // 32))
    if output.format is None:
        width: float = max(map(len, text_lines(sample, output)))
        names = list(rows.shapes)  # the writer picks, as it may want only a column's strings
    elif floats := [name for name in shapes if columns_of(rows)[name].dtype != np.int32]:
        raise ValueError(
            f"Stored rows are integers, but the columns {floats} are floats. Leave them out with "
            "fields or map, or write jsonl."
        )
    else:
        stored = sum(map(math.prod, shapes.values()))
        width = stored * (_BYTES_A_VARINT if output.name == "array_record" else 4)
        names = list(shapes)
    per_shard = max(1, int(shard_size // width))
    identity = [
        describe(rows, count),
        [corpus.store.identity or _digest_in_memory(corpus) for corpus in corpora],
        {
            name: hashlib.sha256(np.ascontiguousarray(v).data).hexdigest()
            for name, v in sample.items()
        },
        per_shard,
        code_digest(*(each.fn if isinstance(each, Map) else type(each) for each in lineage(rows))),
    ]
    read_input = functools.partial(_read_rows, rows, names, per_shard, max(1, _STRETCH // values))
    fill = functools.partial(_fill_rows, read_input)
    facts = {"holds": "rows", "columns": {name: list(shape) for name, shape in shapes.items()}}
    inputs = [path for corpus in corpora for path in corpus.store.files]
    return Job(output, -(-count // per_shard), fill, read_input, identity, inputs, facts)


def _read_rows(
    rows: Rows, names: list[str], per_shard: int, step: int, number: int, checksum: InputChecksum
) -> Iterator[Batch]:
    first, last = number * per_shard, min((number + 1) * per_shard, len(rows))
    columns = columns_of(rows)
    for indices in in_chunks(first, last, step):
        with checking_every_read():
            batch = read(rows, indices, np.zeros_like(indices))
        if columns_in(batch) != columns:
            raise ValueError(
                f"All rows must have columns {columns}, but some have {columns_in(batch)}."
            )
        picked = {name: batch[name] for name in names}
        checksum.add_arrays(picked)
        yield picked


def _fill_rows(
    read_input: Callable[[int, InputChecksum], Iterator[Batch]],
    writer: Writer,
    number: int,
    began: datetime.datetime,
    checksum: InputChecksum,
) -> dict[str, int]:
    count = 0
    for batch in read_input(number, checksum):
        writer.add_rows(batch)
        count += len(next(iter(batch.values())))
    return {"rows": count}
