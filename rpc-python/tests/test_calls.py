"""Calls, handlers, deadlines and errors."""

import asyncio
import logging
import pickle
import queue
import random
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import coverb
import numpy as np
import pytest
from coverb import _settings
from support import ECHO, LOOPBACK, OTHER, PATIENCE, READ_WRITE, Gate, connected


def test_messages_of_every_size_and_form_come_back(server: coverb.Server, address: str) -> None:
    with connected(server, address) as conn:
        assert conn.transport == address.split(":")[0]
        for size in (0, 32, 9000, 300_000):
            message = random.Random(size).randbytes(size)
            for form in (bytes, bytearray, memoryview, coverb.Memory):
                assert conn.call(ECHO, form(message)).wait() == message
        assert conn.call(ECHO, np.arange(6, dtype=np.uint8)[::2]).wait() == b"\0\2\4"


def test_threads_share_a_connection(server: coverb.Server, address: str) -> None:
    requests = [b"%d" % number for number in range(200)]
    with connected(server, address) as conn, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda it: conn.call(ECHO, it).wait(), requests)) == requests


def test_one_handler_thread_runs_notifications_in_order(address: str) -> None:
    seen: list[bytes] = []
    with coverb.Server(handler_threads=1) as server:
        server.register_rpc_func(OTHER, lambda call: seen.append(call.request))
        with connected(server, address) as conn:
            for number in range(100):
                conn.notify(OTHER, bytes([number])).detach()
            assert conn.call(OTHER, b"last").wait() == b""
    assert seen == [*(bytes([number]) for number in range(100)), b"last"]


def test_a_blocked_handler_holds_up_nothing_else(server: coverb.Server, address: str) -> None:
    gate = Gate()
    server.register_rpc_func(OTHER, gate)
    server.publish("page", bytearray(8), READ_WRITE)
    with connected(server, address) as conn:
        blocked = conn.call(OTHER)
        assert gate.entered.wait(PATIENCE)
        assert conn.call(ECHO, b"past").wait() == b"past"
        conn.write(b"12345678", conn.open_region("page").wait()).wait()
        assert not blocked.done()
        gate.opened.set()
        assert blocked.wait() == b"through"


def test_a_deadline_reaches_both_ends(server: coverb.Server, address: str) -> None:
    gate = Gate()
    server.register_rpc_func(OTHER, gate)
    with connected(server, address) as conn:
        with pytest.raises(TimeoutError) as caught:
            conn.with_timeout(0.3).call(OTHER).wait()
        assert isinstance(caught.value, coverb.DeadlineExceeded)
        assert caught.value.may_have_run
        assert gate.entered.wait(PATIENCE)
        assert 0 <= gate.call.time_left < 0.3
        gate.opened.set()


def test_a_wait_that_times_out_leaves_the_call_running(server: coverb.Server) -> None:
    gate = Gate()
    server.register_rpc_func(OTHER, gate)
    call = connected(server, LOOPBACK).with_timeout(None).call(OTHER)
    with pytest.raises(coverb.DeadlineExceeded):
        call.wait(0.03)
    gate.opened.set()
    assert call.wait() == call.wait() == b"through"
    assert gate.call.time_left is None


def test_another_thread_can_cancel_a_wait(server: coverb.Server, address: str) -> None:
    gate = Gate()
    server.register_rpc_func(OTHER, gate)
    with connected(server, address) as conn, ThreadPoolExecutor(2) as pool:
        call = conn.call(OTHER)
        waits = [pool.submit(call.wait) for _ in range(2)]
        assert gate.entered.wait(PATIENCE)
        assert not gate.call.cancelled
        call.cancel()
        assert [type(wait.exception()) for wait in waits] == [coverb.Cancelled] * 2
        conn.call(ECHO).wait()
        conn.call(ECHO).wait()
        assert gate.call.cancelled
        gate.opened.set()


