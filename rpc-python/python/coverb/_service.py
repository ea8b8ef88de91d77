"""The handlers and hooks that servers and clients both have."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from . import _events, _native
from ._connection import Connection
from ._deadlock import Owner
from ._dispatch import Dispatcher
from ._errors import InvalidInput
from ._function import Function
from ._memory import RemoteRegion
from ._metadata import bytes_of

DisconnectHook = TypeVar("DisconnectHook", bound=Callable[[Connection, str], object])
ImmediateHook = TypeVar("ImmediateHook", bound=Callable[[Connection, int], object])

MAX_HANDLER_THREADS = 1024


class Call:
    """One call, as its handler sees it."""

    __slots__ = ("_job", "id", "request")

    def __init__(self, job: _native.Job, id: int, request: bytes) -> None:
        self._job = job
        self.id = id
        """The id that was called."""
        self.request = request
        """The request's bytes."""

    @property
    def conn(self) -> Connection:
        """The connection that the call came on."""
        return Connection(self._job.conn())

    @property
    def metadata(self) -> dict[str, bytes]:
        """The request's metadata, with its keys in lower case."""
        return self._job.metadata()

    def set_reply_metadata(self, key: str, value: str | bytes) -> None:
        """Sends a pair along with the reply, or with the failure."""
        self._job.set_reply_metadata(key, bytes_of("the value", value))

    @property
    def time_left(self) -> float | None:
        """The seconds until the caller's deadline, if it has one. Pass it to `with_timeout`."""
        return self._job.time_left()

    @property
    def cancelled(self) -> bool:
        """Whether the caller has cancelled the call, has gone, or is past its deadline."""
        return self._job.is_cancelled()

    @property
    def lent(self) -> list[RemoteRegion]:
        """What the caller lent with `call_lending`, to read or write through `conn`."""
        return list(map(RemoteRegion, self._job.lent()))


def _integer(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return operator.index(value)


def connect_hook(hook: Callable[[Connection], object]) -> Function:
    return Function("on_connect", hook, lambda job, _: (Connection(job.conn()),))


class Service:
    """Handlers and hooks, which are registered before the server listens or the client connects.

    A plain handler runs on one of `handler_threads` threads, and plain hooks have as many threads
    of their own. An `async def` runs on the event loop that is running at that `listen` or
    `connect`, or else on a loop of coverb's own.
    """

    def __init__(self, handler_threads: int) -> None:
        if not 1 <= _integer("handler_threads", handler_threads) <= MAX_HANDLER_THREADS:
            raise InvalidInput(
                f"handler_threads is {handler_threads}; it must be from 1 to {MAX_HANDLER_THREADS}"
            )
        _events.start()
        self._handler_threads = handler_threads
        self._functions: dict[int | str, Function] = {}
        self._owner = Owner()
        self._is_started = False

    def register_rpc_func(self, id: int, handler: Callable[[Call], object]) -> None:
        """Has `handler(call)` answer the calls to `id`, a 32-bit number.

        It returns the reply: bytes, any buffer, a `Memory`, or `None` for an empty one. If it
        raises a `Status` or `Unavailable`, so does the caller. Any other exception is logged here,
        and is a `HandlerError` there. An `async def` is cancelled when its call is.
        """
        id = _integer("id", id)
        if not 0 <= id < 1 << 32:
            raise InvalidInput(f"id is {id}; it must be from 0 to {(1 << 32) - 1}")
        self._add(Function(id, handler, lambda job, request: (Call(job, id, request),)))

    def on_write_imm(self, hook: ImmediateHook) -> ImmediateHook:
        """Runs `hook(conn, imm)` for each transfer with an `imm`, once its bytes are in place."""
        self._add(
            Function("on_write_imm", hook, lambda job, _: (Connection(job.conn()), job.immediate()))
        )
        return hook

    def on_disconnect(self, hook: DisconnectHook) -> DisconnectHook:
        """Runs `hook(conn, reason)` once for each admitted connection, when it has ended."""
        self._add(
            Function("on_disconnect", hook, lambda job, _: (Connection(job.conn()), job.reason()))
        )
        return hook

    def _add(self, function: Function) -> None:
        name = function.name
        if self._is_started:
            raise InvalidInput(f"{name} comes too late: register it before `listen` or `connect`")
        if function.role in self._functions:
            raise InvalidInput(f"{name} is registered twice")
        self._functions[function.role] = function

    def _start(self, build: Callable[[list[tuple[int | str, _native.Jobs]]], Any]) -> Any:
        """Has `build` make the native side from the queues, and starts to serve those."""
        dispatcher = Dispatcher(list(self._functions.values()), self._handler_threads, self._owner)
        built = build(dispatcher.queues())
        # From here on only the dispatcher's threads keep the functions, until those end.
        self._is_started = True
        self._functions.clear()
        dispatcher.start()
        return built
