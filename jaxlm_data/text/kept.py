"""The fields of a record that `keep=` stores, as JSON that gives each back unchanged."""

import datetime

from jaxlm_data.errors import spell
from jaxlm_data.formats.metadata import DEEPEST, Value
from jaxlm_data.text.fields import field
from jaxlm_data.text.inputs.base import BadRecord


def kept_value(record: object, name: str) -> Value:
    """Returns a copy of a field, or None if the field is absent or null."""
    try:
        value = field(record, name)
    except BadRecord:
        return None
    return _as_json(value, name, DEEPEST)


def _as_json(value: object, name: str, levels: int) -> Value:
    if value is None:
        return None
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if not isinstance(value, list | tuple | dict):
        fault = f"holds {value!r:.40}"
    elif not levels:
        fault = f"nests them over {DEEPEST} deep"
    elif not isinstance(value, dict):
        return [_as_json(item, name, levels - 1) for item in value]
    elif keys := [key for key in value if not isinstance(key, str)]:
        fault = f"has the key {keys[0]!r:.40}, which is no string"
    else:
        return {str(key): _as_json(item, name, levels - 1) for key, item in value.items()}
    raise BadRecord(
        f"{spell('keep')} stores numbers, strings, lists and objects, but the field {name!r} "
        f"{fault}. Convert it first, to a string for example."
    )
