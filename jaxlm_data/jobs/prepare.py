"""`prepare`: tokenizes text or other records into a folder that `Corpus` opens.

Its signature is where every option is declared and explained. From there the work passes down:
`text.inputs` reads records, `text.tasks` turns them into tokens, and `jobs.run` writes the shards.
What is decided here is how the input is divided into shards, which must not depend on the number of
workers, and what tells this job from any other, so that a restart keeps only shards of its own.
"""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm_data.checks import Ignore, integer, one_of
from jaxlm_data.errors import DataError, spell
from jaxlm_data.formats.manifest import JOB, Manifest
from jaxlm_data.io.finding import PathLike
from jaxlm_data.jobs.encode import RecordEncoder
from jaxlm_data.jobs.identity import code_digest
from jaxlm_data.jobs.output import Output, make_output, megabytes, narrowest_dtype
from jaxlm_data.jobs.run import Execution, Job, output_folder, run
from jaxlm_data.terminal import escape_controls, escape_document
from jaxlm_data.text.choices import CORPUS_FORMATS
from jaxlm_data.text.encoder import Counts, Encoder, TokenOrId
from jaxlm_data.text.fields import FieldNames
from jaxlm_data.text.inputs.base import group_pieces
from jaxlm_data.text.inputs.records import Reader, ReadOptions
from jaxlm_data.text.inputs.sources import Inputs, Wanted, open_reader
from jaxlm_data.text.tasks.base import Task
from jaxlm_data.text.tasks.options import TaskOptions
from jaxlm_data.text.tasks.recipe import Recipe, make_recipe
from jaxlm_data.text.tasks.tokens import Function
from jaxlm_data.text.tokenizers.base import BaseTokenizer, Ids
from jaxlm_data.text.tokenizers.custom import Custom
from jaxlm_data.text.tokenizers.load import TokenizerLike, files_to_keep, load_tokenizer
from jaxlm_data.text.tokenizers.subword import Subwords

_EDGE = 500  # tokens that a preview shows at each end of a long text, which may be a whole book


