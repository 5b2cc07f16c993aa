import fcntl
import os
import pty
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data import log
from tests.helpers import wait_until


def run(code, **options):
    code = "import os, threading, time\nfrom jaxlm_data import log\n" + code
    return subprocess.run([sys.executable, "-c", code], text=True, timeout=60, **options)


def test_opening_building_and_resuming_are_logged(said, tmp_path, monkeypatch):
    monkeypatch.setattr(log, "LONG", 600)
    np.save(tmp_path / "a.npy", np.arange(999) % 50)
    corpus = jd.Corpus(tmp_path / "a.npy", eos_id=0, cache=tmp_path / "c")
    batches = jd.Batches(jd.Examples(corpus, 64), 2)
    jd.Loader(batches, state=batches.state(3))
    for start in (f"Opening {tmp_path}/a.npy", f"Building {tmp_path}/c/doc", "Resuming at step 3"):
        assert any(line.startswith(start) and " took " in line for line in said("INFO"))
    assert not said("WARNING")


def test_a_wait_for_a_lock_is_repeated_until_it_ends(said, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(999) % 50)

    def count():
        return jd.Corpus(tmp_path / "a.npy", eos_id=0, cache=tmp_path).num_documents

    def waits():
        return [line for line in said("WARNING") if line.startswith("Waiting")]

    count()
    (lock,) = tmp_path.glob("documents-*.lock")
    shutil.rmtree(lock.with_suffix(""))
    with open(lock) as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        (waiter := threading.Thread(target=count)).start()
        wait_until(lambda: len(waits()) > 1)
    waiter.join()
    assert lock.stem in waits()[0] and any(" took " in line for line in waits())


def test_long_work_gives_its_count_and_no_secret(said):
    with log.progress("Reading https://me:pw@host/a.bin?sig=abc \x1b[2J", 4000, "row") as work:
        work.update(1000)
        wait_until(lambda: any("1,000 of 4,000 rows (25%)" in line for line in said("WARNING")))
    assert all(line.startswith("Reading https://host/a.bin \\x1b[2J") for line in said())


def test_quick_work_gets_few_lines_and_slow_work_always_one(said, monkeypatch):
    monkeypatch.setattr(log, "LONG", 600)
    for number in range(1000):
        with log.progress(f"Opening {number}") as work:
            work.began -= 2 * (number == 500)
    with log.progress("Resuming"):
        pass
    assert len(said()) == 1001 and len(said("INFO")) < 20
    assert {"Opening 500", "Resuming"} <= {line.split(" took")[0] for line in said("INFO")}


def test_only_a_block_that_stalls_is_reported_and_a_failing_report_stops_no_other(said):
    with log.watched(lambda: "Reading quick", 600):
        pass
    with log.watched(lambda: 1 / 0, 0), log.watched(lambda: "Reading a.h5", 0.02):
        wait_until(lambda: len(said("WARNING")) > 1)
    assert {line.split(":")[0] for line in said("WARNING")} == {"Reading a.h5"}


def test_an_error_that_is_kept_ends_the_reports_of_work_within(said):
    def pieces():
        with log.progress("Scanning"):
            yield

    with pytest.raises(KeyError), log.progress("Building"):
        next(suspended := pieces())
        raise KeyError
    with log.watched(lambda: "Later", 0.2):
        wait_until(lambda: any("Later" in line for line in said()))
    assert sum("Scanning" in line for line in said()) <= 1
    suspended.close()


def test_the_watchdog_ends_when_idle_and_before_a_fork_and_serves_the_child():
    code = """
with log.progress("Opening"): pass
while threading.active_count() > 1: time.sleep(0.01)
with log.progress("Opening"): pass
if not os.fork():
    reported = threading.Event()
    log.logger.addFilter(lambda record: reported.set() or True)
    with log.watched(lambda: "Reading in the child", 0): reported.wait()
    while threading.active_count() > 1: time.sleep(0.01)
    os._exit(0)
print(threading.active_count())
os.wait()
"""
    done = run(code, capture_output=True)
    assert done.stdout == "1\n"
    assert [line.split(":")[0] for line in done.stderr.splitlines()] == ["Reading in the child"]


def test_a_terminal_gets_a_bar_and_no_lines():
    ours, theirs = pty.openpty()
    code = """
import termios
termios.tcsetwinsize(2, (24, 80))
log.LONG, log._TICK = 0.2, 0.01
with log.progress("Building"), log.progress("Scanning", 4, "file") as work:
    time.sleep(0.4)
    work.update(2)
"""
    run(code, stderr=theirs, check=True)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert "Scanning:  50%" in shown and "so far" not in shown
