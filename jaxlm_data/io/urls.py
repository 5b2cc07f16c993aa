"""The secrets that a URL may hold, and chained URLs.

A login (`user:password@`) and a query are both taken for secrets, since a token may have any name.
The hard part is that `?` is also a wildcard, and `@` also marks a revision or an Azure container.
"""

import re

# A colon that only digits follow begins a port. On the web, a user's name alone may be a token.
_LOGIN = re.compile(
    r"""(?<=://)[^/:\s'"\[]*:(?!\d*(?:[/?'"\s]|$))[^@\s]*@(?:[^/?@\s]*@)*"""
    r"""|(?:(?<=http://)|(?<=https://))(?:[^/?@\s'"]*@)+"""
)
_PARAMETERS = re.compile(r"[\w.%~&\[\]-]+=")
_LONE_TOKEN = re.compile(r"https?://[^/]+/[^?]*\.[A-Za-z]\w*\?(?!\d{9}$)\w[^*?\[]*")
_FOR_BROWSERS = re.compile(r"(download|raw)=(true|1)")
_WORD = re.compile(r"""[^\s'"<>]*[^\s'"<>.,:)]""")  # less the punctuation after a URL
_CACHE, _ARCHIVE = re.compile(r"^[a-z]+::"), re.compile(r"://.*::[a-z0-9]+://|^(zip|tar)://")


def unsigned(url: str) -> str:
    """Returns a URL without its login and its query, and any other path as it is."""
    return without_query(without_login(url)) if "://" in url else url


def without_login(url: str) -> str:
    return _LOGIN.sub("", url)


def login_of(url: str) -> str:
    """Returns such as "user:password@", or nothing."""
    found = _LOGIN.search(url)
    return found[0] if found else ""


def without_query(url: str) -> str:
    bare, _, query = url.partition("?")
    return bare if _PARAMETERS.match(query) or _LONE_TOKEN.fullmatch(unchained(url)) else url


def is_public(query: str) -> bool:
    """Whether a query only asks for the file rather than for a page about it."""
    return bool(_FOR_BROWSERS.fullmatch(query))


def origin(url: str) -> str:
    """Returns such as "https://host:8080"."""
    return "/".join(url.split("/")[:3])


def is_web(url: str) -> bool:
    return unchained(url).startswith(("http://", "https://"))


def redacted(text: str) -> str:
    """Takes the login and the query off each URL in a message."""
    return _WORD.sub(lambda word: without_query(word[0]), without_login(text))


def unchained(url: str) -> str:
    """Takes a cache such as `simplecache::` off a URL."""
    return _CACHE.sub("", url)


def is_in_archive(url: str) -> bool:
    """Whether it is such as `zip://a.h5::s3://bucket/all.zip`."""
    return bool(_ARCHIVE.search(url))
