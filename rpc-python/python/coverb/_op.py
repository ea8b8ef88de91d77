"""The one type of operation."""

from __future__ import annotations

import asyncio
import contextlib
import select
import sys
import time
import warnings
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from . import _native, _wakeups
from ._errors import DeadlineExceeded, Error, InvalidInput

T = TypeVar("T", covariant=True)

# At first a waiting thread polls the connection itself, and signal handlers run between slices of
# that. Then it leaves the connection to the background thread, and sleeps until it is woken.
_SLICE_SECONDS, _POLLING_SECONDS = 0.02, 0.2
_LONGEST_SLEEP_SECONDS = 86_400


class Op(Generic[T]):
    """An operation that has been submitted. Get its result with `wait` or `await`.

    Dropping it cancels it, with a `RuntimeWarning` if it was never waited for. To let it run on,
    call `detach`. Any number of threads and tasks may wait for it, and may do so again.
    """

    __slots__ = ("_attended", "_convert", "_native")

    def __init__(
        self,
        native: _native.Op,
        convert: Callable[[Any], T] | None = None,
        *,
        attended: bool = False,
    ) -> None:
        self._native = native
        self._convert = convert
        self._attended = attended

    def wait(self, timeout: float | None = None) -> T:
        """Waits without the GIL, and returns the result or raises the operation's `Error`.

        After `timeout` seconds it raises `DeadlineExceeded`, and the operation goes on; its own
        deadline is set by `Connection.with_timeout`. Ctrl-C cancels only a transfer.
        """
        self._attended = True
        if timeout is not None and not timeout >= 0:
            raise InvalidInput(f"timeout is {timeout}; it must be 0 or more seconds")
        try:
            ended = (timeout is None and self._native.wait(_SLICE_SECONDS)) or self._wait(timeout)
        except BaseException:
            self._interrupted()
            raise
        if not ended:
            error = DeadlineExceeded(f"the operation has not ended after {timeout} s, and goes on")
            error.may_have_run, error.has_stopped = True, False
            raise error
        return self._result()

    def _wait(self, timeout: float | None) -> bool:
        began = time.monotonic()
        end = began + (float("inf") if timeout is None else timeout)
        while not self._native.wait(min(end - time.monotonic(), _SLICE_SECONDS)):
            if (now := time.monotonic()) >= end:
                return False
            if now - began >= _POLLING_SECONDS:
                return self._sleep(end)
        return True

    def _sleep(self, end: float) -> bool:
        wakeups, token, poller = _native.Wakeups(), next(_wakeups.tokens), select.poll()
        poller.register(wakeups.fileno(), select.POLLIN)
        try:
            while True:
                ended, woken = self._poll(wakeups, token)
                if ended or (left := end - time.monotonic()) <= 0:
                    return ended
                if not woken:
                    poller.poll(1000 * min(left, _LONGEST_SLEEP_SECONDS))
                    wakeups.take()
        finally:
            # The operation wakes only whoever polled it last, so the other waiters look again.
            self._native.wait(0)

    def _poll(self, wakeups: _native.Wakeups, token: int) -> tuple[bool, list[int]]:
        return self._native.poll(wakeups, token)

    def _interrupted(self) -> None:
        """A signal's handler has raised an exception in `wait`."""

    def __await__(self) -> Generator[Any, None, T]:
        """Like `wait`, under asyncio. Cancelling the task cancels the operation."""
        self._attended = True
        loop = asyncio.get_running_loop()
        wakeups, token, cancellation = _wakeups.of_loop(loop), next(_wakeups.tokens), None
        while True:
            ended, woken = self._poll(wakeups.native, token)
            if woken:
                wakeups.resume(woken)
            if ended:
                if cancellation is not None:
                    raise cancellation
                return self._result()
            try:
                if token in woken:
                    # This task polls the connection for all, once the others have run.
                    yield
                else:
                    future = wakeups.waiting[token] = loop.create_future()
                    yield from future
            except (asyncio.CancelledError, GeneratorExit) as error:
                wakeups.waiting.pop(token, None)
                self._native.cancel()
                if cancellation or isinstance(error, GeneratorExit) or not isinstance(self, Read):
                    raise
                cancellation = error

    @property
    def metadata(self) -> dict[str, bytes]:
        """Once a call has ended, the metadata of its reply or failure."""
        return self._native.metadata()

    def done(self) -> bool:
        """Whether the operation has ended, so that `wait` would return at once."""
        self._attended = True
        return self._native.wait(0)

    def cancel(self) -> None:
        """Cancels the operation unless it has ended. `wait` then says whether it may have run."""
        self._attended = True
        self._native.cancel()

    def abort(self) -> Op[None]:
        """Cancels the operation, and ends once no byte of it can land at either end.

        That fails if the connection is lost before the peer has confirmed it, or for a call that
        may have started. A silent peer loses the connection after `silence_limit`.
        """
        self.cancel()
        return _Abort(self._native, attended=True)

    def detach(self) -> None:
        """Lets the operation run on with no result. A connection can have 4,096 of those.

        If a notification or a write fails later, `Connection.close` reports that.
        """
        self._attended = True
        self._native.detach()

    def _result(self) -> T:
        value: T = self._native.result()
        return value if self._convert is None else self._convert(value)

    def __del__(self) -> None:
        if not self._attended:
            warnings.warn(
                "a coverb operation was dropped, which cancels it; wait, await or detach it",
                RuntimeWarning,
                stacklevel=2,
            )


class _Abort(Op[None]):
    __slots__ = ()

    def _result(self) -> None:
        try:
            self._native.result()
        except Error as error:
            if not error.has_stopped:
                error.args = (f"the abort is not confirmed: {error}",)
                raise


class Write(Op[T]):
    """A transfer, which Ctrl-C cancels, since the program that catches it may reuse the memory."""

    __slots__ = ()

    def _interrupted(self) -> None:
        self._native.cancel()


class Read(Op[T]):
    """What lands in this program's memory. Whoever gives it up waits until nothing more can."""

    __slots__ = ()

    def _interrupted(self) -> None:
        self._native.cancel()
        self._wait(None)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            with contextlib.suppress(Error):  # It belongs to the parent of this forked process.
                self._interrupted()
        super().__del__()


class Reporting(Op[None]):
    """An operation whose waiter calls `report` with the bytes that are done, as that grows."""

    __slots__ = ("_report", "_reported")

    def __init__(self, native: _native.Op, report: Callable[[int], object]) -> None:
        super().__init__(native)
        self._report, self._reported = report, 0

    def _wait(self, timeout: float | None) -> bool:
        return self._sleep(time.monotonic() + (float("inf") if timeout is None else timeout))

    def _poll(self, wakeups: _native.Wakeups, token: int) -> tuple[bool, list[int]]:
        self._catch_up()
        return super()._poll(wakeups, token)

    def _result(self) -> None:
        self._catch_up()
        super()._result()

    def _catch_up(self) -> None:
        if (done := self._native.progress()) > self._reported:
            self._reported = done
            self._report(done)
