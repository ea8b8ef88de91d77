"""The channel."""

import asyncio
import queue

import coverb
import pytest
from support import ECHO, LOOPBACK, PATIENCE


def named(name: bytes, address: str) -> coverb.Server:
    server = coverb.Server()
    server.register_rpc_func(ECHO, lambda call: name)
    server.listen(address)
    return server


def test_calls_go_on_when_a_server_stops(address: str) -> None:
    ready: queue.Queue[coverb.Connection] = queue.Queue()
    with (
        named(b"a", address) as first,
        named(b"b", LOOPBACK) as second,
        coverb.Channel([first.address, second.address], on_connect=ready.put) as channel,
    ):
        assert channel.state == "Idle"
        seen = set()
        while seen != {b"a", b"b"}:
            seen.add(channel.call(ECHO).wait())
        assert ready.get(timeout=PATIENCE) != ready.get(timeout=PATIENCE)
        first.shutdown()
        assert {channel.call(ECHO, idempotent=True).wait() for _ in range(10)} == {b"b"}
        assert channel.connection().wait().peer_address == second.address
        assert channel.endpoints()[1] == (second.address, "Ready", 1, None)
    assert channel.state == "Closed"


def test_a_call_waits_for_its_server_until_the_deadline() -> None:
    with named(b"gone", LOOPBACK) as server:
        address = server.address

    async def main() -> bytes:
        async with coverb.Channel(address, backoff=(0.001, 0.01)) as channel:
            with pytest.raises(coverb.DeadlineExceeded) as caught:
                await channel.with_timeout(0.05).call(ECHO)
            assert not caught.value.may_have_run
            call = channel.call(ECHO)
            with named(b"back", address):
                return await call

    assert asyncio.run(main()) == b"back"
