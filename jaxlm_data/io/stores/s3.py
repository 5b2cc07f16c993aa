"""S3 and the stores that speak its protocol, through s3fs."""

from collections.abc import Mapping
from typing import Any

from jaxlm_data.io.files import Stamp
from jaxlm_data.io.stores import web
from jaxlm_data.io.stores.base import IN_FLIGHT, Reply, Store


class S3(Store):
    """Each reply carries its object's ETag, which s3fs's own `cat_file` drops."""

    pins = True

    def __init__(self, protocol: str, options: Mapping[str, Any]) -> None:
        super().__init__(protocol, options)
        self.system.retries = 1  # its own would not keep to our limit, nor heed Retry-After

    def with_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        ours = {"max_pool_connections": IN_FLIGHT, "retries": {"total_max_attempts": 1}}
        return {**options, "config_kwargs": ours | (options.get("config_kwargs") or {})}

    async def read(self, url: str, stamp: Stamp, offset: int, size: int) -> Reply:
        bucket, key, version = self.system.split_path(url)
        request = {"Bucket": bucket, "Key": key, "Range": web.range_headers(offset, size)["Range"]}
        request |= self.system.req_kw | ({"VersionId": version} if version else {})
        try:
            response = await self.call("call_s3", "get_object", **request)
        except OSError as error:
            fault = getattr(error.__cause__, "response", {}).get("Error", {})
            if fault.get("Code") == "InvalidRange":  # a smaller object has taken its place
                return Reply(await self.stamp(url))
            raise
        try:
            if "ContentRange" not in response:
                raise web.ignores_ranges(url)
            total = int(response["ContentRange"].rpartition("/")[2])
            return Reply(self.stamp_of({**response, "size": total}), await response["Body"].read())
        finally:
            response["Body"].close()

    def stamp_of(self, facts: Mapping[str, Any]) -> Stamp:
        size, version = super().stamp_of(facts)
        if facts.get("ETag"):  # some stores quote it in a reply, but not in a listing
            version = '"{}"'.format(facts["ETag"].strip('"'))
        return size, version
