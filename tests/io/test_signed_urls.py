"""URLs with a login or a query open their files, and neither appears in anything we keep."""

import base64
import pathlib
import pickle
import traceback

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd
from jaxlm_data.urls import public_name, redact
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


def test_files_that_differ_only_in_their_queries_stay_apart(tmp_path):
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


class Login(Handler):
    def answer(self, name, query, fault):
        if self.headers["Authorization"] != f"Basic {base64.b64encode(b'me:a@secret').decode()}":
            return self.reply(401)
        return super().answer(name, query, fault)


@pytest.mark.parametrize("chain", ["", "simplecache::"])
@pytest.mark.parametrize("name", ["d", "d/*.h5", "d/a.h5", "d/a.h5?pass=secret", "d/a.h5?secret"])
def test_a_login_and_any_query_reach_only_the_server(tmp_path, chain, name):
    h5(tmp_path / "d/a.h5", np.arange(50_000) % 7)
    with serve(tmp_path, kind=Login) as server:
        root = chain + server.url.replace("://", "://me:a%40secret@")
        corpus = jd.Corpus(f"{root}/{name}", eos_id=0, cache=tmp_path / "cache")
        batches = pickle.loads(pickle.dumps(jd.Batches(jd.Packed(corpus, 8), 2)))
        assert batches[0]["tokens"].max() == 6
        assert pickle.loads(pickle.dumps(corpus))[:9].tolist() == [0, 1, 2, 3, 4, 5, 6, 0, 1]
        jd.write(corpus, tmp_path / "out")
        kept = [path.read_text() for path in tmp_path.rglob("*.json")]
        assert "secret" not in str([batches, batches.trace(0, 0), batches.state(1), kept])
        assert len(kept) > 3 and jd.verify(f"{root}/{name}") == []
        assert "does not exist" in refusal(jd.Corpus, f"{root}/no{name}".replace("*", "b"))
        assert "refused" in refusal(jd.Corpus, f"{root.replace('me:', 'you:')}/{name}")
        assert "different logins" in refusal(jd.Corpus, [root, root.replace("me:", "you:")])
        assert "Download it" in refusal(jd.prepare, f"{root}/{name}", tmp_path / "o", "bytes")
        assert "Download it" in refusal(jd.load_tokenizer, f"{root}/tokenizer.json")


@pytest.mark.parametrize(
    "url",
    [
        "https://host:8080/a@b/part-?.h5",
        "https://host/shard-??",
        "https://host/a.h?",
        "s3://bucket/da?a/year=2020/*",
        "hf://datasets/a/b@main/c",
        "abfs://container@account.example/a",
        "/local/me:you@a?b=c",
    ],
)
def test_wildcards_ports_and_revisions_are_no_secrets(url):
    assert public_name(url) == url


@given(st.text("aZ%:@+=&~!$-_.", max_size=6), st.sampled_from(["https", "simplecache::ftp"]))
def test_no_spelling_of_a_secret_is_shown(noise, protocol):
    url = f"{protocol}://me:x{noise}secret@host:80/a@b.h5?key={noise}secret"
    assert public_name(url) == f"{protocol}://host:80/a@b.h5"
    assert redact(f"No answer (url='{url}').") == f"No answer (url='{public_name(url)}')."


@pytest.mark.parametrize("word", [".", "://a:"])
def test_a_secret_is_found_beside_a_huge_word(word):
    huge = word * 200_000  # which a quadratic search would not finish
    assert redact(f"{huge} s3://me:secret@b/a?sig=secret.") == f"{huge} s3://b/a."


def test_a_mask_that_was_not_signed_may_exist(server, tmp_path):
    np.save(tmp_path / "input_ids.npy", [5, 6, 7])
    np.save(tmp_path / "label_mask.npy", [False, False, True])
    tokens, mask = server.signed("input_ids.npy"), server.signed("label_mask.npy")
    assert "label_mask.npy" in refusal(jd.Corpus, tokens)
    assert jd.Windows(jd.Corpus([tokens, mask]), 2)[0]["mask"].tolist() == [0, 1]


def test_a_mistake_does_not_show_the_signature(server, tmp_path):
    url = server.signed("a.h5")
    assert "named twice" in refusal(jd.Corpus, [url, url])
    assert "Give a string" in refusal(jd.Corpus, pathlib.Path(url))
    assert "Unpack" in refusal(jd.Corpus, f"zip://a.h5::{url}")
    assert "Open it first" in refusal(jd.Windows, url, 4)
    assert "Only local folders" in refusal(jd.write, jd.Corpus(url), url)
    assert "Download it" in refusal(jd.prepare, url, tmp_path / "out", "bytes")
    assert "a.h5" in refusal(jd.load_config, url)
    config = tmp_path / "run.yaml"
    config.write_text(f"batch_size: 1\nsources: {{a: '{server.url}/a?sig=secret'}}")
    assert "mapping" in refusal(jd.load_config, config)
