"""Lists of scattered pieces."""

from __future__ import annotations

import contextlib
import operator
from array import array
from collections.abc import Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias

from . import _native
from ._errors import InvalidInput

MAX_PIECES = 1 << 20


class Array(Protocol):
    """A numpy array, a torch tensor or the like."""

    def __len__(self) -> int: ...
    def tolist(self) -> Any: ...


Integers: TypeAlias = Sequence[int] | Array


def _packed(name: str, numbers: Any) -> bytes:
    """Native 64-bit integers."""
    if not hasattr(numbers, "__len__") or isinstance(numbers, str | bytes | set | dict):
        raise TypeError(f"{name} must be a list or an array, not {type(numbers).__name__}")
    if getattr(numbers, "ndim", 1) != 1:
        raise InvalidInput(f"{name} has {numbers.ndim} dimensions; it must have one")
    if len(numbers) > MAX_PIECES:
        raise InvalidInput(f"{name} has {len(numbers)} pieces; a transfer has at most {MAX_PIECES}")
    with contextlib.suppress(TypeError, ValueError), memoryview(numbers) as view:
        if view.itemsize == 8 and view.format in ("l", "L", "q", "Q"):
            return view.tobytes()
    numbers = numbers.tolist() if hasattr(numbers, "tolist") else numbers
    if len(numbers) > 0 and isinstance(numbers[0], bool):
        raise TypeError(f"{name} must hold integers, and not a mask of bools")
    packed = array("q")
    try:
        packed.extend(iter(numbers))
    except TypeError:
        found = type(numbers[len(packed)]).__name__
        raise TypeError(f"piece {len(packed)}: {name} must hold integers, not {found}") from None
    except OverflowError:
        error = InvalidInput(f"piece {len(packed)}: {name} has a number past 63 bits")
        error.piece = len(packed)
        raise error from None
    return packed.tobytes()


class TransferList:
    """Up to 1,048,576 pieces, prepared once for any number of transfers.

    Piece `i` is at byte `local[i]` of the memory and byte `remote[i]` of the region. `length` is
    that of every piece, or has one for each. All are lists or integer arrays.
    """

    __slots__ = ("_native",)

    def __init__(self, local: Integers, remote: Integers, length: SupportsIndex | Integers) -> None:
        one: Any = length
        is_scalar = not hasattr(length, "__len__") or getattr(length, "ndim", 1) == 0
        self._native = _native.TransferList(
            _packed("local", local),
            _packed("remote", remote),
            _packed("length", [operator.index(one)] if is_scalar else length),
            1,
        )

    @classmethod
    def pages(cls, local: Integers, remote: Integers, page_bytes: SupportsIndex) -> TransferList:
        """A list that pairs the local and the remote page numbers, in order."""
        pages, size = cls.__new__(cls), operator.index(page_bytes)
        if not 0 <= size < 1 << 63:
            raise InvalidInput(f"page_bytes is {size}; it must be from 0 to {(1 << 63) - 1}")
        columns = _packed("local", local), _packed("remote", remote), _packed("length", [size])
        pages._native = _native.TransferList(*columns, size)
        return pages

    @property
    def nbytes(self) -> int:
        """The length of all pieces together."""
        return self._native.nbytes()

    def __len__(self) -> int:
        return len(self._native)


def list_of(pieces: TransferList) -> _native.TransferList:
    if not isinstance(pieces, TransferList):
        raise TypeError(f"pieces must be a TransferList, not {type(pieces).__name__}")
    return pieces._native
