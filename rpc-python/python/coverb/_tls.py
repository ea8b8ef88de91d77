"""The certificates of `tls://` addresses."""

from __future__ import annotations

import os
from types import UnionType
from typing import NamedTuple, TypeAlias

from ._errors import InvalidInput

Pem: TypeAlias = str | bytes | os.PathLike[str]
"""The path of a PEM file, or the PEM text itself."""


def _check_type(name: str, value: object, wanted: type | UnionType, description: str) -> None:
    if not isinstance(value, wanted):
        raise TypeError(f"{name} must be {description}, not {type(value).__name__}")


def _path_or_text(name: str, value: Pem | None) -> str | None:
    _check_type(name, value, str | bytes | os.PathLike | None, "a path or PEM text")
    return None if value is None else os.fsdecode(value)


class Tls:
    """The `tls` setting of a server or a client. A client with it connects to `tls://` only.

    `certificate`, `key` and `authority` are each the path of a PEM file or the PEM text itself.
    A file is read again when it has changed.

    `certificate` is this end's, followed by its chain; a server needs one. `key` is by default in
    the same place. The peer's certificate must come from `authority`, which may also hold
    revocation lists. Without an authority, a client trusts the system's and a server asks for no
    certificate. With one, a server demands a certificate, unless `allow_anonymous_clients` is
    true. `server_name` is by default the host in the address.
    """

    __slots__ = ("_parts",)

    def __init__(
        self,
        *,
        certificate: Pem | None = None,
        key: Pem | None = None,
        authority: Pem | None = None,
        allow_anonymous_clients: bool = False,
        server_name: str | None = None,
    ) -> None:
        if certificate is None and key is not None:
            raise InvalidInput("a key needs its certificate")
        _check_type("allow_anonymous_clients", allow_anonymous_clients, bool, "a bool")
        _check_type("server_name", server_name, str | None, "a str")
        chain, secret = _path_or_text("certificate", certificate), _path_or_text("key", key)
        self._parts = (
            None if chain is None else (chain, chain if secret is None else secret),
            _path_or_text("authority", authority),
            allow_anonymous_clients,
            server_name,
        )


class PeerCertificate(NamedTuple):
    """The certificate of a peer on TLS, which an authority of this side's has vouched for."""

    common_name: str | None
    """The most specific common name of its subject."""
    names: list[str]
    """The host names, IP addresses, URIs and mail addresses in its `subjectAltName`."""
    der: bytes