def test_calls_that_are_cancelled_in_the_queue_never_run() -> None:
    gate, seen = Gate(), []
    with coverb.Server(handler_threads=1) as server:
        server.register_rpc_func(OTHER, gate)
        server.register_rpc_func(ECHO, lambda call: seen.append(call.request))
        server.publish("mark", b"", coverb.Access.READ)
        conn = connected(server, LOOPBACK)
        blocked = conn.call(OTHER)
        for _ in range(3):
            queued = [conn.call(ECHO, b"stale") for _ in range(500)]
            conn.open_region("mark").wait()
            for call in queued:
                call.cancel()
        while server.stats()["threads"][0]["live_handlers"] > 1:
            conn.open_region("mark").wait()
        gate.opened.set()
        assert (blocked.wait(), conn.call(ECHO, b"fresh").wait()) == (b"through", b"")
    assert seen == [b"fresh"]


def test_calls_past_max_handlers_are_turned_away() -> None:
    gate = Gate()
    with coverb.Server(max_handlers=1) as server:
        server.register_rpc_func(OTHER, gate)
        conn = connected(server, LOOPBACK)
        first = conn.call(OTHER)
        with pytest.raises(coverb.Overloaded) as caught:
            conn.call(OTHER).wait()
        gate.opened.set()
        assert (first.wait(), caught.value.may_have_run) == (b"through", False)


def test_a_status_reaches_the_caller(server: coverb.Server, address: str) -> None:
    def refuse(call: coverb.Call) -> None:
        raise coverb.Status(404, "no such\npage")

    server.register_rpc_func(OTHER, refuse)
    with connected(server, address) as conn, pytest.raises(coverb.Status) as caught:
        conn.call(OTHER).wait()
    for status in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (status.code, status.message, status.may_have_run) == (404, "no such\npage", True)
        assert str(status) == r"status 404: no such\npage"


@pytest.mark.parametrize("kind", [ValueError, SystemExit])
def test_an_exception_fails_the_call_and_is_logged_as_text(
    server: coverb.Server, kind: type[BaseException], caplog: pytest.LogCaptureFixture
) -> None:
    def explode(call: coverb.Call) -> None:
        raise kind(call.request.decode())

    server.register_rpc_func(OTHER, explode)
    conn = connected(server, LOOPBACK)
    with pytest.raises(coverb.HandlerError) as caught:
        conn.call(OTHER, b"secret\nforged").wait()
    assert caught.value.may_have_run
    assert "secret" not in str(caught.value)
    assert r"secret\nforged" in caplog.text
    assert "in explode" in caplog.text
    assert conn.call(ECHO, b"alive").wait() == b"alive"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="groups and notes came with Python 3.11")
def test_the_log_has_every_cause_of_an_exception(
    server: coverb.Server, caplog: pytest.LogCaptureFixture
) -> None:
    async def shard() -> None:
        try:
            raise OSError("bad\nsector".upper())
        except OSError as cause:
            error = KeyError("lookup".upper())
            error.add_note("layer\nthree".upper())
            raise error from cause

    async def fan_out(call: coverb.Call) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(shard())

    async def cancel_itself(call: coverb.Call) -> None:
        raise asyncio.CancelledError("inner".upper())

    server.register_rpc_func(3, fan_out)
    server.register_rpc_func(4, cancel_itself)
    conn = connected(server, LOOPBACK)
    for id in (3, 4):
        with pytest.raises(coverb.HandlerError):
            conn.call(id).wait()
    for part in (r"BAD\nSECTOR", "LOOKUP", r"LAYER\nTHREE", "in shard", "INNER"):
        assert part in caplog.text


def test_a_reply_of_the_wrong_type_names_it(
    server: coverb.Server, caplog: pytest.LogCaptureFixture
) -> None:
    server.register_rpc_func(OTHER, lambda call: "text")
    with pytest.raises(coverb.HandlerError):
        connected(server, LOOPBACK).call(OTHER).wait()
    assert "not str" in caplog.text


def test_errors_say_that_nothing_ran(server: coverb.Server, address: str) -> None:
    conn = connected(server, address, max_message_size=1024)
    failing = {
        coverb.UnknownRpc: conn.call(99),
        coverb.TooLarge: conn.call(ECHO, bytes(2000)),
        coverb.NotFound: conn.open_region("none"),
    }
    for kind, op in failing.items():
        with pytest.raises(kind) as caught:
            op.wait()
        assert not caught.value.may_have_run
    conn.close().wait()
    with pytest.raises(ConnectionError, match="closed by this side") as closed:
        conn.call(ECHO).wait()
    copy = pickle.loads(pickle.dumps(closed.value))
    assert (type(copy), str(copy), copy.may_have_run) == (coverb.Closed, str(closed.value), False)


