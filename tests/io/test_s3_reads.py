"""Reads from S3 that botocore does not make itself must be just like those that it does."""

import base64
import re
import zlib

import numpy as np
import pytest
from aiobotocore.client import AioBaseClient
from aiobotocore.session import AioSession
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

import jaxlm_data as jd
from jaxlm_data.io.files import file_at
from jaxlm_data.io.finding import Systems
from tests.servers import S3, s3_error, serve

DATA = np.random.default_rng(0).bytes(5000)
NAMES = ["a.bin", "in/a folder/b+c=d&e.bin", "in/%41~é(1)@:,'.bin"]
LOGIN = {"key": "made-up-id", "secret": "made/up+secret"}
SSE_C = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "0123456789abcdef" * 2}
OF_ONE_REQUEST = {"authorization", "x-amz-date", "amz-sdk-invocation-id", "amz-sdk-request"}


class Recording:
    """Keeps each request, and refuses one whose signature is not what botocore would give it."""

    def answer(self, *asked):
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.seen.append((self.path, headers))
        parts = re.search(r"/\d{8}/(.*)/s3/.*Headers=(.*), Signature=(.*)", str(self.headers))
        if parts:
            region, names, signature = parts.groups()
            if region != self.server.region:
                wrong = s3_error(400, "AuthorizationHeaderMalformed")
                body = wrong["body"].replace(b"</Code>", b"</Code><Region>eu-west-1</Region>")
                return self.reply(400, body)
            needed = {"host", *(name for name in headers if name.startswith("x-amz-"))}
            signed = {name: headers[name] for name in needed.union(names.split(";"))}
            url = self.path if "://" in self.path else f"http://{headers['host']}{self.path}"
            request = AWSRequest("GET", url, signed)
            request.context["timestamp"] = headers["x-amz-date"]
            signer = S3SigV4Auth(Credentials(*LOGIN.values()), "s3", region)
            text = signer.string_to_sign(request, signer.canonical_request(request))
            if signer.signature(text, request) != signature:
                return self.reply(**s3_error(403, "SignatureDoesNotMatch"))
        return super().answer(*asked)


