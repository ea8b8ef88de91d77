"""Where Python handlers and hooks run: plain ones on a pool of threads, `async` ones on a loop."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import os
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from . import _native
from ._errors import Status, Unavailable
from ._events import log
from ._memory import payload_of
from ._metadata import forwarded

# Its `jobs` is the queue that this thread serves.
_this_thread = threading.local()


class Function(NamedTuple):
    """A handler or a hook."""

    role: int | str
    """The RPC's id, or the hook's name."""
    body: Callable[..., Any]
    arguments: Callable[[_native.Job, bytes], tuple[Any, ...]]

    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.body, type(self.body).__call__)))

    def reply(self, job: _native.Job, reply: object) -> None:
        if type(reply) is bytes:
            job.reply(reply)
        elif inspect.iscoroutine(reply):
            reply.close()
            raise TypeError("a plain function returned a coroutine; register an `async def`")
        else:
            job.reply(b"" if reply is None or isinstance(self.role, str) else payload_of(reply))

    def fail(self, job: _native.Job, error: BaseException) -> None:
        if self.role not in ("on_disconnect", "on_write_imm"):
            if isinstance(error, Status):
                return job.refuse(error.code, error.message.encode(errors="replace").decode())
            # One that a nested call has raised does not say that this handler has done nothing.
            if isinstance(error, Unavailable) and "may_have_run" not in vars(error):
                return job.decline(str(error).encode(errors="replace").decode())
        # The error may quote a peer, so it is escaped. The frames are only this program's code.
        name = self.role if isinstance(self.role, str) else f"the handler of RPC {self.role}"
        frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        cause = traceback.format_exception_only(error)[-1].rstrip()
        log.error("%s raised %r\n%s", name, cause, frames)
        job.fail(type(error).__name__)


class Dispatcher:
    """Runs `functions`. Its threads end when the native side has dropped the last of them."""

    def __init__(self, functions: list[Function], threads: int) -> None:
        self._functions = functions
        self._threads = threads
        self._plain = _native.Jobs(False)
        self._async = _native.Jobs(True) if any(map(Function.is_async, functions)) else None
        self._tasks: dict[int, tuple[asyncio.Task[None], _native.Job]] = {}

    def queues(self) -> list[tuple[int | str, _native.Jobs]]:
        """Each function's role and queue, for the native side."""
        return [
            (it.role, self._async if self._async and it.is_async() else self._plain)
            for it in self._functions
        ]

    def start(self) -> None:
        if not all(map(Function.is_async, self._functions)):
            for _ in range(self._threads):
                threading.Thread(target=self._serve, name="coverb-handler", daemon=True).start()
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
            while self._tasks:
                self._tasks.popitem()[1][1].fail("its event loop was closed")
            with contextlib.suppress(RuntimeError):  # The interpreter is ending.
                self._start_own_loop(jobs)

    def is_serving_here(self) -> bool:
        """Whether this is one of the pool's threads."""
        return getattr(_this_thread, "jobs", None) is self._plain

    def _serve(self) -> None:
        _this_thread.jobs = self._plain
        while self._run(self._plain.next()):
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
                    self._tasks[job.key] = loop.create_task(self._run_async(job, request)), job
                elif running := self._tasks.pop(job.key, None):
                    running[0].cancel()
            if not is_open:
                watch.detach()
                loop.remove_reader(jobs.fileno())
                on_close()

        loop.add_reader(jobs.fileno(), on_readable)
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
            job.fail(type(error).__name__)
            raise
        finally:
            self._tasks.pop(job.key, None)
