"""Pre-signed and chained URLs."""

import re

_SIGNATURE = re.compile(r"(?i)(^|&)([\w-]*signature|sig|[\w-]*token)=")
_QUERY = re.compile(r"""\?([^\s'"<>]*[^\s'"<>.,:)])""")  # less the punctuation after a URL
_CACHE, _ARCHIVE = re.compile(r"^[a-z]+::"), re.compile(r"://.*::[a-z0-9]+://")


def unsigned(url: str) -> str:
    """Returns a pre-signed URL without its query, and any other path as it is."""
    bare, _, query = url.partition("?")
    is_web = unchained(url).startswith(("http://", "https://"))
    return bare if is_web and _SIGNATURE.search(query) else url


def redacted(text: str) -> str:
    """Takes the query off each pre-signed URL in a message."""
    return _QUERY.sub(lambda query: "" if _SIGNATURE.search(query[1]) else query[0], text)


def unchained(url: str) -> str:
    """Takes a cache such as `simplecache::` off a URL."""
    return _CACHE.sub("", url)


def is_in_archive(url: str) -> bool:
    """Whether it is such as `zip://a.h5::s3://bucket/all.zip`."""
    return bool(_ARCHIVE.search(url))
