"""The `jaxlm_data` logger, and how long work and long waits show themselves.

On a pod, stderr is a file and logging is often left as it is, which shows only warnings. So work
that lasts is reported as a warning, again and again. The thread that does it may be stuck in a
system call, so the reports come from another, the watchdog. That runs only while there is something
to watch, since Python warns when a process with threads forks.
"""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, Self

from jaxlm_data.terminal import escape_controls
from jaxlm_data.urls import redact

if TYPE_CHECKING:
    from tqdm import tqdm

LONG = 10.0  # seconds after which work is first reported as a warning
_PACE = 30.0  # seconds between two reports of the same work
_TICK = 0.5  # seconds between the watchdog's rounds
_MOST_AT_ONCE = 5  # reports in a round. When a store is down, every thread waits for it.
_QUICK, _MOST_QUICK = 1.0, 10  # of work under these seconds, so many lines a minute for each verb


def _prepare(record: logging.LogRecord) -> bool:
    if record.levelno >= logging.WARNING:
        _clear_bars()
    record.msg, record.args = escape_controls(redact(record.getMessage())), ()
    return True


logger = logging.getLogger("jaxlm_data")
logger.addFilter(_prepare)


class watched:
    """A block that is reported as a warning once it has lasted `after` seconds, and then regularly.

    It logs nothing else, and costs about a microsecond.

    Args:
        describe: Returns such as "Reading a.h5". It is called only for a report, on another thread.
    """

    __slots__ = ("__weakref__", "_describe", "_due", "began")

    def __init__(self, describe: Callable[[], str], after: float) -> None:
        self._describe, self.began = describe, time.monotonic()
        self._due = self.began + after

    def __enter__(self) -> Self:
        # It is weak, so that a Ctrl-C which keeps `__exit__` from running leaves no watch behind.
        _watches.add(weakref.ref(self, _watches.discard))
        if _watchdog.thread is None:
            _watchdog.start()
        return self

    def __exit__(self, *error: object) -> None:
        _watches.discard(weakref.ref(self))

    def _report(self) -> None:
        logger.warning("%s: %.0f s so far", self._describe(), time.monotonic() - self.began)


class progress(watched):
    """A piece of work, which is logged with its time when it ends, and is watched until then.

    Work that is counted shows as a bar instead, if stderr is a terminal.

    Args:
        label: Such as "Opening a.h5", with the verb first. None shows nothing, for work that is
            part of what another counts.
        total: What the calls of `update` will add up to, or 0 if that is not known.
        unit: What `update` counts, in the singular. Without one, only the time is shown.
        leave: Whether the bar stays on the terminal afterwards.
    """

    def __init__(
        self, label: str | None, total: int = 0, unit: str = "", *, leave: bool = True
    ) -> None:
        super().__init__(str, LONG)
        self.label, self._total, self._unit, self._leave = label, total, unit, leave
        self._thread, self._has_warned, self.done = threading.get_ident(), False, 0
        self._bar: tqdm[NoReturn] | None = None

    def __enter__(self) -> Self:
        if self.label is None:
            return self
        if self._unit and _is_terminal():
            self._bar = _open_bar(self.label, self._total, self._unit, self._leave)
        return super().__enter__()

    def update(self, count: int = 1) -> None:
        self.done += count
        if self._bar is not None:
            self._bar.update(count)

    def __exit__(self, *error: object) -> None:
        self._close()
        seconds = time.monotonic() - self.began
        if error[0] is None and self.label is not None:
            level = logging.WARNING if self._has_warned else _level_for(self.label, seconds)
            logger.log(level, "%s took %.2f s", self.label, seconds)
        elif error[0] not in (None, GeneratorExit):
            # A traceback that is kept, as in a notebook, keeps the generators within from ending.
            for inner in _all_work():
                if inner._thread == self._thread and inner.began > self.began:
                    inner._close()

    def _close(self) -> None:
        _watches.discard(weakref.ref(self))
        if self._bar is not None:
            self._bar.close()

    def _report(self) -> None:
        """A bar also speaks for the work that it is a part of."""
        if self._bar is not None:
            self._bar.refresh()
        elif not any(work._bar is not None and work.began > self.began for work in _all_work()):
            self._has_warned, seconds = True, time.monotonic() - self.began
            logger.warning("%s: %s%.0f s so far", self.label, self._count(), seconds)

    def _count(self) -> str:
        if not self._unit:
            return ""
        if not self._total:
            return f"{self.done:,} {self._unit}s in "
        return f"{self.done:,} of {self._total:,} {self._unit}s ({self.done / self._total:.0%}) in "


