"""The keys and values that travel beside a request, a reply or a failure."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Protocol, TypeAlias, TypeVar

Metadata: TypeAlias = Mapping[str, str | bytes]
Pairs: TypeAlias = list[tuple[str, bytes]]
Sender = TypeVar("Sender", bound="Handle")

# What the running handler passes on to its own calls.
forwarded: ContextVar[dict[str, bytes] | None] = ContextVar("coverb_forwarded", default=None)


class Handle(Protocol):
    """A native connection or channel."""

    def with_metadata(self: Sender, pairs: Pairs) -> Sender: ...


def bytes_of(name: str, value: str | bytes) -> bytes:
    if not isinstance(value, str | bytes):
        raise TypeError(f"{name} must be str or bytes, not {type(value).__name__}")
    return value.encode() if isinstance(value, str) else value


def pairs_of(metadata: Metadata) -> Pairs:
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping, not {type(metadata).__name__}")
    return [(key, bytes_of(f"the value of {key!r}", value)) for key, value in metadata.items()]


def forwarding(sender: Sender, own: Pairs) -> Sender:
    """The handle for a call that is made now. Its `own` pairs replace forwarded ones."""
    inherited = forwarded.get()
    return sender if inherited is None else sender.with_metadata([*inherited.items(), *own])
