"""The clients of Google Cloud Storage, S3 and the Hugging Face Hub.

Each knows how its store names a version, pages a listing, and reports a passing fault or a lapsed
login. A run outlives its tokens and keys, so each also knows where to find newer ones.
"""

import base64
import functools
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit

from jaxlm_data.io.files import Stamp
from jaxlm_data.io.remote import s3_reads
from jaxlm_data.io.remote.client import IN_FLIGHT, Client, ListedObject, Page, Reply, in_thread
from jaxlm_data.io.remote.faults import Fault, causes, reply_in
from jaxlm_data.io.remote.ranges import range_headers, read_range
from jaxlm_data.io.remote.s3_reads import Facts
from jaxlm_data.io.remote.web import Web, check_status, read_reply, session_options


class Gcs(Client):
    """Google Cloud Storage, through its JSON API, with gcsfs's credentials, endpoint and session.

    gcsfs's own requests list the bucket to find one object, and retry by themselves. An object is
    known by its generation, which an update of its metadata does not change.
    """

    replies_with_version = login_may_return = True

    def with_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return {**options, "session_kwargs": session_options(options.get("session_kwargs"))}

    def judge(self, error: Exception) -> Fault:
        from google.auth.exceptions import TransportError

        for cause in causes(error):  # gcsfs reports an outage of the token server as a 401
            if isinstance(cause, TransportError) or getattr(cause, "retryable", False):
                return Fault.PASSING
        # In a long job, GCS now and then says this of a good token too. To an anonymous caller, its
        # usual 401 is a plain refusal.
        has_login = self.system.credentials.credentials is not None
        if reply_in(error)[0] == 401 and (has_login or "Invalid Credentials" in str(error)):
            return Fault.LAPSED
        return super().judge(error)

    async def renew_login(self, has_lapsed: bool) -> bool:
        from google.auth.transport.requests import Request

        login = self.system.credentials

        def renew() -> None:
            # The method that worked before, since a new search could end in an anonymous login.
            if login.method == "google_default":
                login.connect(login.method)
            elif isinstance(login.token, str) and os.path.isfile(login.token):
                login.connect(login.token)
            login.credentials.refresh(Request())

        if not has_lapsed or login.credentials is None:
            return False
        await in_thread(renew)
        return True

    async def _get(self, url: str, headers: dict[str, str], **query: str | None) -> Any:
        session, login = await self.call("set_session"), self.system.credentials
        if login.credentials is not None:
            if not login.credentials.valid:  # `login.apply` would refresh it inside the event loop
                await in_thread(login.maybe_refresh)
            login.credentials.apply(headers)
        if payer := self.system.requester_pays:
            query["userProject"] = payer if isinstance(payer, str) else self.system.project
        given = {name: value for name, value in query.items() if value is not None}
        is_range = "Range" in headers
        return session.get(url, headers=headers, params=given, auto_decompress=not is_range)

    async def _json(self, path: str, **query: str | None) -> Any:
        async with await self._get(f"{self.system.base}{path}", {}, **query) as response:
            await check_status(response)
            return await response.json(content_type=None)

    async def look_up(self, url: str) -> ListedObject:
        bucket, key, generation = self.system.split_path(url)
        if not key:
            return ListedObject(url, True)
        facts = await self._json(f"b/{bucket}/o/{quote(key, safe='')}", generation=generation)
        return self.object_of(url, facts)

    async def list_page(self, folder: str, token: str | None) -> Page:
        bucket, key, _ = self.system.split_path(folder)
        root, prefix = f"{self.protocol}://{bucket}", f"{key}/" if key else None
        page = await self._json(f"b/{bucket}/o", prefix=prefix, delimiter="/", pageToken=token)
        listed = [ListedObject(f"{root}/{name}", True) for name in page.get("prefixes", ())]
        listed += [self.object_of(f"{root}/{item['name']}", item) for item in page.get("items", ())]
        return Page(listed, page.get("nextPageToken"))

    async def read(self, url: str, stamp: Stamp, offset: int, size: int) -> Reply:
        """Asks for the generation that was opened, which a bucket with versions keeps."""
        media, headers = self.system.url(url), range_headers(offset, size)
        generation = None if "&generation=" in media else str(stamp[1])
        data = b""
        async with await self._get(media, headers, generation=generation) as response:
            if response.status != 404:
                total, data = await read_reply(response, url, offset, size)
                if sent := response.headers.get("x-goog-generation"):
                    return Reply((stamp[0] if total is None else total, sent), data)
        # It has been replaced, or this is an emulator or a proxy, which may ignore `generation`.
        return Reply(await self.stamp(url), data)

    def object_of(self, url: str, facts: Mapping[str, Any]) -> ListedObject:
        if url.endswith("/"):
            return ListedObject(url, True)
        stamp, crc = (int(facts["size"]), str(facts["generation"])), facts.get("crc32c")
        checksums = {"crc32c": base64.b64decode(crc).hex()} if crc else {}
        return ListedObject(url, False, stamp, checksums, facts.get("contentEncoding") or "")


