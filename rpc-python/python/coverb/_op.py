"""The one type of operation."""

from __future__ import annotations

import asyncio
import time
import warnings
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from . import _native, _wakeups
from ._errors import DeadlineExceeded, InvalidInput

T = TypeVar("T", covariant=True)

# Signal handlers run between slices of a wait.
_SLICE_SECONDS = 0.02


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

        After `timeout` seconds it raises `DeadlineExceeded`. Neither that nor Ctrl-C cancels the
        operation, whose own deadline is set by `Connection.with_timeout`.
        """
        self._attended = True
        if timeout is None:
            while not self._native.wait(_SLICE_SECONDS):
                pass
            return self._result()
        if not timeout >= 0:
            raise InvalidInput(f"timeout is {timeout}; it must be 0 or more seconds")
        end = time.monotonic() + timeout
        while not self._native.wait(min(end - time.monotonic(), _SLICE_SECONDS)):
            if time.monotonic() >= end:
                error = DeadlineExceeded(f"the operation has not ended after {timeout} s")
                error.may_have_run = True
                raise error
        return self._result()

    def __await__(self) -> Generator[Any, None, T]:
        """Like `wait`, under asyncio. Cancelling the task cancels the operation."""
        self._attended = True
        loop = asyncio.get_running_loop()
        wakeups, token = _wakeups.of_loop(loop), next(_wakeups.tokens)
        try:
            while True:
                ended, woken = self._native.poll(wakeups.native, token)
                if woken:
                    wakeups.resume(woken)
                if ended:
                    return self._result()
                if token in woken:
                    # This task polls the connection for all, once the others have run.
                    yield
                else:
                    future = wakeups.waiting[token] = loop.create_future()
                    yield from future
        except (asyncio.CancelledError, GeneratorExit):
            wakeups.waiting.pop(token, None)
            self._native.cancel()
            raise

    def done(self) -> bool:
        """Whether the operation has ended, so that `wait` would return at once."""
        self._attended = True
        return self._native.wait(0)

    def cancel(self) -> None:
        """Cancels the operation unless it has ended. `wait` then says whether it may have run."""
        self._attended = True
        self._native.cancel()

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
