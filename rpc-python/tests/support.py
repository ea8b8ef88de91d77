"""What several files of tests use."""

import gc
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import coverb

ECHO, OTHER = 2, 7
LOOPBACK = "tcp://127.0.0.1:0"
READ_WRITE = coverb.Access.READ | coverb.Access.WRITE
SEVENS_BYTES = 8 << 20
PATIENCE = 30
"""The seconds after which something that must happen has not."""


def connected(server: coverb.Server, address: str, **settings: Any) -> coverb.Connection:
    server.listen(address)
    return coverb.connect(server.address, **settings)


class Gate:
    """A handler that blocks its thread until it is let through."""

    def __init__(self) -> None:
        self.entered, self.opened = threading.Event(), threading.Event()

    def __call__(self, call: coverb.Call) -> bytes:
        self.call = call
        self.entered.set()
        assert self.opened.wait(PATIENCE)
        return b"through"


@contextmanager
def program(source: str, *arguments: str) -> Iterator[subprocess.Popen[str]]:
    """Another Python process, with pipes."""
    command = [sys.executable, "-c", textwrap.dedent(source), *arguments]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(source: str, *arguments: str) -> str:
    """What a program prints. It must succeed, and say nothing on standard error."""
    with program(source, *arguments) as process:
        output, errors = process.communicate(timeout=PATIENCE)
    # On a busy machine, a thread may lose its core for long enough to be warned about.
    errors = re.sub(r".* held its receiver thread for .*\n", "", errors)
    assert (process.returncode, errors) == (0, ""), f"status {process.returncode}: {errors}"
    return output


@contextmanager
def frozen(process: int) -> Iterator[None]:
    os.kill(process, signal.SIGSTOP)
    os.waitpid(process, os.WUNTRACED)
    try:
        yield
    finally:
        os.kill(process, signal.SIGCONT)


@contextmanager
def owner_of_sevens(address: str) -> Iterator[tuple[int, coverb.Connection, coverb.RemoteRegion]]:
    source = f"""
        import coverb, sys
        server = coverb.Server()
        server.register_rpc_func(7, lambda call: call.conn.write(b"\\7", call.lent[0]).wait())
        server.publish(0, bytearray([7]) * {SEVENS_BYTES}, coverb.Access.READ | coverb.Access.WRITE)
        server.listen(sys.argv[1])
        print(server.address, flush=True)
        server.stopped().wait()
    """
    with program(source, address) as peer:
        conn = coverb.connect(peer.stdout.readline().strip())
        yield peer.pid, conn, conn.open_region(0).wait()


def eventually(holds: Callable[[], object]) -> bool:
    """Collects garbage until `holds`, and says whether that has come about."""
    end = time.monotonic() + PATIENCE
    while not holds() and time.monotonic() < end:
        gc.collect()
        time.sleep(0.02)
    return bool(holds())
