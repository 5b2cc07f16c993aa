"""Google Cloud Storage, through its JSON API, with gcsfs's credentials, endpoint and session.

gcsfs's own requests list the bucket to find one object, hide the status, and retry by themselves.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from jaxlm_data.io.files import Stamp
from jaxlm_data.io.stores import web
from jaxlm_data.io.stores.base import Listed, Reply, Store


class Gcs(Store):
    """An object is known by its generation, which an update of its metadata does not change."""

    pins = True

    def with_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return {**options, "session_kwargs": web.session_options(options.get("session_kwargs"))}

    async def _get(self, url: str, headers: dict[str, str], **query: str | None) -> Any:
        session = await self.call("set_session")
        self.system.credentials.apply(headers)
        if payer := self.system.requester_pays:
            query["userProject"] = payer if isinstance(payer, str) else self.system.project
        given = {name: value for name, value in query.items() if value is not None}
        return session.get(url, headers=headers, params=given)

    async def _json(self, path: str, **query: str | None) -> Any:
        async with await self._get(f"{self.system.base}{path}", {}, **query) as response:
            await web.check_status(response)
            return await response.json(content_type=None)

    async def stamp(self, url: str) -> Stamp | None:
        bucket, key, generation = self.system.split_path(url)
        if not key:
            return None
        facts = await self._json(f"b/{bucket}/o/{quote(key, safe='')}", generation=generation)
        return self.stamp_of(facts)

    async def list(self, folder: str) -> list[Listed] | None:
        bucket, key, _ = self.system.split_path(folder)
        root, prefix = f"{self.protocol}://{bucket}", f"{key}/" if key else None
        listed, token = [], None
        while True:
            page = await self._json(f"b/{bucket}/o", prefix=prefix, delimiter="/", pageToken=token)
            listed += [Listed(f"{root}/{name}", True) for name in page.get("prefixes", ())]
            for facts in page.get("items", ()):
                url = f"{root}/{facts['name']}"
                listed.append(Listed(url, url.endswith("/"), self.stamp_of(facts)))
            if not (token := page.get("nextPageToken")):
                return listed or None

    async def read(self, url: str, stamp: Stamp, offset: int, size: int) -> Reply:
        """Asks for the generation that was opened, which a bucket with versions keeps."""
        media, headers = self.system.url(url), web.range_headers(offset, size)
        generation = None if "&generation=" in media else str(stamp[1])
        data = b""
        async with await self._get(media, headers, generation=generation) as response:
            if response.status != 404:
                reply = await web.reply_of(response, url, offset)
                if "x-goog-generation" in response.headers:
                    return reply
                data = reply.data  # from an emulator or a proxy, which may ignore `generation`
        return Reply(await self.stamp(url), data)

    def stamp_of(self, facts: Mapping[str, Any]) -> Stamp:
        return int(facts["size"]), str(facts["generation"])
