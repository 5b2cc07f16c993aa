"""`info` and `verify`: what some files hold, and whether all of it can be read.

`verify` has to go on past a damaged file and name every one, where opening a corpus stops at the
first. So it opens and reads each file by itself.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxlm_data.arrays import Array
from jaxlm_data.checks import ignored_names, integer
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.discover import CorpusFinder
from jaxlm_data.errors import DataError, NotACorpus
from jaxlm_data.formats import manifest
from jaxlm_data.io.files import File, file_at
from jaxlm_data.io.finding import Paths, Systems
from jaxlm_data.rows.base import columns_of
from jaxlm_data.rows.columns import sides_in
from jaxlm_data.rows.samples import Samples
from jaxlm_data.terminal import progress

_STRETCH = 1 << 22


def open_any(paths: Paths, **options: Any) -> Corpus | Samples:
    """Opens files as a corpus, with `Corpus`'s options, or else as ready-made rows."""
    try:
        return Corpus(paths, **options)
    except NotACorpus:
        shared = {name: options.get(name) for name in ("ignore", "cache", "storage_options")}
        return Samples(paths, **shared)


def info(paths: Paths, **options: Any) -> dict[str, Any]:
    """Returns the format, size, columns and tokenizer of tokenized files. It reads only their
    headers and indexes, where the format has those.

    >>> _ = jd.prepare([{"text": "Hello"}, {"text": "world"}], "web", "bytes")
    >>> facts = jd.info("web")
    >>> facts["format"], facts["tokens"], facts["documents"], facts["tokenizer"]
    ('hdf5', 12, 2, 'bytes')

    Args:
        paths: A file, folder, glob or URL, or a list of these. They may hold a corpus, which is a
            stream of tokens, or ready-made rows, which are sequences of a fixed length.
        **options: The keyword arguments of `Corpus`, such as `dtype`, `key` and `eos_id`.

    Returns:
        A dict of `format`, `files` (their number), `tokens`, `documents`, `columns` and `dtype`. A
        corpus also has `tokenizer`, and `metadata` if it stores any. Ready-made rows also have
        `rows`, and their `columns` give each column's shape. What is unknown is None.

    Raises:
        DataError: A file is missing, damaged, or in no known format.
        ValueError: An option has an invalid value.
        TypeError: An option is unknown.
    """
    opened = open_any(paths, **options)
    shards = (opened if isinstance(opened, Corpus) else opened.corpora[0]).store.shards
    kinds = {shard.notes.get("kind", shard.format) for shard in shards}
    types = {np.dtype(next(iter(shard.arrays.values())).dtype).name for shard in shards}
    facts: dict[str, Any] = {"format": ", ".join(sorted(kinds)), "files": len(shards)}
    if isinstance(opened, Corpus):
        stored = sum(map(opened.store.count_documents, shards))
        facts["tokens"] = len(opened)
        facts["documents"] = stored if opened.stores_documents else opened.num_documents
        facts["columns"] = list(opened.columns)
        if opened.metadata_names:
            facts["metadata"] = list(opened.metadata_names)
        facts["tokenizer"] = (opened.tokenizer or {}).get("name")
    else:
        facts["tokens"] = len(opened) * math.prod(opened.shapes.get("tokens", (0,)))
        facts |= {"documents": None, "rows": len(opened)}
        facts["columns"] = {name: list(shape) for name, shape in opened.shapes.items()}
    return facts | {"dtype": ", ".join(sorted(types))}


def verify(paths: Paths, *, vocab_size: int | None = None, **options: Any) -> list[str]:
    """Reads every token of some files, and returns a message for each file that is missing or
    damaged. An empty list means that all are sound.

    It checks the checksums of a folder that `prepare` or `write` made, the structure of each file,
    and the range of the token ids.

    >>> _ = jd.prepare([{"text": "Hello"}], "web", "bytes")
    >>> jd.verify("web")
    []
    >>> jd.verify("web", vocab_size=200)  # doctest: +ELLIPSIS
    ['...h5 holds id 256, outside 0 to 199. Check the tokenizer and dtype.']

    Args:
        paths: A file, folder, glob or URL, or a list of these, with a corpus or ready-made rows.
        vocab_size: If given, every token id must be below it.
        **options: The keyword arguments of `Corpus`, such as `dtype`, `key` and `eos_id`.

    Raises:
        ValueError: `vocab_size` or an option has an invalid value. A bad file raises nothing.
        TypeError: An option is unknown.
    """
    limit = 2**31 if vocab_size is None else integer("vocab_size", vocab_size, 1)
    systems = Systems(options.get("storage_options"))
    finder = CorpusFinder(systems, whole=False, ignore=ignored_names(options.get("ignore")))
    try:
        files = finder.files(paths)
    except DataError as error:
        return [str(error)]
    options["storage_options"] = systems.options  # with the signatures of side files
    problems: dict[str, str] = {}
    listed = {}
    named = {file.path for file in files}
    for folder, content in finder.manifests.items():
        for name, facts in manifest.files(content, assets=True).items():
            if folder in finder.folders or f"{folder}/{name}" in named:
                listed[f"{folder}/{name}"] = facts
    with progress("Verifying", len(listed) + len(files), "file") as bar:
        for path, (size, checksum) in listed.items():
            if fault := _checksum_fault(systems, path, size, checksum):
                problems[path] = f"{path} {fault}. Restore it, or delete it and write it again."
            bar.update()
        for file in files:
            try:
                if file.path not in problems:
                    _read_all(file, limit, options)
            except DataError as error:
                problems[file.path] = str(error)
            bar.update()
    try:
        open_any(paths, **options)  # finds what is wrong with the set as a whole
    except DataError as error:
        if not any(path in str(error) for path in problems):
            problems[""] = str(error)
    return list(dict.fromkeys(problems.values()))


def _checksum_fault(systems: Systems, path: str, size: int, checksum: str) -> str | None:
    try:
        file = file_at(systems(path), path)
        if file is None:
            return "is missing"
        if file.size != size:
            return f"has {file.size} bytes, not the manifest's {size}"
        actual = file.digest()
    except DataError:
        return "could not be read"
    return None if actual == checksum else "does not match the manifest's checksum"


def _read_all(file: File, limit: int, options: Mapping[str, Any]) -> None:
    opened = open_any(file, **options)  # as a `File`, so that no manifest is read again
    for ids in _ids(opened):
        if ids.size and not 0 <= ids.min() <= ids.max() < limit:
            worst = ids.min() if ids.min() < 0 else ids.max()
            raise DataError(
                f"{file.path} holds id {worst}, outside 0 to {limit - 1}. Check the tokenizer and "
                "dtype."
            )


def _ids(opened: Corpus | Samples) -> Iterator[Array]:
    if isinstance(opened, Corpus):
        if opened.stores_documents:
            collections.deque(opened.store.document_ends(opened.store.shards[0]), 0)
        for start in range(0, len(opened), _STRETCH):
            columns = {n: opened.read(n, slice(start, start + _STRETCH)) for n in opened.columns}
            yield columns["tokens"]
        return
    step = max(1, _STRETCH // sum(map(math.prod, opened.shapes.values())))
    for start in range(0, len(opened), step):
        rows = opened.take(np.arange(start, min(start + step, len(opened))))
        yield from (rows[f"{side}tokens"] for side in sides_in(columns_of(opened)))
        if "targets" in rows and "mask" in rows:
            yield rows["targets"][rows["mask"] != 0]
