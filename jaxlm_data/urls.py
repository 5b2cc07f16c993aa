"""Keeps the secrets in URLs out of errors, reprs and caches.

The rest of the library knows a remote file only by a *name* without secrets, and `Credentials` puts
them back for each request. A login (`user:password@`) and a query are both taken for secrets, since
a token may have any name. The hard part is that `?` is also a wildcard, and that `@` also marks a
revision or an Azure container.
"""

import dataclasses
import re
from collections.abc import Sequence

from jaxlm_data.errors import DataError

# A colon that only digits follow begins a port. On the web, a user's name alone may be a token.
_LOGIN = re.compile(
    r"""(?<=://)[^/:\s'"\[]*:(?!\d*(?:[/?'"\s]|$))[^@\s]*@(?:[^/?@\s]*@)*"""
    r"""|(?:(?<=http://)|(?<=https://))(?:[^/?@\s'"]*@)+"""
)
_PARAMETERS = re.compile(r"[\w.%~&\[\]-]+=")
_LONE_TOKEN = re.compile(r"https?://[^/]+/[^?]*\.[A-Za-z]\w*\?(?!\d{9}$)\w[^*?\[]*")
_FOR_BROWSERS = re.compile(r"(download|raw)=(true|1)")
_WORD = re.compile(r"""[^\s'"<>]+""")
# `_LOGIN` is tried only on these. With no @ to find, it would scan to the end from every "://".
_UP_TO_LAST_AT = re.compile(r"(?<!\S)\S*@")
_CACHE, _CHAINED_URL = re.compile(r"^[a-z]+::"), re.compile(r"::[a-z0-9]+://")


def public_name(url: str) -> str:
    """Returns a URL without its login and its query, and any other path as it is."""
    return without_query(without_login(url)) if "://" in url else url


def without_login(url: str) -> str:
    return _UP_TO_LAST_AT.sub(lambda word: _LOGIN.sub("", word[0]), url)


def _login_of(url: str) -> str:
    """Returns such as "user:password@", or nothing."""
    found = next(filter(None, map(_LOGIN.search, _UP_TO_LAST_AT.findall(url))), None)
    return found[0] if found else ""


def without_query(url: str) -> str:
    """Takes off what follows a `?`, unless the `?` looks like a wildcard."""
    bare, _, query = url.partition("?")
    return bare if _PARAMETERS.match(query) or _LONE_TOKEN.fullmatch(without_cache(url)) else url


def _is_public(query: str) -> bool:
    """Whether a query only asks for the file rather than for a page about it."""
    return bool(_FOR_BROWSERS.fullmatch(query))


def origin(url: str) -> str:
    """Returns such as "https://host:8080"."""
    return "/".join(url.split("/")[:3])


def _is_web(url: str) -> bool:
    return without_cache(url).startswith(("http://", "https://"))


def redact(text: str) -> str:
    """Takes the login and the query off each URL in a message."""

    def redact_word(word: re.Match[str]) -> str:
        url = word[0].rstrip(".,:)")  # the sentence's own punctuation stays
        return without_query(url) + word[0][len(url) :]

    return _WORD.sub(redact_word, without_login(text))


def without_cache(url: str) -> str:
    """Takes a cache such as `simplecache::` off a URL."""
    return _CACHE.sub("", url)


def is_in_archive(url: str) -> bool:
    """Whether it is such as `zip://a.h5::s3://bucket/all.zip`."""
    return url.startswith(("zip://", "tar://")) or bool(
        _CHAINED_URL.search(url.partition("://")[2])
    )


@dataclasses.dataclass
class Credentials:
    """What was taken off the URLs of one opening.

    Attributes:
        signed: The URL with its query, by name. A query belongs to one file, unless it is public.
        logins: Each server's "user:password@", which also opens the files beside those named.
    """

    signed: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)
    logins: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)

    def take_from(self, paths: Sequence[str]) -> list[str]:
        """Returns the names of some paths, and remembers their secrets."""
        paths = [self._take_login(path) if "://" in path else path for path in paths]
        alike: dict[str, list[str]] = {}
        for url in sorted({path for path in paths if "://" in path}, key=lambda u: u.split("/")):
            alike.setdefault(without_query(url), []).append(url)
        names = {}
        for bare, group in alike.items():
            for number, url in enumerate(group):
                if url != bare:
                    # Where only the query tells files apart, a number keeps them in their order.
                    names[url] = bare if len(group) == 1 else f"{bare}?{number:09}"
                    self.signed[without_cache(names[url])] = without_cache(url)
        return [names.get(path, path) for path in paths]

    def _take_login(self, url: str) -> str:
        name, login = without_login(url), _login_of(url)
        server = origin(without_cache(without_query(name)))
        if login and self.logins.setdefault(server, login) != login:
            raise DataError(f"The URLs of {server} have different logins. Give them all the same.")
        return name

    def url_of(self, name: str) -> str:
        """Returns the URL to request."""
        url = self.signed.get(name)
        if url is None:
            query = self._query_beside(name)
            url = f"{name}?{query}" if _is_public(query) else name
        return url.replace("://", f"://{self.logins.get(origin(name), '')}", 1)

    def lacks_signature(self, name: str) -> bool:
        """Whether a file lies beside one with a query, which opens only that one."""
        query = "" if name in self.signed else self._query_beside(name)
        return bool(query) and not _is_public(query)

    def _query_beside(self, name: str) -> str:
        """Returns the query of a file in the same folder of a web server, if there is one."""
        folder = name.rpartition("/")[0]
        beside = (url for other, url in self.signed.items() if other.rpartition("/")[0] == folder)
        return next(beside, "").partition("?")[2] if _is_web(name) else ""
