"""What can be a `Memory`, and how long it is kept."""

import gc
import mmap
import threading
import weakref
from typing import Any

import coverb
import numpy as np
import pytest
from support import ECHO, LOOPBACK, PATIENCE, READ_WRITE, connected


class OnlyDlpack:
    """An array without the buffer protocol."""

    def __init__(self, array: Any, device: int = 1) -> None:
        self.array, self.device = array, device

    def __dlpack__(self, **options: Any) -> object:
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device, 0


class OldDlpack(OnlyDlpack):
    def __dlpack__(self) -> object:
        return self.array.__dlpack__()


def test_a_peer_writes_into_the_object_itself(server: coverb.Server, address: str) -> None:
    arrays = [np.zeros((2, 2), np.float32) for _ in range(3)]
    plain, allocated = [bytearray(16), mmap.mmap(-1, 16)], coverb.Memory.alloc(16)
    sources = [arrays[0], OnlyDlpack(arrays[1]), OldDlpack(arrays[2]), *plain, allocated]
    with connected(server, address) as conn:
        for name, source in enumerate(sources):
            server.publish(name, coverb.Memory(source), READ_WRITE)
            region = conn.open_region(name).wait()
            assert (len(region), region.access) == (16, READ_WRITE)
            conn.write(b"0123456789abcdef", region).wait()
    assert [bytes(it) for it in (*arrays, *plain, allocated.view())] == [b"0123456789abcdef"] * 6


def test_torch_tensors_are_shared_and_cannot_be_freed(server: coverb.Server) -> None:
    torch = pytest.importorskip("torch")
    tensor = torch.zeros(4, 4, dtype=torch.bfloat16)
    server.publish("row", tensor[1], READ_WRITE)
    with connected(server, LOOPBACK) as conn:
        conn.write(torch.ones(4, dtype=torch.bfloat16), conn.open_region("row").wait()).wait()
        assert conn.call(ECHO, torch.tensor([1, 2], dtype=torch.uint8)).wait() == b"\1\2"
    assert tensor.sum(1).tolist() == [0, 4, 0, 0]
    assert len(coverb.TransferList(torch.arange(3), torch.arange(3), torch.tensor(1))) == 3
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(1 << 20)
    with pytest.raises(coverb.InvalidInput, match="strided"):
        coverb.Memory(torch.zeros(4, 4).T)
    with pytest.raises(coverb.InvalidInput, match="detach"):
        coverb.Memory(torch.zeros(4, requires_grad=True))


@pytest.mark.parametrize(
    ("source", "kind", "text"),
    [
        (np.zeros(8)[::2], coverb.InvalidInput, "strided"),
        (np.zeros((2, 3)).T, coverb.InvalidInput, "strided"),
        (OnlyDlpack(np.zeros(8)[::2]), coverb.InvalidInput, "strided"),
        (OnlyDlpack(np.zeros(8), device=2), coverb.InvalidInput, "on a GPU"),
        (np.array([None]), coverb.InvalidInput, "Python objects"),
        (np.zeros(1, [("a", "O")]), coverb.InvalidInput, "Python objects"),
        ([1, 2], TypeError, "list has neither the buffer protocol nor DLPack"),
    ],
)
def test_an_object_that_cannot_serve_says_why(
    source: object, kind: type[Exception], text: str
) -> None:
    with pytest.raises(kind, match=text):
        coverb.Memory(source)


def test_odd_shapes_have_their_size() -> None:
    sources = [b"", np.zeros((0, 3)), np.float64(1), np.zeros(2, [("Odd", "u1")])]
    sources += [OnlyDlpack(np.zeros(shape)) for shape in ((), (0, 2), (1, 3))]
    assert [len(coverb.Memory(it)) for it in sources] == [0, 0, 8, 2, 8, 0, 24]


def test_read_only_objects_are_only_read(server: coverb.Server, address: str) -> None:
    frozen = np.frombuffer(b"constant", np.uint8)
    server.publish("text", frozen, coverb.Access.READ)
    conn, copy = connected(server, address), bytearray(8)
    region = conn.open_region("text").wait()
    conn.read(copy, region).wait()
    assert copy == b"constant"
    for memory in map(coverb.Memory, (b"constant", frozen, OnlyDlpack(frozen))):
        assert memory.view().readonly
        with pytest.raises(coverb.BadAccess, match="read-only"):
            server.publish("other", memory, READ_WRITE)
        with pytest.raises(coverb.BadAccess, match="read-only"):
            conn.read(memory, region).wait()
        with pytest.raises(coverb.BadAccess, match="read-only"):
            conn.read_many(memory, [0], region, [0], 8).wait()


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDlpack])
def test_an_object_lives_as_long_as_a_peer_can_touch_it(
    server: coverb.Server, address: str, wrap: Any
) -> None:
    array, freed, copy = np.full(1 << 16, 7, np.uint8), threading.Event(), bytearray(4)
    weakref.finalize(array, freed.set)
    server.publish("page", wrap(array), READ_WRITE)
    del array
    gc.collect()
    with connected(server, address) as conn:
        conn.read(copy, conn.open_region("page").wait(), 60_000).wait()
        assert (copy, freed.is_set()) == (b"\7" * 4, False)
        server.withdraw("page").wait()
        assert freed.wait(PATIENCE)


def test_an_object_cannot_move_while_it_is_used_and_can_straight_after() -> None:
    growing, mapping = bytearray(8), mmap.mmap(-1, 8)
    view = memoryview(mapping)
    memory = coverb.Memory(growing)
    with coverb.Server() as server:
        server.publish("mapping", view, READ_WRITE)
        server.listen(LOOPBACK)
        view.release()
        for move in (growing.clear, mapping.close):
            with pytest.raises(BufferError):
                move()
    del memory
    growing.clear()
    mapping.close()


def test_a_view_keeps_allocated_memory() -> None:
    array = np.frombuffer(coverb.Memory.alloc(1 << 20)[4096:8192].view(), np.uint8)
    gc.collect()
    array += 1
    assert array.sum() == 4096
    with pytest.raises(coverb.BadAccess, match="out of bounds"):
        coverb.Memory.alloc(8)[:9]