def test_connecting_and_listening_fail_by_kind(server: coverb.Server) -> None:
    server.listen(LOOPBACK)
    with pytest.raises(coverb.AddressInUse):
        coverb.Server().listen(server.address)
    server.shutdown()
    with pytest.raises(coverb.Unreachable):
        coverb.connect(server.address)
    with pytest.raises(ValueError, match="ftp"):
        coverb.connect("ftp://127.0.0.1:1")


@pytest.mark.parametrize(
    ("settings", "kind", "text"),
    [
        ({"timeuot": 1}, TypeError, "no setting .timeuot"),
        ({"timeout": float("nan")}, coverb.InvalidInput, "timeout is NaN"),
        ({"timeout": "1"}, TypeError, "timeout must be a number of seconds, not str"),
        ({"retry_count": -1}, coverb.InvalidInput, "retry_count is -1"),
        ({"retry_count": 8}, coverb.InvalidInput, "retry_count is 8; it must be from 0 to 7"),
        ({"poll_mode": "busy"}, coverb.InvalidInput, "adaptive, spin or sleep"),
        ({"timeout": False}, TypeError, "timeout must be a number of seconds, not bool"),
        ({"max_handlers": True}, TypeError, "max_handlers must be an integer, not bool"),
        ({"allow_other_users": "false"}, TypeError, "allow_other_users must be a bool, not str"),
        ({"forward_metadata": "tenant"}, TypeError, "forward_metadata must be a list of str"),
        ({"pin_to": b"0"}, TypeError, "pin_to must be a list of core numbers, not bytes"),
        ({"pin_to": [False]}, TypeError, "a core in pin_to must be an integer, not bool"),
        ({"handler_threads": "8"}, TypeError, "handler_threads must be an integer, not str"),
        ({"handler_threads": 0}, coverb.InvalidInput, "from 1 to 1024"),
    ],
)
def test_a_bad_setting_is_named(settings: dict[str, Any], kind: type[Exception], text: str) -> None:
    with pytest.raises(kind, match=text):
        coverb.Client(**settings)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (coverb.Server, _settings.ServerSettings),
        (coverb.Client, _settings.ClientSettings),
        (lambda **it: coverb.Channel("shm://unused", **it), _settings.ChannelSettings),
    ],
)
def test_every_setting_refuses_another_type(make: Any, settings: Any) -> None:
    for name, kind in settings.__annotations__.items():
        for wrong in (object(), 1 if kind is bool else True):
            with pytest.raises(TypeError, match=f"{name} must be"):
                make(**{name: wrong})


def test_misuse_is_named(server: coverb.Server) -> None:
    with pytest.raises(coverb.InvalidInput, match="RPC 2 is registered twice"):
        server.register_rpc_func(ECHO, print)
    conn = connected(server, LOOPBACK)
    with pytest.raises(coverb.InvalidInput, match="too late"):
        server.register_rpc_func(OTHER, print)
    with pytest.raises(coverb.InvalidInput, match="id is 4294967296"):
        conn.call(1 << 32)
    with pytest.raises(TypeError, match="not str"):
        conn.call(ECHO, "text")
    with pytest.warns(RuntimeWarning, match="dropped, which cancels it"):
        conn.call(ECHO)


def test_hooks_admit_keep_context_and_see_the_end(server: coverb.Server, address: str) -> None:
    ended: queue.Queue[tuple[bytes, str]] = queue.Queue()

    @server.on_connect
    def admit(conn: coverb.Connection) -> None:
        if conn.credential != b"ann":
            raise coverb.Status(403, "who are you?")
        conn.context["user"] = conn.credential

    server.on_disconnect(lambda conn, reason: ended.put((conn.context["user"], reason)))
    server.register_rpc_func(OTHER, lambda call: call.conn.context["user"])
    with connected(server, address, credential=b"ann") as conn:
        assert conn.call(OTHER).wait() == b"ann"
        assert [it.shared_id for it in server.connections()] == [conn.shared_id]
        with pytest.raises(coverb.Refused, match="who are you"):
            coverb.connect(server.address, credential=b"bob")
    assert ended.get(timeout=PATIENCE) == (b"ann", "closed by the peer")


