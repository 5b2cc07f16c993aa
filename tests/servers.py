"""Small servers on 127.0.0.1 that honour ranges, and can be slow or faulty."""

import base64
import contextlib
import hashlib
import http.server
import json
import re
import threading
import time
import urllib.parse

import google_crc32c


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        server, url = self.server, urllib.parse.urlsplit(self.path)  # whole, when it is a proxy
        server.requests.append(self.path)
        fault = server.faults.pop() if server.faults else None
        fault = server.broken.get(self.path.rstrip("/"), fault)
        time.sleep(server.delay)
        if server.round_trips is not None:
            server.round_trips.wait()
        if server.login and server.login not in self.headers.get("Authorization", ""):
            return self.refuse_login()
        if fault == "reset":
            self.close_connection = True
            return None
        if isinstance(fault, dict):
            return self.reply(**fault)
        if fault == "busy":
            return self.reply(503)
        if fault == "gone":
            return self.reply(404)
        if fault == "page":
            return self.reply(200, b"<html>Please sign in</html>", Content_Type="text/html")
        return self.answer(urllib.parse.unquote(url.path), url.query, fault)

    def do_PUT(self):
        """Stores an object of S3's, or from a multipart POST one of GCS's."""
        body = self.rfile.read(int(self.headers["Content-Length"]))
        name = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        if self.command == "POST":
            _, facts, data = body.split(b"\n\n", 2)
            key = json.loads(facts.partition(b"\n--")[0])["name"]
            name, body = f"{name.split('/')[-2]}/{key}", data.rpartition(b"\n--")[0]
        self.server.written.append(name)
        if len(self.server.written) > self.server.most_written:
            return self.reply(**s3_error(403, "AccessDenied"))
        path, draft = self.server.root / name.lstrip("/"), self.server.root / str(id(self))
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(body)
        draft.replace(path)
        return self.json({"size": len(body)}) if self.command == "POST" else self.reply(200)

    do_POST = do_PUT

    def refuse_login(self):
        self.json({"error": {"code": 401, "message": "Invalid Credentials"}}, 401)

    def answer(self, name, query, fault):
        server, path = self.server, self.server.root / name.lstrip("/")
        if (server.hides_list and not path.is_file()) or server.signature not in (None, query):
            return self.reply(403)
        if not path.exists():
            return self.reply(404)
        if path.is_dir():
            names = (file.name + server.folder_mark * file.is_dir() for file in path.iterdir())
            links = "".join(f'<a href="{name}">x</a>' for name in names)
            return self.reply(200, links.encode(), Content_Type="text/html")
        return self.send(path, fault, ETag=f'"{path.stat().st_mtime_ns}"')

    def send(self, path, fault=None, **headers):
        size = path.stat().st_size
        if self.command == "HEAD":
            return self.reply(200, Content_Length=size, **headers)
        if fault == "whole" or "Range" not in self.headers:
            return self.reply(200, path.read_bytes(), **headers)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        with open(path, "rb") as file:
            file.seek(first)
            body = file.read(last + 1 - first - (fault == "short"))
        self.server.sent.append(len(body))
        return self.reply(206, body, Content_Range=f"bytes {first}-{last}/{size}", **headers)

    def page_of(self, folder, first):
        """Returns a page of a listing, and the token for the next one."""
        paths = sorted(folder.iterdir()) if folder.is_dir() else []
        stop = first + self.server.page_size
        return paths[first:stop], str(stop) if paths[stop:] else None

    def json(self, value, status=200, **headers):
        self.reply(status, json.dumps(value).encode(), Content_Type="application/json", **headers)

    do_HEAD = do_GET


class Gcs(Handler):
    """Google Cloud Storage's JSON API. A bucket is a folder, and a generation is a file's mtime."""

    def answer(self, name, query, fault):
        query = dict(urllib.parse.parse_qsl(query))
        bucket, key = re.fullmatch(r"(?:/download)?/storage/v1/b/([^/]+)/o/?(.*)", name).groups()
        bucket = self.server.root / bucket
        if self.server.hides_list and not (bucket / key).is_file():
            return self.json({"error": {"message": "no storage.objects.list access"}}, 403)
        if not key:
            return self.page(bucket, query.get("prefix", ""), int(query.get("pageToken", 0)))
        facts = (bucket / key).is_file() and self.facts(bucket, bucket / key)
        if not facts or query.get("generation", facts["generation"]) != facts["generation"]:
            return self.json({"error": {"message": "No such object"}}, 404)
        if query.get("alt") != "media":
            return self.json(self.resource(bucket, bucket / key))
        tags = {"ETag": facts["etag"], "x_goog_generation": facts["generation"]}
        return self.send(bucket / key, fault, **tags)

    def facts(self, bucket, path):
        status = path.stat()  # a chmod stands for an update of the metadata
        versions = {"generation": str(status.st_mtime_ns), "etag": str(status.st_ctime_ns)}
        return {"name": str(path.relative_to(bucket)), "size": str(status.st_size), **versions}

    def resource(self, bucket, path):
        crc = base64.b64encode(google_crc32c.Checksum(path.read_bytes()).digest()).decode()
        return self.facts(bucket, path) | {"crc32c": crc}

    def page(self, bucket, prefix, first):
        some, token = self.page_of(bucket / prefix, first)
        more = {"nextPageToken": token} if token else {}
        items = [self.resource(bucket, path) for path in some if path.is_file()]
        prefixes = [f"{prefix}{path.name}/" for path in some if path.is_dir()]
        self.json({"kind": "storage#objects", "items": items, "prefixes": prefixes, **more})


