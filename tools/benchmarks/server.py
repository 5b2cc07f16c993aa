"""One of the tests' servers in a process of its own, where its work is not the client's."""

import contextlib
import subprocess
import sys
import types
from pathlib import Path

from tests import servers


@contextlib.contextmanager
def serve_apart(protocol, root, delay=0.0):
    """Gives an object with the server's `url`, and `count_requests()`."""
    command = [sys.executable, "-m", "tools.benchmarks.server", protocol, root, str(delay)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as process:

        def count_requests():
            print(file=process.stdin, flush=True)
            return int(process.stdout.readline())

        url = process.stdout.readline().strip()
        assert url, "The server did not start."
        yield types.SimpleNamespace(url=url, count_requests=count_requests)


def main(protocol, root, delay):
    """Answers each line of input with the number of requests so far, and ends with the input."""
    kind = {"http": servers.Handler, "gs": servers.Gcs, "s3": servers.S3}[protocol]
    with servers.serve(Path(root), float(delay), kind) as server:
        server.page_size = 1000  # as in the real stores' listings
        print(server.url, flush=True)
        for _ in sys.stdin:
            print(len(server.requests), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