# Codes whose status, 400 or 403, does not show what they mean. Some are those of STS, which gives
# out a role's keys. The passing ones are those that botocore or s3fs would retry.
_S3_PASSING = (
    "BandwidthLimitExceeded",
    "IDPCommunicationError",
    "LimitExceededException",
    "PriorRequestNotComplete",
    "ProvisionedThroughputExceededException",
    "RequestLimitExceeded",
    "RequestTimeout",
    "RequestTimeoutException",
    "SlowDown",
    "TooManyRequestsException",
    "TransactionInProgressException",
    "XAmzContentSHA256Mismatch",
)
_S3_LAPSED = (
    "ExpiredToken",
    "ExpiredTokenException",
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "InvalidIdentityToken",
    "InvalidToken",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
)
# botocore has only words for these. A role's keys come from a server, which may be down or refuse.
_KEY_SERVER_IS_DOWN = re.compile(r"credentials from (container|iam)-role(?!.*response \(?40[0-4])")
_KEYS_ARE_EXPIRED = "credentials are still expired"


def _s3_code(error: Exception) -> str:
    replies = (getattr(cause, "response", None) for cause in causes(error))
    reply: dict[str, Any] = next((each for each in replies if isinstance(each, dict)), {})
    return reply.get("Error", {}).get("Code") or ""


