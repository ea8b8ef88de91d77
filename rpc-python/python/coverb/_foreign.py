"""The memory of other libraries' objects, by the buffer protocol or DLPack."""

import contextlib
import re
import sys
from typing import Any

from . import _native
from ._errors import InvalidInput

# DLPack's numbers for the CPU's memory, and for that which CUDA and ROCm have pinned.
_HOST_DEVICES = (1, 3, 11)


def native_memory(source: Any) -> _native.Memory:
    """The bytes of `source`, uncopied."""
    try:
        view = memoryview(source)
    except (TypeError, ValueError, BufferError) as fault:
        if hasattr(source, "__dlpack__"):
            return _of_dlpack(source)
        if isinstance(fault, TypeError):
            raise TypeError(
                f"{type(source).__name__} has neither the buffer protocol nor DLPack"
            ) from None
        raise InvalidInput(
            f"the {type(source).__name__} does not share its memory: {fault}"
        ) from fault
    with view:
        refuse_objects(view)
        if not view.c_contiguous:
            raise InvalidInput(
                f"the {type(source).__name__} is strided, with shape {view.shape} and strides "
                f"{view.strides}; pass a C-contiguous one, or its base with offsets"
            )
        return _native.Memory.of_buffer(view)


def refuse_objects(view: memoryview) -> None:
    # The names of a record's fields stand between colons.
    if "O" in view.format and "O" in re.sub(":[^:]*:", "", view.format):
        raise InvalidInput("the array holds references to Python objects, and not plain data")


def _of_dlpack(source: Any) -> _native.Memory:
    name = type(source).__name__
    try:
        device = source.__dlpack_device__()[0]
        if device not in _HOST_DEVICES:
            raise BufferError(
                f"it is on a GPU or another device (DLPack's type {int(device)}), "
                "and coverb takes only host memory"
            )
        try:
            capsule = source.__dlpack__(max_version=(1, 0), copy=False)
        except TypeError:
            capsule = source.__dlpack__()
    except (BufferError, RuntimeError, ValueError) as fault:
        raise InvalidInput(f"the {name} does not share its memory: {fault}") from fault
    memory = _native.Memory.of_dlpack(capsule)
    _forbid_resizing(source)
    return memory


def _forbid_resizing(source: Any) -> None:
    """torch's `resize_` frees even storage that DLPack has lent, but none that numpy has seen."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(source, torch.Tensor):
        with contextlib.suppress(RuntimeError):  # numpy is not installed
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(source.untyped_storage()).numpy()
