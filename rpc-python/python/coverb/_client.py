"""Opening connections."""

from __future__ import annotations

import json
import threading
from typing import TYPE_CHECKING, Any

from . import _native
from ._connection import Connection
from ._op import Op
from ._service import Service
from ._settings import ClientSettings

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Client(Service):
    """Opens connections that share settings, handlers and hooks.

    The settings are those of the manual's configuration page, with times in seconds.
    """

    def __init__(self, *, handler_threads: int = 8, **settings: Unpack[ClientSettings]) -> None:
        super().__init__(handler_threads)
        self._settings = settings
        # This checks the settings, and serves unless a handler is registered.
        self._native = _native.Client(settings, [])
        self._starting = threading.Lock()

    def connect(self, address: str) -> Op[Connection]:
        """Connects to `rdma://`, `tcp://` or `tls://host:port`, or to `shm://name`."""
        return Op(self._started().connect(address), Connection)

    def stats(self) -> dict[str, Any]:
        """A snapshot of the counters of its connections."""
        return dict(json.loads(self._native.stats()))

    def _started(self) -> _native.Client:
        with self._starting:
            if self._dispatcher is None:
                self._native = self._start(
                    lambda queues: (
                        _native.Client(self._settings, queues) if queues else self._native
                    )
                )
        return self._native


def connect(address: str, **settings: Unpack[ClientSettings]) -> Connection:
    """Connects to `address` and waits for that. Under asyncio, await `Client.connect` instead."""
    return Client(**settings).connect(address).wait()
