"""Refuses an input for faults that no one record shows, because they depend on how common they are.

A special token's name in one record is an accident. If most records have one, it is probably meant
as that token, and the user must say so. Such refusals must come before any shard is written, and be
the same for each part of a job array. So they look at a fixed sample of the input, and not at the
counts of a finished job.
"""

import contextlib
import random
from collections.abc import Sequence

from jaxlm_data.checks import how_to_ignore
from jaxlm_data.errors import DataError, spell
from jaxlm_data.io.text import is_unicode
from jaxlm_data.text.encoder import Counts, Encoder
from jaxlm_data.text.fields import leaves, values_in
from jaxlm_data.text.inputs.base import BadRecord, Record, Unhonoured
from jaxlm_data.text.inputs.records import Reader
from jaxlm_data.text.tasks.base import Task
from jaxlm_data.text.tasks.options import TaskOptions
from jaxlm_data.text.tokenizers.base import Unencodable

_PLACES = 16  # in the input, from which records are taken
_RECORDS, _CHARACTERS = 1024, 1 << 19  # in the sample, at most and roughly
_FEWEST = 5  # records, however long they are
_PARSED, _ENCODED = 100, 1 << 14  # records and characters, for the checks that are slow
_MANY_UNKNOWN = 0.05


def survey(options: TaskOptions, reader: Reader, task: Task, encoder: Encoder) -> None:
    _check_kept(reader, options.keep)
    tokenizer = encoder.tokenizer
    checks_names = options.special_tokens is None and bool(tokenizer.special_tokens)
    checks_unknown = tokenizer.unknown_id is not None
    if not task.has_text or not (checks_names or checks_unknown or reader.options.skip_bad):
        return
    sample = _sample(reader, options.text_fields())
    few = random.Random(0).sample(sample, min(len(sample), _PARSED))
    if reader.options.skip_bad:
        _check_skipping(task, [record for record, _ in few])
    if checks_names:
        _check_special_names([text for _, text in sample if text.strip()], encoder)
    if checks_unknown:
        _check_unknown([text[: _ENCODED // len(few)] for _, text in few], options, encoder)


def _check_kept(reader: Reader, names: Sequence[str]) -> None:
    """Refuses a name that no record has, which would be stored as missing throughout."""
    unseen, has_records = set(names), False
    for record in reader.scan(lambda record: record) if names else ():
        has_records = True
        unseen -= values_in(record, unseen).keys()
        if not unseen:
            return
    if has_records:
        raise DataError(
            f"No record has the field {min(unseen)!r}. Check the names given to {spell('keep')}."
        )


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
    values = values_in(record, names).values()
    return " ".join(leaf for value in values for leaf in leaves(value) if isinstance(leaf, str))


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
            f"{spell('skip_bad', True)} would leave out much of the data ({len(refusals)} of "
            f"{len(records)} in a sample), though they are not damaged. In one, {refusals[0]}"
        )


def _check_special_names(texts: Sequence[str], encoder: Encoder) -> None:
    found = [name for text in texts if (name := encoder.find_special_name(text))]
    if 2 * len(found) > len(texts):
        raise DataError(
            f"Most records ({len(found)} of {len(texts)} in a sample) hold a special token's name, "
            f"such as {found[0]!r}. If it is meant as that token, give "
            f"{spell('special_tokens', 'parse')}. To keep it as text, give "
            f"{spell('special_tokens', 'text')}."
        )


def _check_unknown(texts: Sequence[str], options: TaskOptions, encoder: Encoder) -> None:
    tokenizer = encoder.tokenizer
    assert tokenizer.unknown_id is not None
    (name,) = tokenizer.pieces([tokenizer.unknown_id])
    if name in options.ignore:
        return
    # Where the text spells the unknown token, as WikiText's does, nothing is lost by it.
    texts = [text.replace(name, " ") for text in texts if is_unicode(text)]
    try:
        cased = [text.lower() if options.lowercase else text for text in texts]
        encoded = encoder.encode_data(cased, Counts())
    except (Unencodable, BadRecord):  # the job reports it, with its place
        return
    unknown = sum(int((ids == tokenizer.unknown_id).sum()) for ids in encoded)
    tokens = sum(map(len, encoded))
    if unknown > max(1, _MANY_UNKNOWN * tokens):
        raise DataError(
            f"{unknown / tokens:.0%} of the tokens in a sample are the unknown token, so that text "
            f"would be lost. Use a tokenizer that suits its language and case (see "
            f"{spell('lowercase', True)}). To accept the loss, {how_to_ignore(name)}."
        )
