"""What goes to a terminal: progress bars, and text from data files made safe to print.

Such text may hold escape sequences, which a terminal would obey.
"""

import re
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm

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


def progress(label: str | None, total: int, unit: str) -> "tqdm[NoReturn]":
    """Returns a bar that shows only on a terminal, and only if the work takes a while.

    Without a label it never shows, for work that is part of what another bar counts.
    """
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # tqdm's monitor thread would outlive the bar

    disable = None if label else True
    return Bar(
        desc=label, total=total, unit=unit, unit_scale=total > 9999, disable=disable, delay=0.3
    )
