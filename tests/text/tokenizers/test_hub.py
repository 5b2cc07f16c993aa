"""Tokenizers by hub name, through the real client and a hub on this machine that can fail."""

import hashlib
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
import urllib.parse

import pytest

from tests.text.tokenizers.test_against_their_libraries import like_llama

COMMIT, OLDER = "1" * 40, "2" * 40
OLDER_NAMES = ("refs/pr/1", OLDER)
FILES = {
    "tokenizer.json": json.dumps(like_llama()).encode(),
    "chat_template.jinja": b"A",
    "vocab.txt": b"[UNK]\n",
    "model.safetensors": b"weights",
}
LOADED = "[14, 3, 5] {'default': 'A'}\n"
WARNING = "the copy in its cache is used"


class Hub(http.server.BaseHTTPRequestHandler):
    """Has the one model some/name, whose older revision has another chat template."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        path, hub = self.path.partition("?")[0], self.server
        name = path.rpartition("/")[2]
        is_older = any(f"/{each}" in urllib.parse.unquote(path) for each in OLDER_NAMES)
        self.commit = OLDER if is_older else COMMIT
        if hub.is_down or name in hub.withheld:
            self.reply(403, b"{}")
        elif "/unknown" in path:
            self.reply(404, b"{}")
        elif path.startswith("/api/models/some/name/tree/"):
            tree = [{"type": "file", "path": n, "size": len(d), "oid": n} for n, d in FILES.items()]
            self.reply(200, json.dumps(tree).encode())
        elif path.startswith("/api/models/some/name"):
            siblings = [{"rfilename": name} for name in FILES]
            facts = {"id": "some/name", "sha": self.commit, "siblings": siblings}
            self.reply(200, json.dumps(facts).encode())
        elif path.startswith("/some/name/resolve/") and name in FILES:
            hub.served.add(name)
            self.reply(200, b"B" if is_older and name.endswith("jinja") else FILES[name])
        else:
            self.reply(404, b"{}")

    do_HEAD = do_GET

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", self.commit)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")


@pytest.fixture
def hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.is_down, server.withheld, server.served = False, set(), set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def load(hub, tmp_path):
    """Loads in a new process, since the client reads its settings at import. Returns all output."""

    def run(name="some/name", offline=False):
        script = f"""if True:
            import jaxlm_data as jd
            try:
                tokenizer = jd.load_tokenizer({name!r})
                print(tokenizer.encode("a b").tolist(), tokenizer.chat_templates)
            except jd.DataError as error:
                print("refused:", error)"""
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_CACHE": str(tmp_path / "hf/hub"),
            "HF_HUB_OFFLINE": str(int(offline)),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "JAXLM_DATA_CACHE": str(tmp_path / "ours"),
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", script]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        return done.stdout + done.stderr

    return run


def test_only_the_tokenizers_files_are_fetched_and_they_serve_in_an_outage(hub, load):
    assert load() == LOADED and hub.served == {"tokenizer.json", "chat_template.jinja"}
    hub.is_down = True
    output = load()
    assert output.startswith(LOADED) and WARNING in output
    assert load(offline=True) == LOADED


def test_a_file_that_was_not_fetched_is_not_taken_for_one_that_is_absent(hub, load):
    hub.withheld = {"chat_template.jinja"}
    assert "Try again when the hub can be reached" in load()
    hub.is_down = True
    assert load().startswith("refused") and load(offline=True).startswith("refused")
    hub.is_down, hub.withheld = False, set()
    assert load() == LOADED


def test_another_programs_partial_cache_is_trusted_only_offline(hub, load, tmp_path):
    repository = tmp_path / "hf/hub/models--some--name"
    (repository / "snapshots" / COMMIT).mkdir(parents=True)
    (repository / "snapshots" / COMMIT / "tokenizer.json").write_bytes(FILES["tokenizer.json"])
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    hub.is_down = True
    assert "did not give tokenizer_config.json" in load()
    assert load(offline=True) == "[14, 3, 5] {}\n"


def test_a_file_that_has_left_the_cache_is_missed(load, tmp_path):
    assert load() == LOADED
    next(tmp_path.glob("hf/hub/*/snapshots/*/chat_template.jinja")).unlink()
    for listing in tmp_path.glob("hf/hub/*/trees"):  # which only newer clients keep
        shutil.rmtree(listing)
    assert "did not give chat_template.jinja" in load(offline=True)


def test_a_name_may_have_a_revision(hub, load):
    older = LOADED.replace("A", "B")
    assert load("some/name@refs/pr/1") == older
    assert load(offline=True).startswith("refused")  # the main branch is not in the cache
    assert load() == LOADED
    assert "'some/name@unknown' is not" in load("some/name@unknown")
    assert "no revision after its @" in load("some/name@")
    hub.is_down = True
    assert load("some/name@refs/pr/1").startswith(older)
    assert load(f"some/name@{OLDER}", offline=True) == older


def test_a_wrong_name_is_refused_with_what_a_name_may_be(load):
    output = load("some/nmae")
    assert "'some/nmae' is not 'bytes'" in output and "Check the name" in output


def test_a_gated_model_which_lists_its_files_but_gives_none_is_a_matter_of_access(hub, load):
    hub.withheld = set(FILES)
    assert "check your access" in load()