def test_a_server_calls_its_client(server: coverb.Server, address: str) -> None:
    server.register_rpc_func(OTHER, lambda call: call.conn.call(1, call.request).wait())
    server.listen(address)
    client = coverb.Client()
    client.register_rpc_func(1, lambda call: call.request.upper())
    conn = client.connect(server.address).wait()
    del client
    assert conn.call(OTHER, b"back").wait() == b"BACK"


def test_a_handler_can_shut_its_server_down(server: coverb.Server, address: str) -> None:
    server.register_rpc_func(OTHER, lambda call: server.shutdown())
    conn = connected(server, address)
    assert conn.call(OTHER).wait() == b""
    server.stopped().wait()
    assert conn.closed().wait() == "the server shut down"


def test_a_handler_learns_that_a_shutdown_has_begun() -> None:
    waiting = threading.Event()

    def subscribe(call: coverb.Call) -> bytes:
        before = call.conn.is_shutting_down
        waiting.set()
        call.conn.shutting_down().wait()
        return bytes([before, call.conn.is_shutting_down])

    with coverb.Server(drain_timeout=600) as server:
        server.register_rpc_func(OTHER, subscribe)
        call = connected(server, LOOPBACK).call(OTHER)
        assert waiting.wait(PATIENCE)
    assert call.wait() == b"\0\1"


def test_a_client_can_be_dropped_while_its_hooks_are_due(server: coverb.Server) -> None:
    ended: queue.Queue[str] = queue.Queue()
    server.listen(LOOPBACK)
    for _ in range(20):
        client = coverb.Client(handler_threads=1)
        client.on_disconnect(lambda conn, reason: ended.put(reason))
        conn = client.connect(server.address).wait()
        conn.close()
        del conn, client
        assert ended.get(timeout=PATIENCE) == "closed by this side"


def test_a_long_wait_sleeps_and_can_be_cancelled(server: coverb.Server) -> None:
    conn = connected(server, LOOPBACK)
    closed = conn.closed()

    def sleeps_in(seconds: float) -> int:
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        with pytest.raises(coverb.DeadlineExceeded):
            closed.wait(seconds)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before

    with ThreadPoolExecutor(1) as pool:
        # Slices of 20 ms all the way would be 100.
        assert sleeps_in(2) < 40
        waiter = pool.submit(closed.wait)
        sleeps_in(0.4)
        closed.cancel()
        assert isinstance(waiter.exception(PATIENCE), coverb.Cancelled)


def test_a_dropped_server_stops_and_its_threads_end() -> None:
    before = set(threading.enumerate())
    server = coverb.Server()
    server.register_rpc_func(ECHO, lambda call: None)
    server.on_disconnect(lambda conn, reason: None)
    conn = connected(server, LOOPBACK)
    threads = [it for it in set(threading.enumerate()) - before if it.name == "coverb-handler"]
    del server
    assert conn.closed().wait() == "the server shut down"
    for thread in threads:
        thread.join(PATIENCE)
    assert [thread.is_alive() for thread in threads] == [False] * 8


def test_counters_count_python_handlers(address: str) -> None:
    with coverb.Server(serve_stats=True) as server:
        server.register_rpc_func(OTHER, lambda call: bytes(1 // len(call.request)))
        server.listen(address)
        client = coverb.Client(name="front")
        conn = client.connect(server.address).wait()
        conn.call(OTHER, b"x").wait()
        with pytest.raises(coverb.HandlerError):
            conn.call(OTHER).wait()
        for stats in (server.stats(), conn.server_stats().wait()):
            assert [(it["calls"], it["errors"]) for it in stats["rpcs"] if it["id"] == OTHER] == [
                (2, 1)
            ]
        assert conn.stats()["bytes_sent"] > 0
        assert (client.stats()["name"], len(client.stats()["connections"])) == ("front", 1)


def test_the_native_log_goes_to_logging(
    server: coverb.Server, caplog: pytest.LogCaptureFixture
) -> None:
    logged = threading.Event()

    def note(record: logging.LogRecord) -> bool:
        if "no handler for RPC 99" in record.getMessage() and record.levelno == logging.WARNING:
            logged.set()
        return True

    caplog.handler.addFilter(note)
    with pytest.raises(coverb.UnknownRpc):
        connected(server, LOOPBACK).notify(99).wait()
    assert logged.wait(PATIENCE)
    caplog.handler.removeFilter(note)
