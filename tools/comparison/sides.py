"""Installing a release, and talking to the worker that runs under one side's interpreter."""

import contextlib
import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WORKER = Path(__file__).resolve().with_name("worker.py")
EXTRAS = "parquet,remote"
# Other versions of these may write other bytes, which would be no fault of either side.
WRITERS = ("array-record", "deflate", "h5py", "zstandard")


def install(revision, folder):
    """Installs a revision in a new virtual environment, and returns its interpreter."""
    print(f"Installing {revision} in a new environment.", flush=True)
    source, archive, pins = folder / "source", folder / "source.tar", folder / "pins.txt"
    python = folder / "env" / "bin" / "python"
    source.mkdir(parents=True)
    pins.write_text("\n".join(writer_versions()))
    call("git", "-C", ROOT, "archive", "--output", archive, revision)
    call("tar", "-xf", archive, "-C", source)
    call(sys.executable, "-m", "venv", folder / "env")
    call(python, "-I", "-m", "pip", "install", "-q", "-c", pins, f"{source}[{EXTRAS}]")
    return python


def writer_versions():
    for name in WRITERS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            yield f"{name}=={importlib.metadata.version(name)}"


def call(*command):
    words = [str(word) for word in command]
    if subprocess.run(words).returncode:
        sys.exit(f"This failed: {' '.join(words)}")


class Side:
    """A worker with a folder and a cache of its own. After a crash, a new one takes over."""

    def __init__(self, python, folder):
        self.python = Path(python).absolute()  # resolving its link would leave the environment
        self.folder = folder
        folder.mkdir()
        self.process = self.start()

    def start(self):
        settings = {"JAXLM_DATA_CACHE": str(self.folder / "cache"), "JAX_PLATFORMS": "cpu"}
        settings["no_proxy"] = "127.0.0.1"
        return subprocess.Popen(
            [self.python, "-I", WORKER],  # -I keeps PYTHONPATH and the current folder off the path
            cwd=self.folder,
            env=os.environ | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, task, **arguments):
        """Returns the worker's answer, which holds only `failure` if there is none."""
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([task, arguments]), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        if line.endswith("\n"):
            return json.loads(line)
        status = self.process.wait()
        self.close()
        self.process = self.start()
        return {"failure": f"the worker died with status {status}"}

    def require(self, task, **arguments):
        answer = self.ask(task, **arguments)
        if "failure" in answer:
            sys.exit(f"{self.python} failed at {task}: {answer['failure']}")
        return answer

    def origin(self):
        return "{package} (Python {python})".format(**self.require("origin"))

    def close(self):
        self.process.kill()
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        self.process.stdout.close()
        self.process.wait()
