"""Makes text from data files safe to print.

Such text may hold escape sequences, which a terminal would obey.
"""

import re

# C0 and C1 controls, line separators, marks that reorder text, and lone surrogates.
_ACTIVE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_controls(text: str) -> str:
    """Returns `text` with control characters spelled out, so that printing it only prints."""
    return _ACTIVE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def escape_document(text: str) -> str:
    """As `escape_controls`, but also escapes ⟦ and ⟧, and breaks the line after each `\\n`."""
    lines = text.replace("⟦", "\\u27e6").replace("⟧", "\\u27e7").split("\n")
    return "\\n\n".join(map(escape_controls, lines))
