"""What stores may answer for a range, a page of a listing or a folder, and what they must not."""

import gzip

import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data.io.files import file_at
from jaxlm_data.io.finding import Systems
from tests.servers import s3_error

TOKENS = np.random.default_rng(0).integers(0, 5000, 6000).astype("u2")

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be read at")
each_store = pytest.mark.parametrize("protocol", ["http", "gs", "s3", "hf"])


class Styled:
    """Answers a range with what the server's `style` makes of its start, its stop and the data."""

    def send(self, path, fault=None, **headers):
        data = path.read_bytes()
        if "Range" not in self.headers:
            return self.reply(200, data, **headers)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        if first >= len(data):
            return self.reply(416, **headers)
        status, body, more = self.server.style(first, min(last + 1, len(data)), data)
        if "Transfer_Encoding" not in more:
            return self.reply(status, body, **headers, **more)
        self.send_response(status)
        for name, value in (headers | more).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        return self.wfile.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body))


def part(start, stop, data, total=None, unit="bytes", **more):
    given = f"{unit} {start}-{stop - 1}/{total or len(data)}"
    return 206, data[start:stop], {"Content_Range": given, **more}


def whole_if_covered(start, stop, data, **more):
    return (200, data, more) if stop - start == len(data) else part(start, stop, data, **more)


ALLOWED = {
    "200": whole_if_covered,
    "chunked": lambda *asked: whole_if_covered(*asked, Transfer_Encoding="chunked"),
    "start": lambda start, stop, data: part(start, min(stop, start + 3001), data),
    "no size": lambda *asked: part(*asked, total="*"),
    "capitals": lambda *asked: part(*asked, unit="Bytes", Content_Encoding="aws-chunked"),
}
WRONG = {
    "earlier": lambda start, stop, data: part(start - 2, stop - 2, data),
    "later": lambda start, stop, data: part(start + 2, stop, data),
    "longer": lambda start, stop, data: part(start, stop + 2, data),
    "mislabelled": lambda start, stop, data: (206, data, part(start, stop, data)[2]),
    "unlabelled": lambda start, stop, data: (206, data[: stop - start], {}),
    "whole": lambda start, stop, data: (200, data, {"Transfer_Encoding": "chunked"}),
    "head": lambda start, stop, data: (200, data[: stop - start], {}),
}


@each_store
def test_every_allowed_reply_to_a_range_is_read(start_store, protocol):
    store = start_store(protocol, Styled)
    TOKENS.tofile(store.folder / "a.ds")
    np.int64([len(TOKENS)]).tofile(store.folder / "a.ds.index")
    (store.folder / "a.ds.metadata").write_text("gpt2|2")
    (store.folder / "a.ds.loss").touch()
    for name, store.style in ALLOWED.items():
        corpus = store.open("a.ds")
        assert (corpus[:] == TOKENS).all() and (corpus[7:4000] == TOKENS[7:4000]).all(), name


@each_store
def test_a_reply_for_another_range_is_refused(start_store, protocol):
    store = start_store(protocol, Styled)
    np.save(store.folder / "a.npy", TOKENS)
    store.style = part
    corpus = store.open("a.npy")
    for store.style in WRONG.values():
        store.requests.clear()
        with pytest.raises(jd.DataError, match="a.npy (was asked for the|ignores) range"):
            corpus[100:200]
        assert len(store.requests) == 1


@each_store
def test_the_parts_of_a_range_must_be_of_one_version(start_store, protocol):
    def replace_after_the_start(start, stop, data):
        np.save(store.folder / "a.npy", TOKENS[::-1])
        return part(start, min(stop, start + 50), data, total="*")

    store = start_store(protocol, Styled)
    np.save(store.folder / "a.npy", TOKENS)
    store.style = part
    corpus, store.style = store.open("a.npy"), replace_after_the_start
    with pytest.raises(jd.DataError, match="a.npy was replaced"):
        corpus[:100]


def test_a_hubs_mirror_may_have_tags_of_its_own(start_store):
    class Mirror:
        def send(self, path, fault=None, **headers):
            super().send(path, fault, ETag=f'"{path.stat().st_mtime_ns}"')

    store = start_store("hf", Mirror)
    np.save(store.folder / "a.npy", TOKENS)
    corpus = store.open("a.npy")
    store.requests.clear()
    assert (corpus[:100] == TOKENS[:100]).all() and len(store.requests) == 1
    np.save(store.folder / "a.npy", TOKENS[::-1])
    with pytest.raises(jd.DataError, match="a.npy was replaced"):
        corpus[:100]


@each_store
@pytest.mark.parametrize("is_decoded", [False, True])
def test_a_gzip_encoded_object_gets_its_true_cause(start_store, protocol, is_decoded):
    def encoded(start, stop, data):
        if is_decoded:  # as GCS does unless the object says no-transform
            return 200, data, {"x_goog_stored_content_encoding": "gzip"}
        return part(start, stop, gzip.compress(data), Content_Encoding="gzip")

    store = start_store(protocol, Styled)
    np.save(store.folder / "a.npy", TOKENS % 2)
    store.style = encoded
    with pytest.raises(jd.DataError, match="a.npy is compressed .*gzip.*without that encoding"):
        store.open("a.npy")
    store.style = part
    assert (store.open("a.npy")[:] == TOKENS % 2).all()


@each_store
def test_a_gz_file_may_be_labelled_as_encoded(start_store, protocol):
    store = start_store(protocol, Styled)
    (store.folder / "a.gz").write_bytes(data := gzip.compress(TOKENS.tobytes()))
    store.style = lambda *asked: part(*asked, Content_Encoding="gzip")
    url = f"{store.prefix}/a.gz"
    assert file_at(Systems(store.options)(url), url).read(5, 90) == data[5:95]