def s3_error(status, code):
    """Returns a fault as S3 words it."""
    body = f"<Error><Code>{code}</Code><Message>It is {code}</Message></Error>"
    return {"status": status, "body": body.encode()}


class S3(Handler):
    """S3, with listings. A bucket is a folder."""

    def refuse_login(self):
        self.reply(**self.server.refusal)

    def answer(self, name, query, fault):
        query, path = dict(urllib.parse.parse_qsl(query)), self.server.root / name.strip("/")
        if "list-type" not in query:
            if not path.is_file():
                return self.reply(**s3_error(404, "NoSuchKey"))
            return super().answer(name, "", fault)
        prefix = query.get("prefix", "")
        some, token = self.page_of(path / prefix, int(query.get("continuation-token", 0)))
        parts = [f"<IsTruncated>{str(bool(token)).lower()}</IsTruncated>"]
        parts += [f"<NextContinuationToken>{token}</NextContinuationToken>"] if token else []
        for each in some:
            key, status = prefix + each.name, each.stat()
            parts.append(
                f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>"
                if each.is_dir()
                else f"<Contents><Key>{key}</Key><Size>{status.st_size}</Size>"
                f"<ETag>{status.st_mtime_ns}</ETag></Contents>"
            )
        return self.reply(200, f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode())


class Hub(Handler):
    """The Hugging Face Hub, with the one data set a/b. It redirects to a `.bin` by its hash."""

    def refuse_login(self):
        self.json({"error": "Invalid username or password."}, 401, X_Error_Code="RepoNotFound")

    def answer(self, name, query, fault):
        root = self.server.root
        if name.startswith("/cdn/"):
            path = root.parent / name.removeprefix("/cdn/")
            return self.send(path, ETag='"cdn"') if path.exists() else self.reply(403)
        if found := re.fullmatch(r"/datasets/a/b/resolve/main/(.*)", name):
            facts = self.facts(path := root / found[1])
            if "lfs" not in facts:
                return self.send(path, ETag=f'"{facts["oid"]}"')
            copy = root.parent / f"{threading.get_ident()}.tmp"
            copy.write_bytes(path.read_bytes())
            copy.replace(root.parent / (tag := facts["lfs"]["oid"]))
            link = f"{self.server.cdn}/cdn/{tag}?Signature=a%2Fb"
            return self.reply(302, Location=link, X_Linked_ETag=f'"{tag}"')
        if found := re.fullmatch(r"/api/datasets/a/b/tree/main/?(.*)", name):
            if not (root / found[1]).is_dir():
                return self.json({}, 404, X_Error_Code="EntryNotFound")
            first = dict(urllib.parse.parse_qsl(query)).get("cursor", 0)
            some, token = self.page_of(root / found[1], int(first))
            link = f'<{self.server.url}{self.path.partition("?")[0]}?cursor={token}>; rel="next"'
            return self.json([self.facts(path) for path in some], **{"Link": link} if token else {})
        return self.json({"id": "a/b", "sha": "0" * 40})

    def facts(self, path):
        facts = {"path": str(path.relative_to(self.server.root)), "oid": "0", "type": "directory"}
        if path.is_file():
            data = path.read_bytes()
            facts |= {"type": "file", "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        if path.suffix == ".bin":
            tag = hashlib.sha256(data).hexdigest()
            facts["lfs"] = {"oid": tag, "size": len(data), "pointerSize": 130}
        return facts


class RoundTrips:
    """Counts the waves in which requests come. None is answered until no more have come for a
    while, so two requests share a wave only if neither had to wait for the other's reply."""

    def __init__(self, quiet=0.02):
        self.count, self._arrivals, self._quiet = 0, 0, quiet
        self._lock, self._wave = threading.Lock(), None

    def wait(self):
        with self._lock:
            self._arrivals += 1
            is_first = self._wave is None
            wave = self._wave = self._wave or threading.Event()
        while is_first and not wave.is_set():
            arrivals = self._arrivals
            time.sleep(self._quiet)
            with self._lock:
                if arrivals == self._arrivals:
                    self.count, self._wave = self.count + 1, None
                    wave.set()
        wave.wait()


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        pass  # clients hang up on purpose


@contextlib.contextmanager
def serve(root, delay=0.0, kind=Handler):
    with Server(("127.0.0.1", 0), kind) as server:
        server.root, server.delay, server.faults, server.requests = root, delay, [], []
        server.broken, server.folder_mark = {}, "/"  # the lasting fault of each path
        server.hides_list, server.signature, server.sent = False, None, []
        server.written, server.most_written = [], float("inf")  # later writes are refused
        server.page_size, server.round_trips = 2, None
        server.login = None  # what each request's Authorization must hold
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
