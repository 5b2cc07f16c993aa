"""Pre-signed URLs open their files, and their signatures appear in no message."""

import pickle
import traceback

import numpy as np
import pytest

import jaxlm_data as jd
from tests.helpers import all_documents, h5, megatron
from tests.servers import Handler, serve

QUERY = "X-Amz-Credential=a%2Fb%2Fs3&X-Amz-Signature=secret%3D"
DOCUMENTS = [[1, 2], [3]]

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def server(tmp_path):
    h5(tmp_path / "a.h5", np.arange(100))
    with serve(tmp_path) as server:
        server.signature = QUERY
        server.signed = lambda name: f"{server.url}/{name}?{QUERY}"
        yield server


def refusal(call, *arguments):
    """Returns the message of a call's error, whose whole traceback must hide the signature."""
    with pytest.raises((ValueError, TypeError)) as caught:
        call(*arguments)
    assert "secret" not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


@pytest.mark.parametrize("chain", ["", "simplecache::"])
def test_a_file_opens_with_its_signed_side_files(server, tmp_path, chain):
    megatron(tmp_path / "pair", [[document] for document in DOCUMENTS])
    jd.write(jd.Corpus(tmp_path / "pair"), tmp_path / "ours")
    np.uint16([1, 2, 3]).tofile(tmp_path / "a.ds")
    np.int64([2, 3]).tofile(tmp_path / "a.ds.index")
    (tmp_path / "a.ds.metadata").write_text("gpt2|2")
    (tmp_path / "a.ds.loss").touch()
    for pattern in ("pair.*", "ours/shard*", "a.ds*"):
        names = (path.relative_to(tmp_path) for path in tmp_path.glob(pattern))
        urls = [chain + server.signed(name) for name in names]
        corpus = pickle.loads(pickle.dumps(jd.Corpus(urls)))
        assert all_documents(corpus) == DOCUMENTS and "?" not in corpus.files[0]
        assert jd.verify(urls) == []
    assert all(request.endswith(QUERY) for request in server.requests)


def test_files_that_only_their_queries_tell_apart(tmp_path):
    class ByQuery(Handler):
        def answer(self, name, query, fault):
            super().answer(query.partition("&")[0].removeprefix("id="), None, fault)

    for number in range(12):
        np.save(tmp_path / f"{number}.npy", [number])
    with serve(tmp_path, kind=ByQuery) as server:
        urls = [f"{server.url}/get?id={number}.npy&sig=secret" for number in range(12)]
        corpus = pickle.loads(pickle.dumps(jd.Corpus(urls)))
        assert corpus[:].tolist() == sorted(range(12), key=str)
        assert "secret" not in str(corpus.files)


def test_a_servers_fault_does_not_show_the_signature(server):
    url = server.signed("a.h5")
    corpus = jd.Corpus(url)
    echo = {"body": f'{{"url": "{url}"}}'.encode(), "Content_Type": "application/json"}
    for fault, cause in [
        ({"status": 302, "Location": url}, "TooManyRedirects"),
        ({"status": 206, "Content_Length": "x"}, "Content-Length"),
        ({"status": 403, **echo}, "refused"),
    ]:
        server.faults = [fault] * 20
        assert cause in refusal(corpus.read, "tokens", slice(9))
    server.faults, server.signature = [], "expired"
    assert "expired" in refusal(jd.Corpus, url)


def test_a_mistake_does_not_show_the_signature(server, tmp_path):
    url = server.signed("a.h5")
    assert "named twice" in refusal(jd.Corpus, [url, url])
    assert "Unpack" in refusal(jd.Corpus, f"zip://a.h5::{url}")
    assert "Open it first" in refusal(jd.Windows, url, 4)
    assert "Only local folders" in refusal(jd.write, jd.Corpus(url), url)
    assert "Download it" in refusal(jd.prepare, url, tmp_path / "out", "bytes")
    assert "Download it" in refusal(jd.load_config, url)
    config = tmp_path / "run.yaml"
    config.write_text(f"batch_size: 1\nsources: {{a: '{server.url}/a?sig=secret'}}")
    assert "mapping" in refusal(jd.load_config, config)
