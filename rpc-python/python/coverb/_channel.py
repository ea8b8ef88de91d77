"""Calls to any of several servers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _native
from ._client import Client, client_or_default
from ._closing import Closing
from ._connection import Connection
from ._deadlock import CallNeeds, Needs, Owner, channel_needs, close_needs
from ._dispatch import Dispatcher
from ._memory import Access, Data, loans_of, payload_of
from ._metadata import Metadata, Pairs, bytes_of, forwarding, pairs_of
from ._op import Op
from ._service import connect_hook
from ._settings import ChannelSettings, ClientSettings
from ._transfer_op import Read

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Endpoint(NamedTuple):
    """How one of a channel's servers stands."""

    address: str
    host: str | None
    """If the address has a name: which of its IP addresses this is."""
    state: str
    """As for `Channel.state`."""
    connections: int
    """How many it has had."""
    attempts: int
    ejections: int
    last_error: str | None


def address_list(addresses: str | Iterable[str]) -> list[str]:
    is_one = isinstance(addresses, str | bytes) or not isinstance(addresses, Iterable)
    listed: list[Any] = [addresses] if is_one else list(addresses)
    for address in listed:
        if not isinstance(address, str):
            raise TypeError(
                'an address must be a str such as "tcp://127.0.0.1:7471" or "shm://name", '
                f"not {type(address).__name__}"
            )
    return listed


class _Shared:
    """What all handles to a channel have in common."""

    def __init__(
        self, native: _native.Channel, hook: _native.ConnectHook | None, owner: Owner
    ) -> None:
        self._native, self._hook, self._owner = native, hook, owner
        self._detached: set[int] = set()

    def needs(self, id: int | None) -> Needs:
        check = partial(channel_needs, self._native, self._owner)
        return partial(check, None) if id is None else CallNeeds(check, id, self._detached)

    def detached_needs(self) -> list[Needs]:
        return [self.needs(id) for id in self._detached.copy()]

    def close(self) -> _native.Op:
        closing = self._native.close()
        self.close_hook()
        return closing

    def close_hook(self) -> None:
        if self._hook is not None:
            self._hook.close()


class Channel(Closing):
    """Calls any of up to 1,024 equivalent servers, and reconnects to those that it loses.

    It starts to connect at its first use, with the settings and handlers of `client`.
    `on_connect(conn)` runs for each new connection before any call goes there. It accepts or
    rejects the connection as the hook of `Server.on_connect` does.
    """

    def __init__(
        self,
        addresses: str | Iterable[str],
        *,
        client: Client | None = None,
        on_connect: Callable[[Connection], object] | None = None,
        **settings: Unpack[ChannelSettings],
    ) -> None:
        for name in settings:
            if name in ClientSettings.__annotations__:
                raise TypeError(
                    f"{name} is a setting of a client, so write "
                    f"Channel(addresses, client=coverb.Client({name}=...))"
                )
        client, owner = client_or_default(client), Owner()
        dispatcher = Dispatcher([] if on_connect is None else [connect_hook(on_connect)], 4, owner)
        hook = next((_native.ConnectHook(jobs) for _, jobs in dispatcher.queues()), None)
        with client._lock:
            self._native = _native.Channel(
                client._started(), address_list(addresses), settings, hook
            )
            self._shared = _Shared(self._native, hook, owner)
            client._adopt(self._shared)
        self._pairs: Pairs = []
        dispatcher.start()

    def call(self, id: int, request: Data = b"", *, idempotent: bool = False) -> Op[bytes]:
        """Like `Connection.call`. It is tried again only if it certainly did not run.

        An `idempotent` call is also tried again after a lost connection or a timeout, and hedged.
        """
        call = forwarding(self._native, self._pairs).call(id, payload_of(request), idempotent)
        return Op(call, None, self._shared.needs(id))

    def call_lending(
        self, id: int, request: Data, lent: Iterable[tuple[Data, Access]]
    ) -> Op[bytes]:
        """Like `Connection.call_lending`. The memories are lent to one server at a time."""
        sender, needs = forwarding(self._native, self._pairs), self._shared.needs(id)
        return Read(sender.call_lending(id, payload_of(request), loans_of(lent)), needs)

    def connection(self) -> Op[Connection]:
        """The connection whose turn it is, for one-sided operations. Those are not tried again."""
        handle = partial(Connection, pairs=self._pairs)
        return Op(self._native.connection(), handle, self._shared.needs(None))

    def with_timeout(self, timeout: float | None) -> Channel:
        """A handle whose calls have this deadline in seconds for all their attempts, or none."""
        return self._handle(self._native.with_timeout(timeout))

    def with_key(self, key: str | bytes) -> Channel:
        """A handle whose calls go to the server that `key` hashes to, or else to the key's next."""
        return self._handle(self._native.with_key(bytes_of("key", key)))

    def with_metadata(self, metadata: Metadata) -> Channel:
        """Like `Connection.with_metadata`."""
        pairs = pairs_of(metadata)
        channel = self._handle(self._native.with_metadata(pairs))
        channel._pairs = pairs
        return channel

    def set_addresses(self, addresses: str | Iterable[str]) -> None:
        """Replaces the addresses. One that stays keeps its connection."""
        self._native.set_addresses(address_list(addresses))

    def _handle(self, native: _native.Channel) -> Channel:
        channel = copy.copy(self)
        channel._native = native
        return channel

    @property
    def state(self) -> str:
        """The best of any: `Ready`, `Ejected`, `Connecting`, `BackingOff`, `Idle` or `Closed`."""
        return self._native.state()

    def endpoints(self) -> list[Endpoint]:
        """How each server stands."""
        return [Endpoint(*row) for row in self._native.endpoints()]

    def close(self) -> Op[None]:
        """Closes the channel for all its handles, whether or not you wait for that."""
        needs = close_needs(self._shared.detached_needs())
        return Op(self._shared.close(), None, needs, attended=True)
