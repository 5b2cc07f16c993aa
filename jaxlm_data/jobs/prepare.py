"""`prepare`: text to a corpus."""

import concurrent.futures
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxlm_data.checks import integer, one_of
from jaxlm_data.jobs.encode import Encoder
from jaxlm_data.jobs.marks import outline
from jaxlm_data.jobs.output import Output, megabytes, narrowest, writer_settings
from jaxlm_data.jobs.run import Execution, Job, output_folder, run
from jaxlm_data.text import tasks
from jaxlm_data.text.base import BaseTokenizer
from jaxlm_data.text.characters import Characters
from jaxlm_data.text.inputs import grouped
from jaxlm_data.text.options import Outputs, TaskOptions
from jaxlm_data.text.records import Reader, ReadOptions
from jaxlm_data.text.sources import Inputs, Wanted, open_reader
from jaxlm_data.text.tokenizers import Custom, TokenizerLike, import_named, load_tokenizer


def prepare(
    inputs: Inputs,
    out: str | os.PathLike[str],
    tokenizer: TokenizerLike,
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
    annotations: str | os.PathLike[str] | None = None,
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
    settings = writer_settings(compress, record_tokens)
    options = TaskOptions(
        task, field, lowercase, last_turn, roles, train_on, function, labels, annotations
    )
    needed = None if function else options.fields.names
    reading = ReadOptions(format, documents, encoding, skip_bad, needed)
    reader = open_reader(inputs, reading, Wanted(task == "tags", field is not None, annotations))

    # Small inputs are cut finer, so that they too are spread over workers.
    total = sum(file.size for file in reader.files)
    group_size = min(megabytes(shard_size), max(1 << 20, total // 16))
    groups = grouped(reader.cut(group_size), group_size) or [[]]

    outputs = options.outputs(reader)
    if isinstance(tokenizer, str) and tokenizer == "characters":
        tokenizer = _characters(reader, outputs.values(), eos)
    tokenizer = load_tokenizer(tokenizer)
    if function is not None:
        function = import_named(function) if isinstance(function, str) else function
        outputs, eos = {"": tasks.Function(function, tokenizer)}, "none"
    eos_id = _eos_id(tokenizer, eos)

    assets = _assets(outputs) | tokenizer.files()
    vocab_size = tokenizer.vocab_size and max(tokenizer.vocab_size, (eos_id or 0) + 1)
    settings["dtype"] = narrowest(0, (vocab_size or 2**31) - 1)
    described = tokenizer.record() | {
        "vocab_size": vocab_size,
        "eos_id": eos_id,
        "lowercase": bool(lowercase),
        "files": list(assets),  # so that a conversion carries the labels too
    }
    notes = {"holds": "corpus", "tokenizer": described}
    # This names the job in its folder. With any change, an interrupted job cannot be finished.
    identity = [
        reader.identity,
        _option_values(options, reader.options, group_size),
        [outline(function), tokenizer.sample_ids(), str(assets.get("labels.json"))],
    ]
    code = [function, type(tokenizer.inner) if isinstance(tokenizer, Custom) else None]
    jobs = {}
    for subfolder, task_of_folder in outputs.items():
        fill = Encoder(reader, groups, task_of_folder, tokenizer, eos_id).fill
        job = Job(
            Output(to, settings),
            len(groups),
            fill,
            identity,
            reader.paths,
            notes,
            assets,
            code,
        )
        jobs[output_folder(out) / subfolder] = job
    return run(jobs, execution)


def _characters(reader: Reader, outputs: Iterable[tasks.Task], eos: str | int | None) -> Characters:
    """Builds a vocabulary of the text's characters, and the EOS if that is one."""
    seen = {eos} if isinstance(eos, str) and len(eos) == 1 and not eos.isdecimal() else set()
    for task in outputs:
        for document in reader.scan(task.parse):
            seen.update(*task.texts(document))
    return Characters.from_text(seen)


def _eos_id(tokenizer: BaseTokenizer, eos: str | int | None) -> int | None:
    if eos == "none":
        return None
    if eos is None:
        found, fault = tokenizer.eos_id, "has no known end-of-document token"
    elif isinstance(eos, str) and not eos.isdecimal():
        found, fault = tokenizer.token_id(eos), f"has no token {eos!r}"
    else:
        return integer("eos", int(eos), 0, 2**31 - 1)
    if found is None:
        raise ValueError(
            f"The tokenizer {tokenizer.name} {fault}. Give --eos TOKEN, --eos ID or --eos none."
        )
    return found


def _assets(outputs: Outputs) -> dict[str, bytes]:
    return {name: data for task in outputs.values() for name, data in task.assets().items()}


def _option_values(options: TaskOptions, reading: ReadOptions, group_size: int) -> list[object]:
    """Returns the options that decide the output, but for those that the manifest holds."""
    return [
        *(options.task, options.fields.names),
        *(reading.format, reading.documents, reading.encoding, reading.skip_bad),
        *(options.last_turn, options.roles, list(options.train_on), group_size),
    ]
