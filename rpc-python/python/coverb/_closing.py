"""`with` and `async with`, for whatever has a `close` that returns an operation."""

from __future__ import annotations

import abc
from typing import TypeVar

from ._op import Op

Self = TypeVar("Self")


class Closing(abc.ABC):
    __slots__ = ()

    @abc.abstractmethod
    def close(self) -> Op[None]: ...

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        closing = self.close()
        # An exception is neither held up by a slow peer, nor hidden by a second one.
        if kind is None:
            closing.wait()

    async def __aenter__(self: Self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        closing = self.close()
        if kind is None:
            await closing