def prepare(
    inputs: Inputs,
    out: PathLike | None,
    tokenizer: TokenizerLike | None = None,
    *,
    task: str = "text",
    field: FieldNames | None = None,
    keep: FieldNames | None = None,
    ignore: Ignore = None,
    prompt: str | None = None,
    vocab: PathLike | None = None,
    extra_tokens: Sequence[str] = ("[CLS]", "[MASK]"),
    bos: TokenOrId | None = "auto",
    eos: TokenOrId | None = None,
    special_tokens: str | None = None,
    to: str = "hdf5",
    format: str | None = None,
    documents: str | None = None,
    encoding: str = "utf-8",
    lowercase: bool = False,
    skip_bad: bool = False,
    last_turn: str | None = None,
    roles: Mapping[str, Sequence[str]] | None = None,
    train_on: str | Sequence[str] = ("assistant",),
    template: PathLike | None = None,
    template_variables: Mapping[str, Any] | None = None,
    function: str | Callable[..., Any] | None = None,
    labels: Sequence[str] | None = None,
    annotations: PathLike | None = None,
    fim_tokens: Sequence[TokenOrId] | None = None,
    fim_rate: float | None = None,
    spm_rate: float | None = None,
    seed: int | None = None,
    preview: int | None = None,
    shard_size: float = 256,
    compress: bool = False,
    record_tokens: int = 2048,
    workers: int = 1,
    shard: str | tuple[int, int] | None = None,
    scheduler: str | None = None,
    executor: Executor | None = None,
    overwrite: bool = False,
) -> Manifest | None:
    """Tokenizes text, chats or other records, and writes them to a folder that `Corpus` opens. If
    it is interrupted, the same call finishes the job.

    Each record, such as a line of a JSON Lines file, becomes one document, which is empty if the
    record is empty or is skipped. The folder holds shards, which are the data files, and a
    manifest, which lists them with their counts and the tokenizer.

    >>> manifest = jd.prepare([{"text": "Hello"}, {"text": "world"}], "greetings", "bytes")
    >>> manifest["documents"], manifest["tokens"]
    (2, 12)
    >>> jd.Corpus("greetings").document(0).tolist()  # 256 is this tokenizer's EOS
    [72, 101, 108, 108, 111, 256]
    >>> sums = [{"prompt": "1+1=", "completion": "2"}]
    >>> jd.prepare(sums, None, "bytes", task="completion", preview=1)
    record 1: 6 tokens, 2 scored
      | 1+1=⟦scored⟧2<EOS>⟦/scored⟧
    >>> roles = {"user": ("Q: ", " "), "assistant": ("A:", ".")}
    >>> jd.prepare(sums, None, "bytes", task="completion", roles=roles, train_on="all", preview=1)
    record 1: 13 tokens, 13 scored
      | ⟦scored⟧Q: 1+1= A:2.<EOS>⟦/scored⟧
    >>> jd.prepare(sums, None, "bytes", task="prompt", roles=roles, preview=1)
    record 1: 10 tokens, 0 scored
      | Q: 1+1= A:

    Args:
        inputs: Local files, folders or globs; a `datasets.Dataset`; or an iterable of dicts. A list
            of strings is a list of paths.
        out: The local folder to write, or None with `preview`. Pairs go to `inputs` and `targets`
            inside it, and preferences to `chosen` and `rejected`.
        tokenizer: Anything that `load_tokenizer` takes, or "characters" to build a vocabulary of
            the text's characters. Only the task "tokens" needs none.
        task: What a record holds. These are the tasks, with the fields that each reads by default:
            "text" (text); "pairs" (input, target), for an encoder and a decoder; "completion"
            (prompt, completion); "chat" (messages); "preference" (prompt, chosen, rejected), for
            DPO; "prompt" (prompt, or messages), a text or a chat that ends where the model is to go
            on; "fim" (text), for fill-in-the-middle; "tags" (words, spans), for word labels; and
            "tokens" (input_ids), for records that are tokenized already.
        field: The keys or columns to read instead of the task's own, as a list or joined by commas.
            A name such as "meta.text" reaches a nested key.
        keep: Fields to store for each document, given likewise: numbers, strings, lists or objects.
            `Corpus.metadata` and `Corpus.metadata_of` return them.
        ignore: Fields, keys or roles of turns, or files to pass over, which would otherwise be
            honoured or refused.
        prompt: Builds the task's first field from others, as in "{instruction}: {input}". A
            special token's name in it is that token.
        vocab: The vocabulary file, if `tokenizer` is a file of subword-nmt or fastBPE codes.
        extra_tokens: With `vocab`, special tokens to add to it.
        bos: The token or id before each document, or "none". "auto" is what the tokenizer itself
            would add, but nothing before a chat template's text, or ids that are given.
        eos: The token or id after each document, or "none". By default it is the tokenizer's own,
            but none follows a prompt, records that are tokenized already, or a chat whose template
            ends it.
        special_tokens: With "text", a special token's name in the data, such as "<|endoftext|>",
            stays text. With "parse", it becomes that token. By default it stays text, but you must
            choose if most records hold such a name.
        to: The output's format: "hdf5" or "array_record".
        format: The input's format: "text", "jsonl", "json", "csv", "tsv", "conll", "parquet",
            "arrow", "array_record" or "tfrecord". By default, each file's suffix tells it.
        documents: What counts as one document in plain text: "file", "paragraph" or "line". By
            default it is a file, but a line for "pairs", "prompt" and a tokenizer of BPE codes.
        encoding: The text encoding of files without a byte-order mark.
        lowercase: Lowercases the text before tokenizing it.
        skip_bad: Makes an empty document of each bad record, and counts it, instead of stopping.
        last_turn: For "pairs", keeps only the input's last turn. This string separates the turns.
        roles: For chats without a template, each role's (start, end) strings, by its name.
        train_on: For chats, the roles whose turns are scored, which means they count in the loss.
            "all" scores the whole chat, and "last" only its last answer.
        template: For chats, a template's name, file or Jinja text. By default, the tokenizer's own.
            Prompts, completions and preferences in plain text become chats only if this, `roles` or
            `template_variables` is given. The tokenizer's own template is named "default".
        template_variables: Variables for the template, such as {"enable_thinking": False}.
        function: In place of a task, a function or "module:name" that turns a record into a dict of
            `tokens` and `loss_mask`, or None to skip it. It may have a parameter `tokenizer`.
        labels: For "tags", the kinds of span in order, such as ["PER", "LOC"]. By default, those
            found, sorted.
        annotations: For "tags" in mead-baseline's format, the folder of annotations. `inputs` is
            then the folder of documents.
        fim_tokens: For "fim", the three tokens or ids that mark the prefix, suffix and middle.
        fim_rate: For "fim", the share of documents to cut. By default, 0.5.
        spm_rate: The share of cut documents in suffix-prefix-middle order. By default, 0.5.
        seed: For "fim", the seed of the cuts. By default, 0.
        preview: Prints this many documents with the scored text marked, and writes nothing.
        shard_size: The most megabytes of input that go into one shard, where the input can be cut.
        compress: Uses zstd for ArrayRecord, or gzip for HDF5.
        record_tokens: The most tokens in one ArrayRecord record.
        workers: How many local processes to use.
        shard: "I/N" or (I, N) does only part I, counted from 0, of N. It is for a job array such as
            Slurm's, whose last part to finish writes the manifest.
        scheduler: The address of a Dask scheduler to run on, instead of `workers`.
        executor: Any `concurrent.futures.Executor` to run on, instead of `workers`.
        overwrite: Replaces any earlier output in the folder, instead of continuing or refusing it.

    Returns:
        The manifest, as a dict with counts such as `tokens` and `documents`. For pairs it is that
        of `targets`, and for preferences that of `rejected`. It is None for a preview, and while
        other parts of a job array are unfinished.

    Raises:
        DataError: An input or the tokenizer's file is missing or damaged, a record is bad, or `out`
            holds something other than this job's output.
        ValueError: An option is invalid, or does not go with the task.
        TypeError: `inputs` is neither paths nor records.
        ImportError: The tokenizer or the format needs an optional package that is not installed.
        OSError: The folder cannot be written.
    """
    options = TaskOptions.pick(locals())
    execution = Execution(workers, shard, scheduler, executor, overwrite)
    output = make_output(one_of("to", to, *CORPUS_FORMATS), compress, record_tokens)
    if tokenizer is not None and (tokenizer != "characters" or vocab is not None):
        tokenizer = load_tokenizer(tokenizer, vocab=vocab, extra_tokens=extra_tokens)
    if documents is None:  # BPE codes have no token for a newline
        is_by_line = task in ("pairs", "prompt", "tags") or isinstance(tokenizer, Subwords)
        documents = "line" if is_by_line else "file"
    read_options = options.read_options(skip_bad, format, documents, encoding)
    with _open_input(inputs, options, read_options) as reader:
        recipe = make_recipe(options, reader, tokenizer)
        if preview is not None:
            print(_preview(reader, recipe, preview))
            return None
        folder = _check_folder(out, recipe)
        jobs = _make_jobs(options, reader, recipe, output, megabytes(shard_size))
        return run({folder / name: job for name, job in jobs.items()}, execution)[-1]


