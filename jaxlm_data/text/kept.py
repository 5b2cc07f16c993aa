"""`keep`: the fields of a record that are stored beside its document."""

import datetime
from collections.abc import Iterator, Mapping, Sequence

from jaxlm_data.formats.metadata import Value
from jaxlm_data.text.fields import field
from jaxlm_data.text.inputs import BadRecord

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


def remarks_on_missing(counts: Mapping[str, int]) -> Iterator[str]:
    for key, count in counts.items():
        if key.startswith(MISSING) and count:
            name = key.removeprefix(MISSING)
            if count == counts.get("documents"):
                yield f"No record has a value for {name!r}. Check the names given to --keep."
            else:
                yield f"{count:,} documents have no value for {name!r}, which is kept as missing."
