"""Taking fields out of a record, with an error for whatever is not as a task needs it."""

import dataclasses

from jaxlm_data.text import inputs
from jaxlm_data.text.inputs import BadRecord


def field(record: object, name: str) -> object:
    if not isinstance(record, dict):
        raise BadRecord(f"the field {name!r} is needed, but this is {record!r:.40}, not an object.")
    if name not in record:
        raise BadRecord(f"there is no field {name!r}. Choose --field from {list(record)[:20]}.")
    return record[name]


@dataclasses.dataclass(frozen=True)
class Fields:
    """The names of a task's fields, and how their text is checked and cleaned."""

    names: list[str]
    lowercase: bool

    def text(self, record: object, name: str) -> str:
        return self.clean(field(record, name), name)

    def clean(self, text: object, name: str) -> str:
        if not isinstance(text, str):
            raise BadRecord(f"the field {name!r} must be text, but is {text!r:.40}.")
        if len(text) > inputs.LONGEST:
            raise inputs.too_long()
        if not inputs.is_unicode(text):
            raise BadRecord(f"the field {name!r} has half of a surrogate pair, which is not text.")
        return text.lower() if self.lowercase else text
