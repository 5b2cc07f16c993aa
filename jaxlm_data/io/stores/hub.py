"""The Hugging Face Hub. Its file system lists; reads are range requests of our own."""

from collections.abc import Mapping
from typing import Any

from jaxlm_data.io.files import Stamp
from jaxlm_data.io.stores import web
from jaxlm_data.io.stores.base import Reply, Store

_EXPIRED = (400, 401, 403, 404, 410)


class Hub(Store):
    """A file is known by the hash of its content, so a commit that leaves it alone is harmless."""

    pins = True

    def __init__(self, protocol: str, options: Mapping[str, Any]) -> None:
        super().__init__(protocol, options)
        from huggingface_hub.utils import build_hf_headers

        self._web = web.Web("https", {"encoded": True})
        self._login = build_hf_headers(token=self.system.token)
        self._addresses: dict[str, str] = {}  # on the Hub, which follow a branch
        self._links: dict[tuple[str, Stamp], str] = {}  # to one content, until they expire
        self._tags: dict[tuple[str, Stamp], str] = {}  # that were found to mean that content

    def forget(self) -> None:
        self.system.invalidate_cache()

    async def read(self, url: str, stamp: Stamp, offset: int, size: int) -> Reply:
        headers = web.range_headers(offset, size)
        if link := self._links.get((url, stamp)):
            async with await self._web.get(link, headers) as response:
                if response.status not in _EXPIRED:
                    return Reply(stamp, (await web.reply_of(response, url, offset)).data)
            self._links.pop((url, stamp), None)
        if url not in self._addresses:
            self._addresses[url] = await self.call("url", url)
        async with await self._web.get(self._addresses[url], headers | self._login) as response:
            data = (await web.reply_of(response, url, offset)).data
        told = [each.headers for each in (*response.history, response)]
        linked = next(filter(None, (each.get("X-Linked-ETag") for each in told)), None)
        tag = (linked or response.headers.get("ETag", "")).removeprefix("W/").strip('"')
        if tag not in (stamp[1], self._tags.get((url, stamp))):
            self.forget()
            if (now := await self.stamp(url)) != stamp:
                return Reply(now)
            if tag:  # a mirror has tags of its own
                self._tags[url, stamp] = tag
        if linked and response.history and "Authorization" not in response.request_info.headers:
            self._links[url, stamp] = str(response.url)
        return Reply(stamp, data)

    def stamp_of(self, facts: Mapping[str, Any]) -> Stamp:
        if large := facts.get("lfs"):
            return facts["size"], large["sha256"]
        return facts["size"], facts.get("blob_id") or facts["xet_hash"]
