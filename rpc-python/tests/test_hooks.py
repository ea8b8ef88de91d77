"""What a hook's result means, and when hooks run."""

import queue
import threading
from collections.abc import Callable, Iterator

import coverb
import pytest
from support import ECHO, LOOPBACK, OTHER, PATIENCE, READ_WRITE, Gate, connected, eventually


def generator() -> Iterator[None]:
    yield


def returning(make: Callable[[], object], is_async: bool) -> Callable[..., object]:
    async def hook(*_: object) -> object:
        return make()

    return hook if is_async else lambda *_: make()


REFUSALS = [
    (lambda: False, "returned False", ""),
    (lambda: coverb.Status(403, "go away"), "go away", ""),
    (lambda: PermissionError("secret"), "connect hook failed", "secret"),
    (lambda: "false", "connect hook failed", "must return None, True or False, not str"),
    (lambda: 1, "connect hook failed", "not int"),
    (generator, "connect hook failed", "cannot be a generator"),
]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(("make", "told", "logged"), REFUSALS)
def test_a_connect_hook_refuses_with_any_other_result(
    server: coverb.Server,
    caplog: pytest.LogCaptureFixture,
    is_async: bool,
    make: Callable[[], object],
    told: str,
    logged: str,
) -> None:
    server.on_connect(returning(make, is_async))
    with pytest.raises(coverb.Refused, match=told):
        connected(server, LOOPBACK)
    assert logged in caplog.text


@pytest.mark.parametrize("result", [None, True])
def test_a_connect_hook_admits_with_none_or_true(server: coverb.Server, result: object) -> None:
    server.on_connect(lambda conn: result)
    assert connected(server, LOOPBACK).call(ECHO, b"in").wait() == b"in"


def test_a_channel_does_not_use_a_connection_that_its_hook_rejects(server: coverb.Server) -> None:
    server.listen(LOOPBACK)
    with coverb.Channel(server.address, on_connect=lambda conn: False) as channel:
        call = channel.call(ECHO)
        assert eventually(lambda: "returned False" in (channel.endpoints()[0].last_error or ""))
        assert not call.done()


def test_another_hook_that_has_not_done_its_work_is_logged(
    server: coverb.Server, caplog: pytest.LogCaptureFixture
) -> None:
    server.on_disconnect(lambda conn, reason: generator())
    connected(server, LOOPBACK).close().wait()
    assert eventually(lambda: "cannot be a generator" in caplog.text)


def test_a_busy_handler_delays_no_hook(address: str) -> None:
    gate, seen = Gate(), queue.Queue()
    with coverb.Server(handler_threads=1) as server:
        server.register_rpc_func(OTHER, gate)
        server.on_connect(lambda conn: seen.put("connect"))
        server.on_write_imm(lambda conn, imm: seen.put(imm))
        server.on_disconnect(lambda conn, reason: seen.put("disconnect"))
        server.publish(0, bytearray(1), READ_WRITE)
        busy = connected(server, address).call(OTHER)
        assert gate.entered.wait(PATIENCE)
        with coverb.connect(server.address) as conn:
            conn.write(b"x", conn.open_region(0).wait(), imm=5).wait()
        assert [seen.get(timeout=PATIENCE) for _ in range(4)] == ["connect"] * 2 + [5, "disconnect"]
        gate.opened.set()
        assert busy.wait() == b"through"


def test_a_call_starts_after_the_hook_of_an_earlier_immediate(address: str) -> None:
    opened, seen = threading.Event(), []
    with coverb.Server(handler_threads=1) as server:
        server.register_rpc_func(OTHER, lambda call: bytes(seen))
        server.on_write_imm(lambda conn, imm: (seen.append(imm), opened.wait(PATIENCE)))
        server.publish(0, bytearray(1), READ_WRITE)
        conn = connected(server, address)
        region = conn.open_region(0).wait()
        for imm in (1, 2):
            conn.write(b"x", region, imm=imm).wait()
        call = conn.call(OTHER)
        with pytest.raises(coverb.DeadlineExceeded):
            call.wait(0.1)
        opened.set()
        assert call.wait()[:1] == b"\1"