@pytest.fixture
def start(start_store, monkeypatch):
    """Starts a store. Its `read` checks some bytes, and says whether botocore was called."""
    calls, call = [], AioBaseClient._make_api_call
    monkeypatch.setattr(AioBaseClient, "_make_api_call", lambda *a: calls.append(a) or call(*a))
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")

    def start(*mixins, **options):
        store = start_store("s3", *mixins, Recording, **LOGIN | options)
        store.seen, store.region, system = [], "us-east-1", Systems(store.options)("s3://")
        for name in NAMES:
            (store.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (store.folder / name).write_bytes(DATA)

        def read(name, offset=0, size=1):
            file = file_at(system, f"s3://b/{name}")
            calls.clear()
            assert file.read(offset, size) == DATA[offset : offset + size]
            return bool(calls)

        store.read = read
        return store

    return start


@pytest.mark.parametrize(
    ("options", "header"),
    [
        ({}, "authorization"),
        ({"anon": True}, "range"),
        ({"token": "made-up"}, "x-amz-security-token"),
        ({"requester_pays": True}, "x-amz-request-payer"),
        ({"s3_additional_kwargs": SSE_C}, "x-amz-server-side-encryption-customer-key-md5"),
        ({"s3_additional_kwargs": {"ExpectedBucketOwner": "1"}}, "x-amz-expected-bucket-owner"),
    ],
)
def test_a_read_is_the_request_that_botocore_would_make(start, options, header):
    store = start(**options)
    assert not store.read(NAMES[0])
    by_botocore, ours = (
        {n: v for n, v in h.items() if n not in OF_ONE_REQUEST} for _, h in store.seen
    )
    assert ours == by_botocore
    assert not any(store.read(name, 100, 4096) for name in NAMES)
    assert all(header in headers for _, headers in store.seen)
    assert all(("authorization" in headers) != ("anon" in options) for _, headers in store.seen)


def test_each_read_is_signed_for_its_own_time(start, monkeypatch):
    store = start()
    store.read("a.bin")
    monkeypatch.setattr("time.gmtime", lambda *_: (2040, 1, 2, 3, 4, 5, 0, 2, 0))
    assert not store.read("a.bin") and store.seen[-1][1]["x-amz-date"] == "20400102T030405Z"
    assert "/20400102/us-east-1/" in store.seen[-1][1]["authorization"]


@pytest.mark.parametrize(
    ("options", "name", "sign"),
    [
        ({"config_kwargs": {"signature_version": "s3"}}, "a.bin", "AWS made-up-id:"),
        ({"s3_additional_kwargs": {"VersionId": "7"}}, "a.bin", "versionId=7"),
        ({"version_aware": True}, "a.bin?versionId=8", "versionId=8"),
    ],
)
def test_other_requests_stay_with_botocore(start, options, name, sign):
    store = start(**options)
    store.read(NAMES[1])
    assert store.read(name) and store.read(name) and sign in str(store.seen[-1])


def test_a_users_session_sees_each_request(start):
    session, seen = AioSession(), []
    session.register("before-sign.s3", lambda request, **_: seen.append(request))
    store = start(session=session)
    assert store.read("a.bin") and store.read("a.bin") and len(seen) == len(store.seen) == 4


def test_a_redirect_to_another_region_is_followed_once(start):
    store = start()
    store.read("a.bin")
    store.region = "eu-west-1"
    store.seen.clear()
    assert not store.read("a.bin") and len(store.seen) == 3  # refused, redirected, and the read


def test_a_read_outlives_the_renewal_that_another_has_made(start):
    class Renewing:
        def refuse_login(self):
            client.system, self.server.login = renewed, None
            self.reply(**s3_error(400, "ExpiredToken"))

    store = start(Renewing, retry_seconds=0)
    system = Systems(store.options)("s3://")
    file, client = file_at(system, "s3://b/a.bin"), system._client
    renewed, store.login = client.connect(), "newer keys"
    assert file.read(7, 9) == DATA[7:16]


def test_reads_go_through_botocores_proxy(start, tmp_path):
    with serve(tmp_path / "store", kind=type("Proxy", (Recording, S3), {})) as proxy:
        proxy.seen, proxy.region = [], "us-east-1"
        store = start(config_kwargs={"proxies": {"http": proxy.url}})
        assert not store.read("a.bin") and len(proxy.seen) == 2 and not store.requests


def test_a_checksum_in_a_reply_is_verified(start):
    class Summing:
        def send(self, path, fault=None, **headers):
            if self.headers["Range"] != f"bytes=0-{len(DATA) - 1}":
                return super().send(path, fault, **headers)
            crc = base64.b64encode(zlib.crc32(DATA).to_bytes(4, "big")).decode()
            return super().send(path, fault, x_amz_checksum_crc32=crc, **headers)

    store = start(Summing, retry_seconds=0)
    assert store.read("a.bin", 0, len(DATA)) and len(store.seen) == 2
    if "x-amz-checksum-mode" in store.seen[0][1]:  # older releases of botocore do not ask
        (store.folder / "a.bin").write_bytes(DATA[::-1])
        with pytest.raises(jd.DataError, match="checksum"):
            store.read("a.bin", 0, len(DATA))


@pytest.mark.parametrize("fault", ["busy", "reset", s3_error(400, "RequestTimeout")])
def test_a_fault_costs_one_request_and_shows_no_signature(start, fault):
    store = start(retry_seconds=0)
    store.read("a.bin")
    store.requests.clear()
    store.faults = [fault] * 9
    with pytest.raises(jd.DataError, match="a.bin could not be read in") as raised:
        store.read("a.bin")
    assert len(store.requests) <= 1 + (fault == "reset")  # aiohttp opens a lost connection again
    assert not re.search("Signature|made.up", f"{raised.value} {raised.value.__cause__}")
