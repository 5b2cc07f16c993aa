"""`tokenize`: records in memory to a corpus in memory.

It shares `prepare`'s options, defaults and encoding, so that both give the same ids.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxlm_data.corpus.corpus import Corpus, corpus_in_memory
from jaxlm_data.corpus.store import KeptTokenizer
from jaxlm_data.errors import DataError, spell
from jaxlm_data.jobs.encode import RecordEncoder
from jaxlm_data.jobs.prepare import _describe_tokenizer, _preview, prepare
from jaxlm_data.text.encoder import Counts
from jaxlm_data.text.inputs.sources import memory_reader
from jaxlm_data.text.tasks.options import TaskOptions
from jaxlm_data.text.tasks.recipe import make_recipe
from jaxlm_data.text.tokenizers.load import TokenizerLike


def tokenize(
    records: Iterable[str | Mapping[str, Any]],
    tokenizer: TokenizerLike | None = None,
    *,
    skip_bad: bool = False,
    preview: int | None = None,
    **options: Any,
) -> Corpus | tuple[Corpus, ...] | None:
    """Tokenizes strings or dicts into a `Corpus` in memory, with one document for each record. It
    is `prepare` for small data, and writes no files. Like a folder, the corpus keeps its tokenizer,
    for `show`, `find` and `load_tokenizer`.

    >>> jd.tokenize(["Hi", "you"], "bytes")[:].tolist()  # 256 is this tokenizer's EOS
    [72, 105, 256, 121, 111, 117, 256]
    >>> examples = jd.tokenize([{"prompt": "1+1=", "completion": "2"}], "bytes", task="completion")
    >>> examples.read("loss_mask", slice(None)).tolist()
    [0, 0, 0, 0, 1, 1]
    >>> jd.load_tokenizer(examples).decode(examples.document(0))
    '1+1=2<EOS>'
    >>> jd.tokenize(["Hi", "you"], "bytes", preview=1)
    record 1: 3 tokens, 3 scored
      | ⟦scored⟧Hi<EOS>⟦/scored⟧

    Args:
        records: An iterable of strings or dicts, or a `datasets.Dataset`. An empty record
            becomes an empty document, so that documents are numbered as the records are.
        tokenizer: Anything that `load_tokenizer` takes, or "characters" to build a vocabulary of
            the text's characters. Only the task "tokens" needs none.
        skip_bad: Makes an empty document of each bad record, instead of stopping at the first.
        preview: Prints this many documents with the scored text marked, and makes no corpus.
        **options: The arguments of `prepare` that say what to make of a record, such as `task`,
            `field`, `keep`, `eos` and `template`. Those about files or the job are refused.

    Returns:
        The corpus. The task "pairs" gives (inputs, targets), and "preference" (chosen, rejected).
        It is None for a preview.

    Raises:
        DataError: A record is bad, none has any tokens, or the tokenizer's file is missing.
        ValueError: An option is invalid, or does not go with the task.
        TypeError: An option is unknown, or `records` is one string, a path or a table.
        ImportError: The tokenizer needs an optional package that is not installed.
    """
    known = [each.name for each in dataclasses.fields(TaskOptions) if each.name != "annotations"]
    if unknown := options.keys() - known:
        raise TypeError(
            f"jd.tokenize takes no {min(unknown)}=. Its options are {', '.join(known)}, "
            "skip_bad and preview. A vocab= goes to jd.load_tokenizer, and files to jd.prepare."
        )
    chosen = TaskOptions.pick((prepare.__kwdefaults__ or {}) | options)
    reader = memory_reader(records, chosen.read_options(skip_bad))
    recipe = make_recipe(chosen, reader, tokenizer)
    if preview is not None:
        print(_preview(reader, recipe, preview))
        return None
    corpora = [
        _collect(RecordEncoder(reader, task, recipe.encoder, chosen.keep), chosen)
        for task in recipe.tasks.values()
    ]
    return corpora[0] if len(corpora) == 1 else tuple(corpora)


def _collect(records: RecordEncoder[Any], options: TaskOptions) -> Corpus:
    counts = Counts()
    results = list(records.encode_pieces(records.reader.files, counts))
    if not counts["tokens"]:
        raise DataError(f"The records gave no tokens. Check them, and {spell('field')}.")
    batches, names = [batch for batch, _ in results], records.task.columns
    columns = {name: np.concatenate([batch.columns[name] for batch in batches]) for name in names}
    ends = np.cumsum(np.concatenate([batch.lengths for batch in batches]))
    metadata = {n: [value for _, kept in results for value in kept[n]] for n in records.keep}
    tokenizer, remembered = records.encoder.tokenizer, None
    if tokenizer.kind and "tokenizer" not in options.ignore:
        record, files = _describe_tokenizer(records.task, records.encoder, options.lowercase)
        remembered = KeptTokenizer(record, files, tokenizer)
    return corpus_in_memory(columns, ends, metadata, remembered, records.task.is_prompt)
