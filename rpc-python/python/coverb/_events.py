"""The thread that passes coverb's log on to `logging`, and lets go of finished memory."""

import atexit
import logging
import os
import threading

from . import _native

log = logging.getLogger("coverb")
_started = False


def start() -> None:
    """Starts the thread, once in each process. Importing coverb starts none."""
    global _started
    if not _started:
        _started = True
        threading.Thread(target=_run, name="coverb-events", daemon=True).start()


def _run() -> None:
    while True:
        _native.next_events()
        _native.release()
        _flush_log()


@atexit.register
def _flush_log() -> None:
    lines, dropped = _native.take_logs()
    for level, line in lines:
        log.log(level, "%s", line)
    if dropped:
        log.warning("%d lines of the log came too fast, and were dropped", dropped)


def _forget_thread() -> None:
    global _started
    _started = False


os.register_at_fork(after_in_child=_forget_thread)
