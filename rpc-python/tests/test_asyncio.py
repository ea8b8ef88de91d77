"""Awaiting operations, and `async` handlers."""

import asyncio
import gc
import os
import sys
import threading
import time
from typing import Any

import coverb
import pytest
from support import ECHO, LOOPBACK, OTHER, PATIENCE, READ_WRITE, Gate, connected


def test_every_kind_of_operation_can_be_awaited(server: coverb.Server, address: str) -> None:
    server.publish("page", bytearray(8), READ_WRITE | coverb.Access.ATOMIC)
    server.listen(address)

    async def main() -> None:
        async with server, await coverb.Client().connect(server.address) as conn:
            page, copy = await conn.open_region("page"), bytearray(8)
            await conn.write_many(b"\5", [0], page, [0], 1)
            assert await conn.fetch_add(page, 0, 1) == 5
            await conn.read(copy, page)
            await conn.notify(ECHO)
            await server.withdraw("page")
            assert await conn.call(ECHO, copy) == b"\6" + bytes(7)
        assert await conn.closed() == "closed by this side"

    asyncio.run(main())


def test_many_tasks_each_get_their_own_replies(server: coverb.Server, address: str) -> None:
    conn = connected(server, address)

    async def task(number: int) -> list[bytes]:
        return [await conn.call(ECHO, bytes([number, turn])) for turn in range(5)]

    async def main() -> list[list[bytes]]:
        return await asyncio.gather(*map(task, range(64)))

    assert asyncio.run(main()) == [[bytes([it, turn]) for turn in range(5)] for it in range(64)]


def test_an_async_handler_runs_on_the_loop_that_listens(address: str) -> None:
    async def main() -> None:
        inbox: asyncio.Queue[bytes] = asyncio.Queue()

        async def take(call: coverb.Call) -> bytes:
            assert threading.current_thread() is threading.main_thread()
            return await inbox.get()

        async def put(call: coverb.Call) -> None:
            await inbox.put(call.request)

        async with coverb.Server() as server:
            server.register_rpc_func(1, take)
            server.register_rpc_func(2, put)
            server.listen(address)
            conn = await coverb.Client().connect(server.address)
            assert await asyncio.gather(conn.call(1), conn.call(2, b"mail")) == [b"mail", b""]

    asyncio.run(main())


def test_async_handlers_and_hooks_work_without_a_loop(server: coverb.Server) -> None:
    @server.on_connect
    async def greet(conn: coverb.Connection) -> None:
        conn.context["code"] = 418

    async def refuse(call: coverb.Call) -> None:
        raise coverb.Status(call.conn.context["code"]) if call.request else KeyError("oops")

    server.register_rpc_func(OTHER, refuse)
    conn = connected(server, LOOPBACK)
    with pytest.raises(coverb.Status, match="418"):
        conn.call(OTHER, b"tea").wait()
    with pytest.raises(coverb.HandlerError):
        conn.call(OTHER).wait()


@pytest.mark.parametrize("ending", ["cancel", "deadline", "close"])
def test_the_handler_is_cancelled_with_its_call(address: str, ending: str) -> None:
    async def main() -> None:
        started, cancelled = asyncio.Event(), asyncio.Event()

        async def forever(call: coverb.Call) -> None:
            started.set()
            try:
                await asyncio.Future()
            except asyncio.CancelledError:
                cancelled.set()
                raise

        async with coverb.Server() as server:
            server.register_rpc_func(OTHER, forever)
            server.listen(address)
            conn = await coverb.Client().connect(server.address)
            timeout = 0.5 if ending == "deadline" else None
            task = asyncio.ensure_future(conn.with_timeout(timeout).call(OTHER))
            await started.wait()
            if ending == "cancel":
                task.cancel()
            elif ending == "close":
                conn.close()
            kinds = {
                "cancel": asyncio.CancelledError,
                "deadline": TimeoutError,
                "close": ConnectionError,
            }
            with pytest.raises(kinds[ending]):
                await task
            await asyncio.wait_for(cancelled.wait(), PATIENCE)

    asyncio.run(main())


def test_tasks_and_threads_wait_for_one_operation(server: coverb.Server) -> None:
    gate = Gate()
    server.register_rpc_func(OTHER, gate)
    call = connected(server, LOOPBACK).call(OTHER)

    async def wait() -> bytes:
        return await call

    async def main() -> list[bytes]:
        waits = asyncio.gather(wait(), wait(), asyncio.to_thread(call.wait), wait())
        await asyncio.to_thread(gate.entered.wait, PATIENCE)
        gate.opened.set()
        return await waits

    assert asyncio.run(main()) == [b"through"] * 4