def _open_input(inputs: Inputs, options: TaskOptions, read_options: ReadOptions) -> Reader:
    wanted = Wanted(
        options.task == "tags", options.has_fields, options.annotations, options.seeks_prompt
    )
    reader = open_reader(inputs, read_options, wanted)
    if options.keep and (plain := [file.path for file in reader.files if file.format == "text"]):
        raise ValueError(
            f"{plain[0]} is read as plain text, which has no fields for {spell('keep')}. If it is "
            f"JSON Lines, give {spell('format', 'jsonl')}."
        )
    return reader


def _check_folder(out: PathLike | None, recipe: Recipe) -> Path:
    if out is None:
        raise ValueError("out must be a folder. For a corpus in memory, call jd.tokenize.")
    folder = output_folder(out)
    if "" not in recipe.tasks and (folder / JOB).exists():
        raise DataError(
            f"{folder} holds another job's corpus, so it cannot also hold "
            f"{' and '.join(recipe.tasks)}. Use a new folder, or delete this one."
        )
    return folder


def _make_jobs(
    options: TaskOptions, reader: Reader, recipe: Recipe, output: Output, shard_size: int
) -> dict[str, Job]:
    """Returns a job for each subfolder."""
    # Small inputs are cut finer, so that they too are spread over workers.
    total = sum(file.size for file in reader.files)
    group_size = min(shard_size, max(1 << 20, total // 16))
    groups = group_pieces(reader.cut(group_size), group_size) or [[]]

    jobs, tokenizer = {}, recipe.encoder.tokenizer
    for name, task in recipe.tasks.items():
        described, assets = _describe_tokenizer(task, recipe.encoder, options.lowercase)
        facts: dict[str, Any] = {"holds": "corpus", "placeholders": True}
        if task.is_prompt:
            facts["prompts"] = True
        if tokenizer.kind:
            facts["tokenizer"] = described
        if options.keep:
            facts["metadata"] = list(options.keep)
        records = RecordEncoder(reader, task, recipe.encoder, options.keep, groups)
        code = _find_users_code(task, tokenizer)
        jobs[name] = Job(
            output.with_dtype(narrowest_dtype((described["vocab_size"] or 2**31) - 1)),
            len(groups),
            records.fill,
            records.read_input,
            reader.identity,
            inputs=reader.paths,
            facts=facts,
            assets=assets,
            options=[group_size, _digest_settings(options, records)],
            code=code,
            is_dated=task.is_dated,
            is_reproduced=records.is_reproduced if code else None,
        )
    return jobs


def _describe_tokenizer(
    task: Task, encoder: Encoder, lowercase: bool
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Returns the manifest's record of the tokenizer as this job uses it, and the files to keep."""
    tokenizer, bos, eos = encoder.tokenizer, encoder.bos, encoder.eos
    files = task.assets() | files_to_keep(tokenizer)
    largest_added = max(bos or 0, eos or 0, *task.added_ids)
    record = tokenizer.record() | {
        "vocab_size": tokenizer.vocab_size and max(tokenizer.vocab_size, largest_added + 1),
        "eos_id": eos,
        "lowercase": bool(lowercase),
        "files": list(files),  # the task's too, so that a conversion carries the labels
    }
    return (record if bos is None else record | {"bos_id": bos}), files


def _find_users_code(task: Task, tokenizer: BaseTokenizer) -> list[object]:
    code: list[object] = [task.function] if isinstance(task, Function) else []
    kind = type(tokenizer.inner if isinstance(tokenizer, Custom) else tokenizer)
    return code if kind.__module__.startswith("jaxlm_data.") else [*code, kind]


def _digest_settings(options: TaskOptions, records: RecordEncoder[Any]) -> str:
    """Hashes every option. One that can be given in several ways counts by what it came to."""
    task, encoder, tokenizer = records.task, records.encoder, records.encoder.tokenizer
    resolved = {
        "bos": encoder.bos,
        "eos": encoder.eos,
        "special_tokens": encoder.parses_names,
        "function": None,  # it is in the job's `code`
        "annotations": None,  # its files are in the reader's identity
    }
    # Which fields are optional follows from the other options, but their order varies by process.
    reading = dataclasses.asdict(records.reader.options) | {"optional": None}
    return code_digest(
        vars(options) | resolved | task.identity(),
        reading,
        task.assets(),
        [tokenizer.config(), tokenizer.prepends_space],
    )


def _preview(reader: Reader, recipe: Recipe, count: int) -> str:
    """Decodes the very ids that would be stored, and marks those that would be scored."""
    count = integer("preview", count, 1)
    sides, tokenizer = [], recipe.encoder.tokenizer
    for name, task in recipe.tasks.items():
        records, shown = RecordEncoder(reader, task, recipe.encoder), []
        parsed = reader.documents(reader.files, task.parse, Counts())
        for placed in itertools.islice((each for each in parsed if each[2] is not None), count):
            (columns, _), _ = records.encode_batch([placed])
            tokens, (piece, number, _) = columns["tokens"], placed
            mask = columns.get("loss_mask", np.full_like(tokens, not task.is_prompt))
            title = " ".join(filter(None, [escape_controls(piece.place(number)), name]))
            if "loss_mask" in columns or task.is_prompt or len(tokens) <= 4 * _EDGE:
                text = _decode_with_marks(tokens, mask, tokenizer)
            else:
                text = _decode_ends(tokens, tokenizer)
            heading = f"{title}: {len(tokens):,} tokens, {mask.sum():,} scored"
            shown.append("\n  | ".join([heading, *text.split("\n")]))
        sides.append(shown)
    return "\n".join(itertools.chain(*zip(*sides, strict=True))) or "There are no documents."


def _decode_ends(tokens: Ids, tokenizer: BaseTokenizer) -> str:
    first, last = (
        escape_document(tokenizer.decode(e.tolist())) for e in (tokens[:_EDGE], tokens[-_EDGE:])
    )
    return f"⟦scored⟧{first}\n⟦{len(tokens) - 2 * _EDGE:,} more tokens⟧\n{last}⟦/scored⟧"


def _decode_with_marks(tokens: Ids, mask: Ids, tokenizer: BaseTokenizer) -> str:
    """Each run is decoded with all before it, which keeps the space at its start."""
    runs, before, stop = [], "", 0
    for is_scored, slots in itertools.groupby(mask.tolist()):
        stop += len(list(slots))
        text = tokenizer.decode(tokens[:stop].tolist())
        added = escape_document(text[len(os.path.commonprefix([before, text])) :])  # noqa: RUF071
        runs.append(f"⟦scored⟧{added}⟦/scored⟧" if is_scored else added)
        before = text
    return "".join(runs)
