"""`prepare`: text to a corpus."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm_data.checks import Ignore, integer, one_of
from jaxlm_data.errors import DataError, python_terms
from jaxlm_data.formats.manifest import JOB, Manifest
from jaxlm_data.io.finding import PathLike
from jaxlm_data.jobs.encode import Encoder, is_reproduced
from jaxlm_data.jobs.identity import code_digest
from jaxlm_data.jobs.output import Output, megabytes, narrowest, writer_settings
from jaxlm_data.jobs.run import Execution, Job, output_folder, run
from jaxlm_data.terminal import harmless, inert
from jaxlm_data.text.encoder import Counts, TokenOrId
from jaxlm_data.text.fields import FieldNames
from jaxlm_data.text.inputs.base import grouped
from jaxlm_data.text.inputs.records import Reader, ReadOptions
from jaxlm_data.text.inputs.sources import Inputs, Wanted, open_reader
from jaxlm_data.text.tasks.options import TaskOptions
from jaxlm_data.text.tasks.recipe import Recipe, make_recipe
from jaxlm_data.text.tasks.tokens import Function
from jaxlm_data.text.tokenizers.base import BaseTokenizer, Ids
from jaxlm_data.text.tokenizers.custom import Custom
from jaxlm_data.text.tokenizers.load import TokenizerLike, files_to_keep, load_tokenizer
from jaxlm_data.text.tokenizers.subword import Subwords

# ----
# The first documents of a job, as text that is safe to print.


_EDGE = 500  # tokens that are shown at each end of a long text, which may be a whole book


def preview_text(reader: Reader, recipe: Recipe, count: int) -> str:
    """Decodes the very ids that would be stored, and marks those that would be scored."""
    sides = []
    for name, task in recipe.outputs.items():
        encoder, shown = Encoder(reader, [], task, recipe.encoding), []
        documents = reader.documents(reader.files, task.parse, Counts())
        for placed in itertools.islice((each for each in documents if each[2] is not None), count):
            (columns, _), _ = encoder.encode([placed])
            tokens, (piece, number, _) = columns["tokens"], placed
            mask = columns.get("loss_mask", np.ones_like(tokens))
            title = " ".join(filter(None, [inert(piece.place(number)), name]))
            if "loss_mask" in columns or len(tokens) <= 4 * _EDGE:
                text = _marked(tokens, mask, recipe.encoding.tokenizer)
            else:
                text = _ends(tokens, recipe.encoding.tokenizer)
            lines = text.split("\n")
            shown.append(
                f"{title}: {len(tokens):,} tokens, {mask.sum():,} scored\n"
                + "\n".join(f"  | {line}" for line in lines)
            )
        sides.append(shown)
    return "\n".join(itertools.chain(*zip(*sides, strict=True))) or "There are no documents."


def _ends(tokens: Ids, tokenizer: BaseTokenizer) -> str:
    first, last = (
        harmless(tokenizer.decode(e.tolist())) for e in (tokens[:_EDGE], tokens[-_EDGE:])
    )
    return f"⟦scored⟧{first}\n⟦{len(tokens) - 2 * _EDGE:,} more tokens⟧\n{last}⟦/scored⟧"


def _marked(tokens: Ids, mask: Ids, tokenizer: BaseTokenizer) -> str:
    """Each run is decoded with all before it, which keeps the space at its start."""
    parts, before, stop = [], "", 0
    for is_scored, slots in itertools.groupby(mask.tolist()):
        stop += len(list(slots))
        text = tokenizer.decode(tokens[:stop].tolist())
        added = harmless(text[len(os.path.commonprefix([before, text])) :])  # noqa: RUF071
        parts.append(f"⟦scored⟧{added}⟦/scored⟧" if is_scored else added)
        before = text
    return "".join(parts)


# ----
# The jobs that `prepare` runs: how their input is divided, and what names them in a folder.


# Raise this whenever the same input and options give other shards, so that no job keeps old ones.
_RULES = 2


def text_jobs(
    options: TaskOptions, reader: Reader, recipe: Recipe, output: Output, shard_size: int
) -> dict[str, Job]:
    """Returns a job for each subfolder."""
    # Small inputs are cut finer, so that they too are spread over workers.
    total = sum(file.size for file in reader.files)
    group_size = min(shard_size, max(1 << 20, total // 16))
    groups = grouped(reader.cut(group_size), group_size) or [[]]

    tokenizer = recipe.encoding.tokenizer
    assets = recipe.assets() | files_to_keep(tokenizer)
    described = _tokenizer_record(recipe, options.lowercase, list(assets))
    notes: dict[str, Any] = {"holds": "corpus", "placeholders": True}
    if tokenizer.kind:
        notes["tokenizer"] = described
    if options.kept:
        notes["metadata"] = list(options.kept)
    dtype = narrowest((described["vocab_size"] or 2**31) - 1)
    output = Output(output.name, output.settings | {"dtype": dtype})

    first = next(iter(recipe.outputs.values()))
    function = first.function if isinstance(first, Function) else None
    own_class = type(tokenizer.inner if isinstance(tokenizer, Custom) else tokenizer)
    is_ours = own_class.__module__.startswith("jaxlm_data.")
    code = [function, None if is_ours else own_class]
    # This names the job in its folder. With any change, an interrupted job cannot be finished.
    identity = [
        _RULES,
        reader.identity,
        _option_values(options, reader.options, group_size),
        [tokenizer.sample_ids(), tokenizer.config(), str(assets.get("labels.json"))],
        code_digest(_encoding_values(options, recipe) | first.identity(recipe.encoding)),
    ]

    jobs = {}
    for name, task in recipe.outputs.items():
        encoder = Encoder(reader, groups, task, recipe.encoding, options.kept)
        job = Job(output, len(groups), encoder.fill, identity, reader.paths, notes, assets, code)
        job.dated_fill = encoder.fill_as_begun_at
        if function is not None or not is_ours:
            job.is_reproduced = functools.partial(is_reproduced, encoder)
        jobs[name] = job
    return jobs


def _tokenizer_record(recipe: Recipe, lowercase: bool, files: list[str]) -> dict[str, Any]:
    tokenizer, bos, eos = recipe.encoding.tokenizer, recipe.encoding.bos, recipe.encoding.eos
    added = [bos or 0, eos or 0, *(i for task in recipe.outputs.values() for i in task.own_ids)]
    vocab_size = tokenizer.vocab_size and max(tokenizer.vocab_size, max(added) + 1)
    record = tokenizer.record() | {
        "vocab_size": vocab_size,
        "eos_id": eos,
        "lowercase": bool(lowercase),
        "files": files,  # so that a conversion carries the labels too
    }
    return record if bos is None else record | {"bos_id": bos}


def _option_values(options: TaskOptions, reading: ReadOptions, group_size: int) -> list[object]:
    """Returns the options that decide the output, but for those that the manifest holds."""
    return [
        *(options.task, options.fields.names),
        *(reading.format, reading.documents, reading.encoding, reading.skip_bad),
        *(options.last_turn, options.roles, list(options.train_on), group_size),
    ]


def _encoding_values(options: TaskOptions, recipe: Recipe) -> dict[str, object]:
    """Returns the other options, whose values need not be JSON."""
    return {
        "prompt": options.prompt,
        "ignore": options.ignored,
        "parses": recipe.encoding.parses,
        "variables": options.template_variables,
        "markers": [recipe.encoding.bos, recipe.encoding.eos],
    }


_ALWAYS_IN_FIELDS = ("completion", "chat", "preference", "tokens")


@python_terms()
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
    train_on: Sequence[str] = ("assistant",),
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
            DPO; "fim" (text), for fill-in-the-middle; "tags" (words, spans), for word labels; and
            "tokens" (input_ids), for records that are tokenized already.
        field: The keys or columns to read instead of the task's own, as a list or joined by commas.
            A name such as "meta.text" reaches a nested key.
        keep: Fields to store for each document, given likewise. `Corpus.metadata` returns them.
        ignore: Fields, keys or roles of turns, or files to pass over, which would else be honoured
            or refused.
        prompt: Builds the task's first field from others, as in "{instruction}: {input}". A
            special token's name in it is that token.
        vocab: The vocabulary file, if `tokenizer` is a file of subword-nmt or fastBPE codes.
        extra_tokens: With `vocab`, special tokens to add to it.
        bos: The token or id before each document, or "none". "auto" is what the tokenizer itself
            would add, but nothing before a chat template's text, or ids that are given.
        eos: The token or id after each document, or "none". By default it is the tokenizer's own,
            but none follows records that are tokenized already, or a chat whose template ends it.
        special_tokens: With "text", a special token's name in the data, such as "<|endoftext|>",
            stays text. With "parse", it becomes that token. By default it stays text, but you must
            choose if most records hold such a name.
        to: The output's format: "hdf5" or "array_record".
        format: The input's format: "text", "jsonl", "json", "csv", "tsv", "conll", "parquet",
            "arrow", "array_record" or "tfrecord". By default, each file's suffix tells it.
        documents: What counts as one document in plain text: "file", "paragraph" or "line". By
            default it is a file, but a line for "pairs" and for a tokenizer of BPE codes.
        encoding: The text encoding of files without a byte-order mark.
        lowercase: Lowercases the text before tokenizing it.
        skip_bad: Makes an empty document of each bad record, and counts it, instead of stopping.
        last_turn: For "pairs", keeps only the input's last turn. This string separates the turns.
        roles: For chats without a template, each role's (start, end) strings, by its name.
        train_on: For chats, the roles whose turns are scored, which means they count in the loss.
        template: For chats, a template's name, file or Jinja text. By default, the tokenizer's own.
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
    execution = Execution(workers, shard, scheduler, executor, overwrite)
    output = Output(
        one_of("to", to, "hdf5", "array_record"), writer_settings(compress, record_tokens)
    )
    options = TaskOptions(
        task=task,
        field=field,
        prompt=prompt,
        bos=bos,
        eos=eos,
        special_tokens=special_tokens,
        lowercase=lowercase,
        last_turn=last_turn,
        roles=roles,
        train_on=train_on,
        template=template,
        template_variables=template_variables,
        function=function,
        labels=labels,
        annotations=annotations,
        fim_tokens=fim_tokens,
        fim_rate=fim_rate,
        spm_rate=spm_rate,
        seed=seed,
        keep=keep,
        ignore=ignore,
    )
    if vocab is not None and tokenizer is not None:
        tokenizer = load_tokenizer(tokenizer, vocab=vocab, extra_tokens=extra_tokens)
    elif tokenizer is not None and tokenizer != "characters":
        tokenizer = load_tokenizer(tokenizer)
    if documents is None:  # BPE codes have no token for a newline
        is_by_line = task in ("pairs", "tags") or isinstance(tokenizer, Subwords)
        documents = "line" if is_by_line else "file"
    reading = options.reading(skip_bad, format, documents, encoding)
    has_fields = field is not None or prompt is not None or options.kind in _ALWAYS_IN_FIELDS
    wanted = Wanted(task == "tags", has_fields or bool(options.kept), annotations)
    with open_reader(inputs, reading, wanted) as reader:
        if options.kept and (plain := [f.path for f in reader.files if f.format == "text"]):
            raise ValueError(
                f"{plain[0]} is read as plain text, which has no fields for --keep. If it is JSON "
                "Lines, give --format jsonl."
            )
        recipe = make_recipe(options, reader, tokenizer)
        if preview is not None:
            print(preview_text(reader, recipe, integer("preview", preview, 1)))
            return None
        jobs = text_jobs(options, reader, recipe, output, megabytes(shard_size))
        manifests = run(_in_folder(out, jobs), execution)
    return manifests[-1]


def _in_folder(out: PathLike | None, jobs: dict[str, Job]) -> dict[Path, Job]:
    if out is None:
        raise ValueError("out must be a folder. For a corpus in memory, call jd.tokenize.")
    folder = output_folder(out)
    if "" not in jobs and (folder / JOB).exists():
        raise DataError(
            f"{folder} holds another job's corpus, so it cannot also hold {' and '.join(jobs)}. "
            "Use a new folder, or delete this one."
        )
    return {folder / name: job for name, job in jobs.items()}