class S3(Client):
    """S3 and its likes, through s3fs. A reply carries the ETag, which s3fs's `cat_file` drops."""

    replies_with_version = True

    def __init__(self, protocol: str, options: Mapping[str, Any]) -> None:
        super().__init__(protocol, options)
        given = self.system.key or self.system.client_kwargs.get("aws_access_key_id")
        self.login_may_return = not (given or self.system.anon or options.get("session"))
        self._keys: object = None  # those that the last renewal found
        self._keys_renew_themselves = False
        # These bring the user's own code, which may have to see each request.
        own_code = {"session", "event_hooks", "http_session_cls"}
        given_options = {**options, **self.system.config_kwargs}
        self._may_use_templates = not any(map(given_options.get, own_code))

    def connect(self) -> Any:
        system = super().connect()
        system.retries = 1  # its own would not keep to our limit, nor heed Retry-After
        return system

    def with_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        ours = {"max_pool_connections": IN_FLIGHT, "retries": {"total_max_attempts": 1}}
        return {**options, "config_kwargs": ours | (options.get("config_kwargs") or {})}

    def judge(self, error: Exception) -> Fault:
        code = _s3_code(error)
        if code in _S3_PASSING or "Throttl" in code or _KEY_SERVER_IS_DOWN.search(str(error)):
            return Fault.PASSING
        if code in _S3_LAPSED or _KEYS_ARE_EXPIRED in str(error):
            return Fault.LAPSED
        return super().judge(error)

    async def renew_login(self, has_lapsed: bool) -> bool:
        """botocore renews a role's keys, but reads those in a file or the environment only once."""
        from aiobotocore.session import AioSession

        if not self.login_may_return or (self._keys_renew_themselves and not has_lapsed):
            return False
        found = await AioSession(**self.system.kwargs).get_credentials()
        self._keys_renew_themselves = hasattr(found, "refresh_needed")
        if found is None or (keys := await found.get_frozen_credentials()) == self._keys:
            return False
        # `set_session(refresh=True)` would keep each old session for as long as the file system.
        self.system, self._keys = await in_thread(self.connect), keys
        return True

    async def _call(self, method: str, url: str, **request: str) -> Any:
        bucket, key, version = self.system.split_path(url)
        request |= self.system.req_kw | ({"VersionId": version} if version else {})
        return await self.call("call_s3", method, Bucket=bucket, Key=key, **request)

    async def _get(self, url: str, offset: int, size: int) -> tuple[Facts, bytes]:
        """Returns the object's facts, whose "Size" may be None, and some bytes."""
        by_botocore = functools.partial(self._get_by_botocore, url, offset, size)
        bucket, key, version = self.system.split_path(url)
        if version or not self._may_use_templates:
            return await by_botocore()
        system = self.system  # which a renewal may replace meanwhile
        await system.set_session()
        client = await system.get_s3(bucket)
        return await s3_reads.read(client, bucket, key, url, offset, size, by_botocore)

    async def _get_by_botocore(self, url: str, offset: int, size: int) -> tuple[Facts, bytes]:
        try:
            facts = await self._call("get_object", url, Range=range_headers(offset, size)["Range"])
        except OSError as error:
            if reply_in(error)[0] != 416:
                raise
            return await self._head(url), b""  # it is empty, or smaller than it was
        try:
            reply = facts["ResponseMetadata"]
            status, headers = reply["HTTPStatusCode"], reply["HTTPHeaders"]
            total, data = await read_range(url, offset, size, status, headers, facts["Body"])
            return facts | {"Size": total}, data
        finally:
            facts["Body"].close()

    async def _head(self, url: str) -> Facts:
        facts = await self._call("head_object", url)
        return {**facts, "Size": facts["ContentLength"]}

    async def look_up(self, url: str) -> ListedObject:
        """Reads a byte, since the answer to a HEAD has no body to say which fault it met."""
        if not self.system.split_path(url)[1]:
            return ListedObject(url, True)
        facts, _ = await self._get(url, 0, 1)
        return self.object_of(url, await self._head(url) if facts["Size"] is None else facts)

    async def list_page(self, folder: str, token: str | None) -> Page:
        bucket, key, _ = self.system.split_path(folder)
        request = {"Bucket": bucket, "Prefix": f"{key}/" if key else "", "Delimiter": "/"}
        request |= self.system.req_kw | ({"ContinuationToken": token} if token else {})
        page = await self.call("call_s3", "list_objects_v2", **request)
        root, folders = f"{self.protocol}://{bucket}", page.get("CommonPrefixes", ())
        listed = [ListedObject(f"{root}/{each['Prefix']}", True) for each in folders]
        listed += [self.object_of(f"{root}/{o['Key']}", o) for o in page.get("Contents", ())]
        if page.get("IsTruncated") and not page.get("NextContinuationToken"):
            raise ValueError("the listing breaks off without a token for its next page")
        return Page(listed, page["NextContinuationToken"] if page.get("IsTruncated") else None)

    async def read(self, url: str, stamp: Stamp, offset: int, size: int) -> Reply:
        facts, data = await self._get(url, offset, size)
        if facts["Size"] is None:
            facts["Size"] = stamp[0]
        return Reply(self.object_of(url, facts).stamp, data)

    def object_of(self, url: str, facts: Mapping[str, Any]) -> ListedObject:
        tag = facts.get("ETag", "").strip('"')  # some stores quote it in a reply, but not in a list
        ours = {"type": "file", "size": facts["Size"], "ETag": tag and f'"{tag}"'}
        return super().object_of(url, {**facts, **ours})


_EXPIRED = (400, 401, 403, 404, 410)


