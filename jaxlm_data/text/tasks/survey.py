"""All that turns records into tokens."""

import contextlib
import random
from collections.abc import Sequence

from jaxlm_data.checks import how_to_ignore
from jaxlm_data.errors import DataError
from jaxlm_data.text.encoder import Encoding
from jaxlm_data.text.fields import field, leaves
from jaxlm_data.text.inputs.base import BadRecord, Record, Unhonoured, is_unicode
from jaxlm_data.text.inputs.records import Reader
from jaxlm_data.text.tasks.base import Task
from jaxlm_data.text.tasks.options import TaskOptions
from jaxlm_data.text.tokenizers.base import BaseTokenizer, Unencodable

# ----
# Refusals that no one record can show, because they depend on how common something is.
#
# They must come before any shard is written, and be the same for each part of a job array. So they
# look at a fixed sample of the input, and not at the counts of a finished job.


_PLACES = 16  # in the input, from which records are taken
_RECORDS, _CHARACTERS = 1024, 1 << 19  # in the sample, at most and roughly
_FEWEST = 5  # records, however long they are
_PARSED, _ENCODED = 100, 1 << 14  # records and characters, for the checks that are slow
_MANY_UNKNOWN = 0.05


def survey(options: TaskOptions, reader: Reader, task: Task, encoding: Encoding) -> None:
    tokenizer = encoding.tokenizer
    asks_names = options.special_tokens is None and bool(tokenizer.special_tokens)
    asks_unknown = tokenizer.unknown_id is not None
    if not task.has_text or not (asks_names or asks_unknown or reader.options.skip_bad):
        return
    sample = _sample(reader, options.text_fields())
    few = random.Random(0).sample(sample, min(len(sample), _PARSED))
    if reader.options.skip_bad:
        _check_skipping(task, [record for record, _ in few])
    if asks_names:
        _check_special_names([text for _, text in sample if text.strip()], encoding)
    if asks_unknown:
        _check_unknown([text[: _ENCODED // len(few)] for _, text in few], options, tokenizer)


def _sample(reader: Reader, names: Sequence[str]) -> list[tuple[Record, str]]:
    """Returns the first records at places all over the input, each with its text."""
    sample: list[tuple[Record, str]] = []
    with contextlib.suppress(DataError):  # the job reports damage, in the input's order
        pieces = reader.cut(max(1, sum(file.size for file in reader.files) // _PLACES))
        pieces = random.Random(0).sample(pieces, min(len(pieces), 2 * _PLACES))
        total = 0
        for piece in pieces:
            size = 0
            for count, (_, record) in enumerate(reader.records(piece), 1):
                if isinstance(record, str | dict):
                    sample.append((record, _text_of(record, names)))
                    size += len(sample[-1][1])
                if count * len(pieces) >= _RECORDS or size * len(pieces) >= _CHARACTERS:
                    break
            total += size
            if total >= 2 * _CHARACTERS and len(sample) >= _FEWEST:
                break
    return sample


def _text_of(record: Record, names: Sequence[str]) -> str:
    if isinstance(record, str):
        return record
    texts: list[str] = []
    for name in names:
        with contextlib.suppress(BadRecord):
            texts += [leaf for leaf in leaves(field(record, name)) if isinstance(leaf, str)]
    return " ".join(texts)


def _check_skipping(task: Task, records: Sequence[Record]) -> None:
    """`skip_bad` is for the odd record, and must not hide that the options do not fit the data."""
    refusals = []
    for record in records:
        try:
            task.parse(record)
        except Unhonoured as error:
            refusals.append(error)
        except BadRecord:
            continue
    if len(refusals) > min(len(records) // 2, _PARSED // 10):  # a tenth, unless there are few
        raise DataError(
            f"--skip-bad would leave out much of the data ({len(refusals)} of {len(records)} in "
            f"a sample), though they are not damaged. In one, {refusals[0]}"
        )


def _check_special_names(texts: Sequence[str], encoding: Encoding) -> None:
    found = [name for text in texts if (name := encoding.find_special_name(text))]
    if 2 * len(found) > len(texts):
        raise DataError(
            f"Most records ({len(found)} of {len(texts)} in a sample) hold a special token's name, "
            f"such as {found[0]!r}. If it is meant as that token, give --special-tokens parse. To "
            "keep it as text, give --special-tokens text."
        )


def _check_unknown(texts: Sequence[str], options: TaskOptions, tokenizer: BaseTokenizer) -> None:
    assert tokenizer.unknown_id is not None
    (name,) = tokenizer.pieces([tokenizer.unknown_id])
    if name in options.ignored:
        return
    # Where the text spells the unknown token, as WikiText's does, nothing is lost by it.
    texts = [text.replace(name, " ") for text in texts if is_unicode(text)]
    try:
        encoded = tokenizer.encode_many([t.lower() if options.lowercase else t for t in texts])
    except Unencodable:  # the job reports it, with its place
        return
    unknown = sum(int((ids == tokenizer.unknown_id).sum()) for ids in encoded)
    tokens = sum(map(len, encoded))
    if unknown > max(1, _MANY_UNKNOWN * tokens):
        raise DataError(
            f"{unknown / tokens:.0%} of the tokens in a sample are the unknown token, so that text "
            f"would be lost. Use a tokenizer that suits its language and case (see --lowercase). "
            f"To accept the loss, {how_to_ignore(name)}."
        )
