"""Keeps the logins and queries of URLs apart from their names.

Everything else in the library knows a remote file only by a name without secrets, which is safe in
a repr, an error or a cache. The secrets are put back for each request.
"""

import dataclasses
from collections.abc import Sequence

from jaxlm_data.errors import DataError
from jaxlm_data.io import urls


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
            alike.setdefault(urls.without_query(url), []).append(url)
        names = {}
        for bare, group in alike.items():
            for number, url in enumerate(group):
                if url != bare:
                    # Where only the query tells files apart, a number keeps them in their order.
                    names[url] = bare if len(group) == 1 else f"{bare}?{number:09}"
                    self.signed[urls.unchained(names[url])] = urls.unchained(url)
        return [names.get(path, path) for path in paths]

    def _take_login(self, url: str) -> str:
        name, login = urls.without_login(url), urls.login_of(url)
        server = urls.origin(urls.unchained(urls.without_query(name)))
        if login and self.logins.setdefault(server, login) != login:
            raise DataError(f"The URLs of {server} have different logins. Give them all the same.")
        return name

    def url_of(self, name: str) -> str:
        """Returns the URL to request."""
        url = self.signed.get(name)
        if url is None:
            query = self._query_beside(name)
            url = f"{name}?{query}" if urls.is_public(query) else name
        return url.replace("://", f"://{self.logins.get(urls.origin(name), '')}", 1)

    def lacks_signature(self, name: str) -> bool:
        """Whether a file lies beside one with a query, which opens only that one."""
        query = "" if name in self.signed else self._query_beside(name)
        return bool(query) and not urls.is_public(query)

    def _query_beside(self, name: str) -> str:
        """Returns the query of a file in the same folder of a web server, if there is one."""
        folder = name.rpartition("/")[0]
        beside = (url for other, url in self.signed.items() if other.rpartition("/")[0] == folder)
        return next(beside, "").partition("?")[2] if urls.is_web(name) else ""
