"""`prepare`: text to a corpus."""

import codecs
import collections
import concurrent.futures
import dataclasses
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm_data.errors import DataError, integer, one_of
from jaxlm_data.jobs.run import Execution, Job, code_mark, run
from jaxlm_data.jobs.write import megabytes, narrowest, writer_settings
from jaxlm_data.storage.discover import Paths, normalised
from jaxlm_data.text import inputs as files
from jaxlm_data.text import tagging, tasks
from jaxlm_data.text.characters import Characters
from jaxlm_data.text.inputs import BadRecord, Piece
from jaxlm_data.text.records import Reader
from jaxlm_data.text.tokenizers import Base, Unencodable, import_named, load_tokenizer

_BATCH = 1 << 21  # characters that are encoded at a time


def prepare(
    inputs: Paths,
    out: Any,
    tokenizer: Any,
    *,
    task: str = "text",
    field: str | Sequence[str] | None = None,
    eos: str | int | None = None,
    to: str = "hdf5",
    format: str | None = None,
    documents: str = "line",
    encoding: str = "utf-8",
    lowercase: bool = False,
    skip_bad: bool = False,
    last_turn: str | None = None,
    roles: Mapping[str, Sequence[str]] | None = None,
    train_on: Sequence[str] = ("assistant",),
    function: str | Callable[..., Any] | None = None,
    labels: Sequence[str] | None = None,
    annotations: Any = None,
    shard_size: float = 256,
    compress: bool = False,
    record_tokens: int = 2048,
    workers: int = 1,
    shard: str | tuple[int, int] | None = None,
    scheduler: str | None = None,
    executor: concurrent.futures.Executor | None = None,
    overwrite: bool = False,
) -> dict[str, Any] | None:
    """Tokenizes text into a corpus. The arguments from `shard_size` on are those of `write`.

    Args:
        inputs: Files, folders or globs.
        out: The corpus's folder. Pairs go to `inputs` and `targets` inside it.
        tokenizer: What `load_tokenizer` takes, or "characters" to build that from the text.
        task: "text", "pairs", "completion", "chat" or "tags".
        field: The task's fields in a record, as a list or joined by commas.
        eos: The token or id after each document, or "none". By default, the tokenizer's own.
        to: "hdf5" or "array_record".
        format: "text", "jsonl", "parquet", "array_record" or "conll"; by default, by suffix.
        documents: In plain text, a document is a "line", a "paragraph" or a "file".
        encoding: Of files without a byte-order mark.
        lowercase: Lowers the text first.
        skip_bad: Counts bad records and goes on, instead of stopping at the first.
        last_turn: For pairs, keeps only the input's last turn; this string separates turns.
        roles: For chat, each role's start and end string.
        train_on: For chat, the roles whose turns are scored.
        function: In place of a task, turns a record into `tokens` and `loss_mask`.
        labels: For tags, the kinds of span in order; by default, those found, sorted.
        annotations: For tags, mead's folder of annotations. `inputs` is its documents' folder.

    Returns:
        The manifest (for pairs, the targets'), or None while a job array is unfinished.
    """
    execution = Execution(workers, shard, scheduler, executor, overwrite)
    one_of("to", to, "hdf5", "array_record")
    one_of("format", format, None, *files.FORMATS)
    one_of("documents", documents, "line", "paragraph", "file")
    try:
        codecs.lookup(encoding)
    except LookupError:
        raise ValueError(f"There is no encoding {encoding!r}. Try utf-8 or latin-1.") from None
    fields = _fields(task, field)
    for name, value, owner in [
        ("last_turn", last_turn, "pairs"),
        ("roles", roles, "chat"),
        ("labels", labels, "tags"),
        ("annotations", annotations, "tags"),
        ("function", function, "text"),
    ]:
        if value is not None and task != owner:
            raise ValueError(f"{name} goes with --task {owner}, but the task is {task!r}.")
    found, mead = files.find(inputs, format or ("text" if annotations else None)), None
    if annotations is not None:
        mead = tagging.Mead(os.path.dirname(found[0].path), normalised(annotations)[0])
        found = [piece for piece in found if not piece.path.endswith(".vocab")]
    elif task == "tags" and format is None:  # tagged plain text can only be CoNLL
        found = [dataclasses.replace(p, format="conll") if p.format == "text" else p for p in found]
    if field not in (None, "text") and (plain := [p for p in found if p.format == "text"]):
        raise ValueError(
            f"{plain[0].path} is read as plain text, which has no --field. If it is JSON Lines, "
            "give --format jsonl."
        )
    reader = Reader(encoding, documents, None if function else fields, mead)
    # Small inputs are cut finer, so that they too are spread over workers.
    size = min(megabytes(shard_size), max(1 << 20, sum(piece.size for piece in found) // 16))
    groups = files.grouped([part for piece in found for part in reader.cut(piece, size)], size)
    work = _Work(reader, groups or [[]], skip_bad, tasks.Task(fields, lowercase))

    outputs, assets = {Path(out): work.task}, {}
    if task == "pairs":
        sides = {"inputs": 0, "targets": 1}
        outputs = {
            Path(out, n): tasks.PairSide(fields, lowercase, i, last_turn) for n, i in sides.items()
        }
    elif task == "completion":
        outputs[Path(out)] = tasks.Completion(fields, lowercase)
    elif task == "chat":
        outputs[Path(out)] = tasks.Chat(fields, lowercase, roles, train_on)
    elif task == "tags":
        outputs[Path(out)] = tags = tasks.Tags(fields, lowercase)
        tags.ids = tagging.label_ids(labels or (mead.kinds if mead else work.kinds(tags)))
        assets["labels.json"] = json.dumps(tags.ids, indent=1).encode()
    if isinstance(tokenizer, str) and tokenizer == "characters":
        tokenizer = work.characters(list(outputs.values()), eos)
    work.tokenizer = tokenizer = load_tokenizer(tokenizer)
    if function is not None:
        function = import_named(function) if isinstance(function, str) else function
        outputs[Path(out)], eos = tasks.Function(function, tokenizer), "none"
    work.eos = _eos_id(tokenizer, eos)

    settings = writer_settings(compress, record_tokens)
    vocab_size = tokenizer.vocab_size and max(tokenizer.vocab_size, (work.eos or 0) + 1)
    settings["dtype"] = narrowest(0, (vocab_size or 2**31) - 1)
    record = tokenizer.record() | {"vocab_size": vocab_size, "eos_id": work.eos}
    record["lowercase"] = bool(lowercase)
    assets |= tokenizer.files()
    record["files"] = list(assets)  # so that a conversion carries the labels too
    paths = [piece.path for piece in found] + (mead.files(found) if mead else [])
    source = [
        [(path, os.stat(path).st_size, os.stat(path).st_mtime_ns) for path in paths],
        [
            task,
            fields,
            format,
            documents,
            encoding,
            skip_bad,
            last_turn,
            roles,
            list(train_on),
            size,
        ],
        [code_mark(function), tokenizer.behaviour(), str(assets.get("labels.json"))],
    ]
    for folder, work.task in outputs.items():
        notes = {"holds": "corpus", "tokenizer": record}
        result = run(
            Job(to, settings, len(work.groups), work, source, paths, notes, assets),
            folder,
            execution,
        )
    return result


def _fields(task: str, field: str | Sequence[str] | None) -> Sequence[str]:
    usual = tasks.FIELDS[one_of("task", task, *tasks.FIELDS)]
    fields = usual if field is None else field.split(",") if isinstance(field, str) else field
    if len(fields) != len(usual):
        raise ValueError(f"--task {task} needs --field like {','.join(usual)}, but got {field!r}.")
    return list(fields)


def _eos_id(tokenizer: Base, eos: str | int | None) -> int | None:
    if eos == "none":
        return None
    if eos is None or (isinstance(eos, str) and not eos.isdecimal()):
        found = tokenizer.eos_id if eos is None else tokenizer.token_id(eos)
        if found is None:
            fault = "has no known end-of-document token" if eos is None else f"has no token {eos!r}"
            raise ValueError(
                f"The tokenizer {tokenizer.name} {fault}. Give --eos TOKEN, --eos ID or --eos none."
            )
        return found
    return integer("eos", int(eos), 0, 2**31 - 1)


@dataclasses.dataclass
class _Work:
    """Fills one shard from one group of pieces. It is sent to the workers."""

    reader: Reader
    groups: list[list[Piece]]
    skip_bad: bool
    task: tasks.Task
    tokenizer: Any = None
    eos: int | None = None

    def parsed(
        self, pieces: Sequence[Piece], parse: Callable[[Any], Any], counts: dict[str, int]
    ) -> Iterator[tuple[Piece, int, Any]]:
        for piece in pieces:
            for number, record in self.reader.read(piece):
                try:
                    if isinstance(record, BadRecord):
                        raise record
                    document = parse(record)
                except BadRecord as error:
                    if not self.skip_bad:
                        raise DataError(
                            f"{piece.place(number)}: {error} (--skip-bad goes on without it.)"
                        ) from error
                    counts["skipped_bad"] += 1
                    continue
                if document is None:
                    counts["skipped_empty"] += 1
                else:
                    yield piece, number, document

    def _all(self, parse: Callable[[Any], Any]) -> Iterator[Any]:
        pieces = [piece for group in self.groups for piece in group]
        return (document for _, _, document in self.parsed(pieces, parse, collections.Counter()))

    def kinds(self, task: tasks.Tags) -> list[str]:
        return sorted({kind for _, spans in self._all(task.spans) for _, _, kind in spans})

    def characters(self, every: Sequence[tasks.Task], eos: Any) -> Characters:
        seen = set(eos if isinstance(eos, str) and len(eos) == 1 and not eos.isdecimal() else "")
        for task in every:
            for document in self._all(task.parse):
                seen.update(*task.texts(document))
        return Characters.from_text(seen)

    def _batches(self, number: int, counts: dict[str, int]) -> Iterator[list[Any]]:
        batch, size = [], 0
        for item in self.parsed(self.groups[number], self.task.parse, counts):
            batch.append(item)
            size += self.task.size(item[2]) + 32
            if size >= _BATCH:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _encode(self, batch: list[Any]) -> tasks.Encoded:
        try:
            return self.task.encode(
                self.tokenizer, [document for _, _, document in batch], self.eos
            )
        except Unencodable as error:
            piece, number, _ = batch[error.index]
            raise DataError(f"{piece.place(number)}: {error}") from error

    def __call__(self, writer: Any, number: int) -> dict[str, int]:
        counts = dict.fromkeys(("tokens", "documents", "skipped_bad", "skipped_empty"), 0)

        def write(columns: Mapping[str, Any], lengths: Any) -> None:
            writer.add_tokens(columns, np.cumsum(lengths, dtype=np.int64))
            counts["tokens"] += len(columns["tokens"])
            counts["documents"] += len(lengths)

        write(dict.fromkeys(("tokens", *self.task.columns), np.empty(0, np.int32)), [])
        ahead: collections.deque[concurrent.futures.Future[tasks.Encoded]] = collections.deque()
        with concurrent.futures.ThreadPoolExecutor(self.tokenizer.threads) as pool:
            for batch in self._batches(number, counts):  # reads and writes while others encode
                ahead.append(pool.submit(self._encode, batch))
                if len(ahead) > self.tokenizer.threads:
                    write(*ahead.popleft().result())
            while ahead:
                write(*ahead.popleft().result())
        return counts
