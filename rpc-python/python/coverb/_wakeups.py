"""How an asyncio loop learns that an operation is worth polling again."""

import asyncio
import itertools
import weakref

from . import _native

tokens = itertools.count()


class Wakeups:
    """The awaits of one event loop, by token."""

    def __init__(self) -> None:
        self.native = _native.Wakeups()
        self.waiting: dict[int, asyncio.Future[None]] = {}

    def resume(self, woken: list[int]) -> None:
        for token in woken:
            future = self.waiting.pop(token, None)
            if future is not None and not future.done():
                future.set_result(None)

    def on_readable(self) -> None:
        self.resume(self.native.take())


# By the loop's id. Its reader keeps each of these, until it is closed.
_of_loop: weakref.WeakValueDictionary[int, Wakeups] = weakref.WeakValueDictionary()


def of_loop(loop: asyncio.AbstractEventLoop) -> Wakeups:
    wakeups = _of_loop.get(id(loop))
    if wakeups is None:
        wakeups = _of_loop[id(loop)] = Wakeups()
        loop.add_reader(wakeups.native.fileno(), wakeups.on_readable)
    return wakeups
