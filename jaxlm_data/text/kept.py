"""`keep`: the fields of a record that are stored beside its document."""

import contextlib
import datetime
from collections.abc import Sequence

from jaxlm_data.errors import DataError
from jaxlm_data.formats.metadata import Value
from jaxlm_data.text.fields import field
from jaxlm_data.text.inputs import BadRecord
from jaxlm_data.text.records import Reader

MISSING = "missing:"  # with a name after it, counts the documents that have no such value


def kept_names(keep: str | Sequence[str] | None) -> tuple[str, ...]:
    if keep is None:
        return ()
    names = [name.strip() for name in keep.split(",")] if isinstance(keep, str) else keep
    if not isinstance(names, Sequence) or not all(isinstance(n, str) and n for n in names):
        raise TypeError(f"--keep takes a list of fields, such as id,score, but got {keep!r}.")
    if len(set(names)) < len(names):
        raise ValueError(f"--keep names a field twice in {keep!r}. Name each once.")
    return tuple(names)


def kept_value(record: object, name: str) -> Value:
    """Returns None for a field that is absent or null."""
    try:
        value = field(record, name)
    except BadRecord:
        return None
    if isinstance(value, list) and len(value) == 1 and type(value[0]) in (int, float):
        value = value[0]  # a tf.train.Example has only lists of numbers
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if value is None:
        return None
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    remedy = "Convert it first"
    if isinstance(value, dict | list) and value:
        step = next(iter(value)) if isinstance(value, dict) else 0
        remedy = f"Name a part of it, such as '{name}.{step}'"
    raise BadRecord(
        f"--keep stores numbers and strings, but the field {name!r} is {value!r:.40}. {remedy}."
    )


def check_kept(reader: Reader, names: Sequence[str]) -> None:
    """Refuses a name that no record has, which would be stored as missing throughout."""
    unseen, has_records = set(names), False
    for record in reader.scan(lambda record: record) if names else ():
        has_records = True
        for name in list(unseen):
            with contextlib.suppress(BadRecord):
                field(record, name)
                unseen.remove(name)
        if not unseen:
            return
    if has_records:
        raise DataError(
            f"No record has the field {min(unseen)!r}. Check the names given to --keep."
        )