@pytest.mark.parametrize("protocol", ["gs", "s3"])
def test_an_encoded_shard_is_not_called_truncated(start_store, protocol):
    class Compressing:
        """GCS says so in its listing, and S3 only in a reply."""

        def facts(self, bucket, path):
            return super().facts(bucket, path) | (
                {"contentEncoding": "gzip"} if path == shard else {}
            )

        def send(self, path, fault=None, **headers):
            encoded = {"Content_Encoding": "gzip"} if (path, protocol) == (shard, "s3") else {}
            super().send(path, fault, **headers, **encoded)

    store = start_store(protocol, Compressing)
    jd.write(jd.Corpus.from_documents([TOKENS]), store.folder / "ours", "hdf5")
    (shard,) = (store.folder / "ours").glob("*.h5")
    shard.write_bytes(gzip.compress(shard.read_bytes()))
    with pytest.raises(jd.DataError, match="shard.* is compressed .*gzip"):
        store.open("ours")


class Paged:
    """Calls the server's `before_page` with the place of each page of the folder `set`."""

    def page_of(self, folder, first):
        if folder.name == "set":
            self.server.pages.append(first)
            first = self.server.before_page(first)
        return super().page_of(folder, first)


@pytest.fixture(params=["gs", "s3", "hf"])
def paged(request, start_store):
    store = start_store(request.param, Paged)
    (store.folder / "set").mkdir()
    for number in range(8):
        np.save(store.folder / f"set/{number}.npy", [number])
    store.pages, store.before_page = [], int
    return store


@pytest.mark.parametrize("name", ["set", "set/*.npy"])
def test_each_page_of_a_listing_has_its_own_retries(paged, clock, name):
    def fail_the_next(first):  # together, they ask for longer than one request may take
        paged.faults = [{"status": 503, "Retry_After": 200}] * (first < 6)
        return first

    paged.before_page = fail_the_next
    assert paged.open(name)[:].tolist() == list(range(8))
    assert paged.pages == [0, 2, 4, 6] and sum(clock.pauses) > 600


def test_a_listing_that_breaks_off_or_goes_round_is_not_taken_for_all(paged):
    def lose_the_next(first):
        paged.faults = ["gone"]
        return first

    for paged.before_page in (lose_the_next, lambda first: first % 4):
        with pytest.raises(jd.DataError, match="listing of .*set breaks off"):
            paged.open("set")


def test_s3s_throttling_and_timeouts_are_tried_again(start_store, clock):
    store = start_store("s3")
    np.save(store.folder / "a.npy", TOKENS)
    codes = ["RequestTimeout", "ThrottlingException", "RequestLimitExceeded", "RequestThrottled"]
    faults = [s3_error(400, code) for code in codes] + [s3_error(503, "SlowDown")]
    store.faults = faults.copy()
    corpus = store.open("a.npy")
    store.faults += faults
    assert (corpus[:9] == TOKENS[:9]).all() and len(clock.pauses) == 2 * len(faults)
    store.faults = [s3_error(400, "InvalidArgument")]
    with pytest.raises(jd.DataError, match="InvalidArgument"):
        corpus[:9]


@pytest.mark.parametrize(
    "answer",
    [
        "gone",
        "page",
        {"status": 403},
        {"status": 405},
        {"status": 501},
        {"status": 200},
        {"status": 200, "body": b'["a listing"]', "Content_Type": "application/json"},
    ],
)
def test_a_folder_with_a_manifest_needs_no_index_page(start_store, answer):
    store = start_store("http")
    jd.write(jd.Corpus.from_documents([TOKENS]), store.folder / "ours")
    store.broken["/b/ours"] = answer
    assert (store.open("ours")[:] == TOKENS).all()
    next((store.folder / "ours").glob("shard*")).unlink()
    with pytest.raises(jd.DataError, match="ours/shard.* is missing"):
        store.open("ours")
    (store.folder / "ours/manifest.json").unlink()
    with pytest.raises(jd.DataError, match="b/ours "):
        store.open("ours")


@pytest.mark.parametrize("answer", ["gone", {"status": 403}])
def test_a_manifest_that_cannot_be_read_is_not_taken_for_a_missing_folder(start_store, answer):
    store = start_store("http")
    store.broken["/b/ours"] = answer
    for cause, reply in {
        "is compressed by its store": {"body": b"{}", "Content_Encoding": "gzip"},
        "ignores range requests": {"body": b"{}"},
        "is damaged": {"body": b"\0"},
    }.items():
        store.broken["/b/ours/manifest.json"] = {"status": 200, **reply}
        with pytest.raises(jd.DataError, match=f"manifest.json {cause}"):
            store.open("ours")


@pytest.mark.parametrize(
    "other", [{"Content_Type": "text/html"}, {"Content_Encoding": "gzip"}, {"ETag": '"old"'}]
)
def test_the_size_of_something_else_cuts_no_file_short(start_store, other):
    class OddHead:
        def reply(self, status, body=b"", **headers):
            if self.command == "HEAD":
                headers |= {"Content_Length": 600, **other}
            super().reply(status, body, **headers)

    store = start_store("http", OddHead, Styled)
    store.style = ALLOWED["no size"]
    TOKENS.tofile(store.folder / "a.bin")
    assert len(jd.Corpus(f"{store.prefix}/a.bin", dtype="uint16")) == len(TOKENS)
