"""A prompt that is built from several fields of a record."""

import string

from jaxlm_data.text.fields import Fields, field


class Prompt:
    """A text with fields in braces, such as "{instruction}: {meta.input}"."""

    def __init__(self, pattern: str) -> None:
        rule = "--prompt must name fields in braces, as in {instruction}, and double other braces"
        try:
            parsed = list(string.Formatter().parse(pattern))
        except ValueError as error:
            raise ValueError(f"{rule}, but it is {pattern!r} ({error}).") from error
        self._pieces = [(text, name) for text, name, _, _ in parsed]
        self.names = [name for _, name in self._pieces if name is not None]
        has_format = any(spec or conversion for _, _, spec, conversion in parsed)
        if has_format or not self.names or not all(self.names):
            raise ValueError(f"{rule}, but it is {pattern!r}.")

    def text(self, fields: Fields, record: object) -> str:
        parts = []
        for text, name in self._pieces:
            parts.append(text)
            if name:
                value = field(record, name)
                is_number = isinstance(value, int | float)
                parts.append(str(value) if is_number else fields.clean(value, name))
        return fields.clean("".join(parts), "prompt")