class Hub(Client):
    """The Hugging Face Hub. Its own file system only says which repository a URL is in.

    A file is known by the hash of its content, so a commit that leaves it alone is harmless. A
    mirror's replies may have tags of their own instead.
    """

    replies_with_version = has_aliases = True

    def __init__(self, protocol: str, options: Mapping[str, Any]) -> None:
        super().__init__(protocol, options)
        self.login_may_return = not isinstance(self.system.token, str)
        self._web, self._has_token = Web("https", {"encoded": True}), False
        self._links: dict[tuple[str, Stamp], str] = {}  # to one content, until they expire

    def judge(self, error: Exception) -> Fault:
        """Without a token, 401 is also the answer for a repository that does not exist."""
        is_lapsed = self._has_token and reply_in(error)[0] == 401
        return Fault.LAPSED if is_lapsed else super().judge(error)

    def _locate(self, url: str) -> tuple[Any, dict[str, str]]:
        """Returns a URL's place, and the headers of today's login. Either may need a request."""
        from huggingface_hub.utils import build_hf_headers

        login = build_hf_headers(token=self.system.token)
        self._has_token = "authorization" in login
        try:
            return self.system.resolve_path(url), login
        except FileNotFoundError as error:
            self.system.invalidate_cache()  # which would remember that for good
            if reply_in(error)[0] == 401:
                raise PermissionError(str(error)) from error
            raise

    def _addresses(self, place: Any) -> tuple[str, str, str]:
        """Returns a place's path in its repository, the URL that lists it, and that of its data."""
        from huggingface_hub import hf_hub_url

        hub = self.system.endpoint
        if hasattr(place, "bucket_id"):
            path, tree = place.path, f"buckets/{place.bucket_id}/tree"
            data = f"{hub}/buckets/{place.bucket_id}/resolve/{quote(path)}"
        else:
            path, kind, revision = place.path_in_repo, place.repo_type, place.revision
            tree = f"{kind}s/{place.repo_id}/tree/{quote(revision, safe='')}"
            data = hf_hub_url(place.repo_id, path, repo_type=kind, revision=revision, endpoint=hub)
        inside = f"/{quote(path, safe='')}" if path else ""
        return path, f"{hub}/api/{tree}{inside}?recursive=false", data

    async def look_up(self, url: str) -> ListedObject:
        place, _ = await in_thread(lambda: self._locate(url))
        return ListedObject(url, is_folder=not self._addresses(place)[0])

    async def list_page(self, folder: str, token: str | None) -> Page:
        place, login = await in_thread(lambda: self._locate(folder))
        path, address, _ = self._addresses(place)
        if token and urlsplit(token)[:2] != urlsplit(address)[:2]:
            login = {}  # the next page is on another host
        async with await self._web.request(token or address, login) as response:
            await check_status(response)
            entries = await response.json(content_type=None)
        listed = []
        for facts in entries:
            parent, _, name = facts["path"].rpartition("/")
            if parent == path:  # a bucket lists all that has the prefix
                listed.append(self.object_of(f"{folder}/{name}", facts))
        more = response.links.get("next")
        return Page(listed, more and str(more["url"]))

    async def read(self, url: str, stamp: Stamp, offset: int, size: int) -> Reply:
        headers = range_headers(offset, size)
        if link := self._links.get((url, stamp)):
            async with await self._web.request(link, headers) as response:
                if response.status not in _EXPIRED:
                    return Reply(stamp, (await read_reply(response, url, offset, size))[1])
            self._links.pop((url, stamp), None)
        place, login = await in_thread(lambda: self._locate(url))
        async with await self._web.request(self._addresses(place)[2], headers | login) as response:
            total, data = await read_reply(response, url, offset, size)
        told = [each.headers for each in (*response.history, response)]
        linked = next(filter(None, (each.get("X-Linked-ETag") for each in told)), None)
        tag = (linked or response.headers.get("ETag", "")).removeprefix("W/").strip('"')
        is_signed = response.history and "Authorization" not in response.request_info.headers
        if linked and tag == stamp[1] and is_signed:
            self._links[url, stamp] = str(response.url)
        if total is None or tag == stamp[1]:  # a hash settles the size too
            total = stamp[0]
        return Reply((total, tag or None), data)

    def object_of(self, url: str, facts: Mapping[str, Any]) -> ListedObject:
        if facts["type"] != "file":
            return ListedObject(url, True)
        if large := facts.get("lfs"):
            return ListedObject(url, False, (facts["size"], large["oid"]), {"sha256": large["oid"]})
        return ListedObject(url, False, (facts["size"], facts.get("oid") or facts["xetHash"]))