def _all_watches() -> list[watched]:
    return [each for ref in _watches.copy() if (each := ref())]


def _all_work() -> list[progress]:
    return [each for each in _all_watches() if isinstance(each, progress)]


def _clear_bars() -> None:
    """Makes room for a line. Each bar is drawn again when it next moves."""
    for work in _all_work():
        if work._bar is not None:
            work._bar.clear()


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # it is absent, or closed
        return False


def _open_bar(label: str, total: int, unit: str, leave: bool) -> tqdm[NoReturn]:
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # tqdm's monitor thread would outlive the bar

    label, unit = escape_controls(redact(label)), "B" if unit == "byte" else unit
    return Bar(desc=label, total=total, unit=unit, unit_scale=total > 9999, leave=leave, delay=0.3)


_quick_lines: dict[str, collections.deque[float]] = {}  # the times of each verb's latest


def _level_for(label: str, seconds: float) -> int:
    """A thousand sources that open at once are not worth a thousand lines."""
    if seconds >= _QUICK or not logger.isEnabledFor(logging.INFO):
        return logging.INFO
    times = _quick_lines.setdefault(label.partition(" ")[0], collections.deque(maxlen=_MOST_QUICK))
    if len(times) == _MOST_QUICK and time.monotonic() - times[0] < 60:
        return logging.DEBUG
    times.append(time.monotonic())
    return logging.INFO


class _Watchdog:
    def __init__(self) -> None:
        self.thread: threading.Thread | None = None
        self._starting, self._wake = threading.RLock(), threading.Event()

    def start(self) -> None:
        # No thread can start while Python exits, and the work matters more than its reports.
        with self._starting, contextlib.suppress(RuntimeError):
            if self.thread is None:
                thread = threading.Thread(target=self._run, name="jaxlm_data.log", daemon=True)
                thread.start()
                self.thread = thread

    def _run(self) -> None:
        while True:
            self._wake.wait(_TICK)
            self._wake.clear()
            _report_what_is_due()
            with self._starting:
                # A watch adds itself and then looks at `thread`, so one of us sees the other.
                self.thread = None
                if not _watches:
                    return
                self.thread = threading.current_thread()

    def end_if_idle(self) -> None:
        if (thread := self.thread) and not _watches and thread is not threading.current_thread():
            self._wake.set()
            thread.join(_TICK)


def _report_what_is_due() -> None:
    now = time.monotonic()
    due = sorted((each for each in _all_watches() if each._due <= now), key=lambda w: w.began)
    for watch in due:
        watch._due = (round(now / _PACE) + 1) * _PACE  # so that all repeat in the same round
    for watch in due[:_MOST_AT_ONCE]:
        try:
            watch._report()
        except Exception:  # what it describes may be changing
            logger.debug("A report of progress failed.", exc_info=True)
    if len(due) > _MOST_AT_ONCE:
        logger.warning("%d more reads or tasks are also taking long", len(due) - _MOST_AT_ONCE)


def end_idle_watchdog() -> None:
    _watchdog.end_if_idle()


def _forget_parent() -> None:
    global _watchdog
    _watches.clear()
    _watchdog = _Watchdog()


_watches: set[weakref.ref[watched]] = set()
_watchdog = _Watchdog()
os.register_at_fork(before=end_idle_watchdog, after_in_child=_forget_parent)
