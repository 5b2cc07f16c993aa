"""A small web server on 127.0.0.1 that honours ranges, and can be slow or faulty."""

import contextlib
import http.server
import threading
import time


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
        server, path = self.server, self.server.root / self.path.lstrip("/")
        server.requests.append(self.path)
        fault = server.faults.pop() if server.faults else None
        fault = server.broken.get(self.path.rstrip("/"), fault)
        time.sleep(server.delay)
        if fault == "reset":
            self.close_connection = True
            return None
        if fault == "gone":
            return self.reply(404)
        if fault == "page":
            return self.reply(200, b"<html>Please sign in</html>", Content_Type="text/html")
        if fault == "busy" or not path.exists():
            return self.reply(503 if fault else 404)
        if path.is_dir():
            names = (file.name + server.folder_mark * file.is_dir() for file in path.iterdir())
            links = "".join(f'<a href="{name}">x</a>' for name in names)
            return self.reply(200, links.encode(), Content_Type="text/html")
        size, version = path.stat().st_size, f'"{path.stat().st_mtime_ns}"'
        if self.command == "HEAD":
            return self.reply(200, Content_Length=size, ETag=version)
        if fault == "whole" or "Range" not in self.headers:
            return self.reply(200, path.read_bytes(), ETag=version)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        with open(path, "rb") as file:
            file.seek(first)
            body = file.read(last + 1 - first - (fault == "short"))
        self.reply(206, body, ETag=version, Content_Range=f"bytes {first}-{last}/{size}")

    do_HEAD = do_GET


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        pass  # clients hang up on purpose


@contextlib.contextmanager
def serve(root, delay=0.0):
    with Server(("127.0.0.1", 0), Handler) as server:
        server.root, server.delay, server.faults, server.requests = root, delay, [], []
        server.broken, server.folder_mark = {}, "/"  # the lasting fault of each path
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
