"""The byte-order marks that editors put before text."""

import codecs

_MARKS = {  # those of UTF-32 first, since one of them begins as one of UTF-16 does
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def marked_encoding(head: bytes) -> str | None:
    """Returns the encoding that a file's first bytes declare, if they do."""
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