def test_a_closed_loop_leaves_no_descriptor(server: coverb.Server) -> None:
    conn = connected(server, LOOPBACK)

    async def main() -> bytes:
        return await conn.call(ECHO, b"again")

    before = len(os.listdir("/proc/self/fd"))
    assert {asyncio.run(main()) for _ in range(50)} == {b"again"}
    assert len(os.listdir("/proc/self/fd")) < before + 5


def test_handlers_move_to_another_loop_when_theirs_closes(server: coverb.Server) -> None:
    loop, started = asyncio.new_event_loop(), asyncio.Event()

    async def handler(call: coverb.Call) -> bytes:
        if call.request:
            started.set()
            await asyncio.Future()
        return threading.current_thread().name.encode()

    async def main() -> tuple[coverb.Connection, coverb.Op[bytes]]:
        server.register_rpc_func(OTHER, handler)
        conn = connected(server, LOOPBACK)
        stranded = conn.call(OTHER, b"wait")
        await started.wait()
        return conn, stranded

    conn, stranded = loop.run_until_complete(main())
    queued = conn.call(OTHER)
    loop.close()
    with pytest.raises(coverb.HandlerError):
        stranded.wait()
    assert queued.wait() == conn.call(OTHER).wait() == b"coverb-loop"


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")
def test_handlers_that_finish_as_eager_tasks_are_let_go(server: coverb.Server) -> None:
    async def main() -> int:
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        server.register_rpc_func(OTHER, nothing)
        conn = connected(server, LOOPBACK)
        assert await asyncio.gather(*(conn.call(OTHER) for _ in range(200))) == [b""] * 200
        await asyncio.sleep(0)
        gc.collect()
        return sum(type(it) is asyncio.Task for it in gc.get_objects())

    assert asyncio.run(main()) < 20


async def nothing(*_: object) -> None:
    pass


def test_a_wait_that_needs_its_own_loop_fails_and_can_be_awaited(address: str) -> None:
    async def refused(op: coverb.Op[Any]) -> Any:
        with pytest.raises(coverb.WouldDeadlock, match="await the operation instead"):
            op.wait()
        return await op

    async def main() -> None:
        async with coverb.Server() as server, coverb.Client(timeout=None) as client:
            server.register_rpc_func(OTHER, nothing)
            server.on_connect(nothing)
            server.on_disconnect(nothing)
            client.register_rpc_func(OTHER, nothing)
            server.listen(address)
            conn = await refused(client.connect(server.address))
            await refused(conn.call(OTHER))
            await refused(server.connections()[0].call(OTHER))
            channel = coverb.Channel(server.address, client=client, on_connect=nothing)
            await refused(channel.connection())
            await refused(channel.call(OTHER))
            await refused(server.stop())

    asyncio.run(main())


def test_a_wait_that_only_delays_its_loop_works(server: coverb.Server) -> None:
    async def main() -> None:
        client = coverb.Client()
        client.register_rpc_func(OTHER, nothing)
        conn = client.connect(server.address).wait()
        delayed = server.connections()[0].call(OTHER)
        assert conn.call(OTHER).wait() == b"slow"
        with pytest.raises(coverb.DeadlineExceeded, match="from running on this event loop"):
            delayed.wait(0.1)
        assert await delayed == b""

    server.register_rpc_func(OTHER, lambda call: time.sleep(0.2) or b"slow")
    server.listen(LOOPBACK)
    asyncio.run(main())


@pytest.mark.parametrize("timeout", [None, 20])
@pytest.mark.parametrize("closed", ["connection", "channel", "client"])
def test_a_close_whose_detached_call_needs_its_own_loop_fails_and_can_be_awaited(
    closed: str, timeout: float | None
) -> None:
    async def main() -> None:
        async with coverb.Server() as server, coverb.Client() as client:
            server.register_rpc_func(OTHER, nothing)
            server.listen(LOOPBACK)
            conn = await client.connect(server.address)
            caller = coverb.Channel(server.address) if closed == "channel" else conn
            caller.with_timeout(None).call(OTHER).detach()
            closing = (client if closed == "client" else caller).close()
            with pytest.raises(coverb.WouldDeadlock):
                closing.wait(timeout)
            await closing

    asyncio.run(main())
