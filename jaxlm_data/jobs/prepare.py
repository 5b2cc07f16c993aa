"""`prepare`: text to a corpus."""

import concurrent.futures
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxlm_data.checks import integer, one_of
from jaxlm_data.errors import DataError, python_terms
from jaxlm_data.formats.manifest import JOB
from jaxlm_data.jobs.output import (
    Output,
    megabytes,
    warn_of_unread_columns,
    writer_settings,
)
from jaxlm_data.jobs.preview import preview_text
from jaxlm_data.jobs.run import Execution, Job, output_folder, run
from jaxlm_data.jobs.text_jobs import text_jobs
from jaxlm_data.text.encoding import Counts
from jaxlm_data.text.options import TaskOptions
from jaxlm_data.text.recipe import make_recipe, report
from jaxlm_data.text.records import ReadOptions
from jaxlm_data.text.sources import Inputs, Wanted, open_reader
from jaxlm_data.text.tokenizers import TokenizerLike, load_tokenizer

_ALWAYS_IN_FIELDS = ("completion", "chat", "preference", "tokens")


@python_terms()
def prepare(
    inputs: Inputs,
    out: str | os.PathLike[str] | None,
    tokenizer: TokenizerLike | None = None,
    *,
    task: str = "text",
    field: str | Sequence[str] | None = None,
    keep: str | Sequence[str] | None = None,
    prompt: str | None = None,
    vocab: str | os.PathLike[str] | None = None,
    extra_tokens: Sequence[str] = ("[CLS]", "[MASK]"),
    bos: str | int | None = None,
    eos: str | int | None = None,
    special_tokens: str = "text",
    to: str = "hdf5",
    format: str | None = None,
    documents: str = "line",
    encoding: str = "utf-8",
    lowercase: bool = False,
    skip_bad: bool = False,
    last_turn: str | None = None,
    roles: Mapping[str, Sequence[str]] | None = None,
    train_on: Sequence[str] = ("assistant",),
    template: str | os.PathLike[str] | None = None,
    template_variables: Mapping[str, Any] | None = None,
    function: str | Callable[..., Any] | None = None,
    labels: Sequence[str] | None = None,
    annotations: str | os.PathLike[str] | None = None,
    fim_tokens: Sequence[str | int] | None = None,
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
    executor: concurrent.futures.Executor | None = None,
    overwrite: bool = False,
) -> dict[str, Any] | None:
    """Tokenizes text into a corpus. The arguments from `shard_size` on are those of `write`.

    >>> manifest = jd.prepare([{"text": "Hello"}, {"text": "world"}], "greetings", "bytes")
    >>> manifest["documents"], manifest["text_bytes"], len(jd.Corpus("greetings"))
    (2, 10, 12)

    Args:
        inputs: Files, folders or globs; a `datasets.Dataset`; or an iterable of dicts.
        out: The corpus's folder. Inside it, pairs go to `inputs` and `targets`, and preferences to
            `chosen` and `rejected`.
        tokenizer: What `load_tokenizer` takes, or "characters" to build that from the text.
        task: "text", "pairs", "completion", "chat", "preference", "fim", "tags" or "tokens".
        field: The task's fields in a record, as a list or joined by commas. Dots reach within.
        keep: Fields, given likewise, whose numbers or strings to store for `Corpus.metadata`.
        prompt: Builds the task's first field from others, as in "{instruction}: {input}".
        vocab: As for `load_tokenizer`.
        extra_tokens: Likewise.
        bos: The token or id before each document; "auto" for what the tokenizer itself would add;
            or "none". By default there is none, with a warning if the tokenizer would add one.
        eos: The token or id after each document, or "none". By default, the tokenizer's own,
            except after a chat template's text and after ready-made ids.
        special_tokens: Their names in the data stay "text", or with "parse" become those tokens.
        to: "hdf5" or "array_record".
        format: Of the input, such as "text", "jsonl" or "csv"; by default, by suffix.
        documents: In plain text, a document is a "line", a "paragraph" or a "file".
        encoding: Of files without a byte-order mark.
        lowercase: Lowers the text first.
        skip_bad: Counts bad records and goes on, instead of stopping at the first.
        last_turn: For pairs, keeps only the input's last turn; this string separates turns.
        roles: For chat without a template, each role's start and end string.
        train_on: For chat, the roles whose turns are scored.
        template: For chat, a template's name, file or text; by default, the tokenizer's own.
        template_variables: More for the template, such as {"enable_thinking": False}.
        function: In place of a task, turns a record into `tokens` and `loss_mask`.
        labels: For tags, the kinds of span in order; by default, those found, sorted.
        annotations: For tags, mead's folder of annotations. `inputs` is its documents' folder.
        fim_tokens: For fim, the tokens or ids that mark the prefix, the suffix and the middle.
        fim_rate: For fim, the share of documents to cut; by default 0.5.
        spm_rate: The share of those that have their suffix first; by default 0.5.
        seed: For fim's cuts; by default 0.
        preview: Prints that many documents with the scored text marked, and writes nothing.

    Returns:
        The manifest (of two corpora, the second's). None for a preview, or an unfinished job array.

    Raises:
        DataError: An input or a record is bad, or the folder holds another job's output.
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
    )
    reading = ReadOptions(
        format, documents, encoding, skip_bad, options.needed(), options.optional()
    )
    has_fields = field is not None or prompt is not None or options.kind in _ALWAYS_IN_FIELDS
    wanted = Wanted(task == "tags", has_fields or bool(options.kept), annotations)
    with open_reader(inputs, reading, wanted) as reader:
        if options.kept and (plain := [f.path for f in reader.files if f.format == "text"]):
            raise ValueError(
                f"{plain[0]} is read as plain text, which has no fields for --keep. If it is JSON "
                "Lines, give --format jsonl."
            )
        if vocab is not None and tokenizer is not None:
            tokenizer = load_tokenizer(tokenizer, vocab=vocab, extra_tokens=extra_tokens)
        recipe = make_recipe(options, reader, tokenizer)
        if preview is not None:
            print(preview_text(reader, recipe, integer("preview", preview, 1)))
            return None
        jobs = text_jobs(options, reader, recipe, output, megabytes(shard_size))
        columns = [name for each in recipe.outputs.values() for name in each.columns]
        warn_of_unread_columns(to, columns)
        manifests = run(_in_folder(out, jobs), execution)
    totals = Counts()
    for manifest in filter(None, manifests):
        totals.update({key: value for key, value in manifest.items() if type(value) is int})
    report(totals)
    return manifests[-1]


def _in_folder(out: str | os.PathLike[str] | None, jobs: dict[str, Job]) -> dict[Path, Job]:
    if out is None:
        raise ValueError("out must be a folder. For a corpus in memory, call jd.tokenize.")
    folder = output_folder(out)
    if "" not in jobs and (folder / JOB).exists():
        raise DataError(
            f"{folder} holds another job's corpus, so it cannot also hold {' and '.join(jobs)}. "
            "Use a new folder, or delete this one."
        )
    return {folder / name: job for name, job in jobs.items()}
