"""Where Python handlers and hooks run: plain ones on pools of threads, `async` ones on a loop."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
import weakref
from collections.abc import Callable

from . import _deadlock, _native
from ._deadlock import Owner, Stalled
from ._function import Function
from ._metadata import forwarded

# Its `owner` has the functions that this thread runs.
_this_thread = threading.local()


def is_serving_here(owner: Owner) -> bool:
    """Whether this is one of the threads that run the plain functions of `owner`."""
    return getattr(_this_thread, "owner", None) is owner


class Dispatcher:
    """Runs `functions`. Its threads end when the native side has dropped the last of them."""

    def __init__(self, functions: list[Function], threads: int, owner: Owner) -> None:
        self._functions = functions
        self._threads = threads
        self._owner = owner
        self._handlers = _native.Jobs(False)
        self._hooks = self._handlers.for_hooks()
        self._async = _native.Jobs(True) if any(map(Function.is_async, functions)) else None
        self._tasks: dict[int, tuple[asyncio.Task[None], _native.Job]] = {}

    def queues(self) -> list[tuple[int | str, _native.Jobs]]:
        """Each function's role and queue, for the native side."""
        return [(it.role, self._queue_of(it)) for it in self._functions]

    def _queue_of(self, function: Function) -> _native.Jobs:
        if self._async and function.is_async():
            return self._async
        return self._hooks if isinstance(function.role, str) else self._handlers

    def start(self) -> None:
        used = [jobs for _, jobs in self.queues()]
        for jobs, name in (self._handlers, "coverb-handler"), (self._hooks, "coverb-hook"):
            for _ in range(self._threads if jobs in used else 0):
                threading.Thread(target=self._serve, args=[jobs], name=name, daemon=True).start()
        if self._async is None:
            return
        try:
            self._listen(self._async, asyncio.get_running_loop(), lambda: None)
        except RuntimeError:
            self._start_own_loop(self._async)

    def _start_own_loop(self, jobs: _native.Jobs) -> None:
        threading.Thread(
            target=lambda: asyncio.run(self._serve_on_own_loop(jobs)),
            name="coverb-loop",
            daemon=True,
        ).start()

    def _on_loop_closed(self, jobs: _native.Jobs, process: int) -> None:
        if process == os.getpid():
            del _deadlock.loops[self._stalled]
            while self._tasks:
                self._tasks.popitem()[1][1].fail("its event loop was closed")
            with contextlib.suppress(RuntimeError):  # The interpreter is ending.
                self._start_own_loop(jobs)

    def _stalled(self) -> list[Stalled]:
        waiting = self._async.waiting() if self._async else []
        return [
            Stalled(self._functions[job.function].role, job.conn(), self._owner)
            for job in (*waiting, *(job for _, job in self._tasks.values()))
            if not job.is_cancelled()
        ]

    def _serve(self, jobs: _native.Jobs) -> None:
        _this_thread.owner = self._owner
        while self._run(jobs.next()):
            pass

    def _run(self, job: _native.Job | None) -> bool:
        if job is not None and (request := job.start()) is not None:
            function = self._functions[job.function]
            forwarded.set(job.forwarded())
            try:
                function.reply(job, function.body(*function.arguments(job, request)))
            except BaseException as error:
                function.fail(job, error)
        return job is not None

    async def _serve_on_own_loop(self, jobs: _native.Jobs) -> None:
        closed = asyncio.Event()
        self._listen(jobs, asyncio.get_running_loop(), closed.set)
        await closed.wait()

    def _listen(
        self, jobs: _native.Jobs, loop: asyncio.AbstractEventLoop, on_close: Callable[[], None]
    ) -> None:
        def on_readable() -> None:
            taken, is_open = jobs.take()
            for job in taken:
                if (request := job.start()) is not None:
                    task = loop.create_task(self._run_async(job, request))
                    if not task.done():  # An eager task may have finished already.
                        self._tasks[job.key] = task, job
                elif running := self._tasks.pop(job.key, None):
                    running[0].cancel()
            if not is_open:
                watch.detach()
                del _deadlock.loops[self._stalled]
                loop.remove_reader(jobs.fileno())
                on_close()

        loop.add_reader(jobs.fileno(), on_readable)
        _deadlock.loops[self._stalled] = id(loop)
        # A loop tells nobody that it closes, but it drops its readers.
        watch = weakref.finalize(on_readable, self._on_loop_closed, jobs, os.getpid())
        watch.atexit = False

    async def _run_async(self, job: _native.Job, request: bytes) -> None:
        function = self._functions[job.function]
        forwarded.set(job.forwarded())
        try:
            function.reply(job, await function.body(*function.arguments(job, request)))
        except Exception as error:
            function.fail(job, error)
        except BaseException as error:
            # Nobody hears of it if the call was cancelled, or the coroutine's loop has closed.
            if not (isinstance(error, GeneratorExit) or job.is_cancelled()):
                function.fail(job, error)
            raise
        finally:
            self._tasks.pop(job.key, None)
