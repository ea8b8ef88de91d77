"""The certificates of `tls://` addresses."""

from __future__ import annotations

import os
from typing import NamedTuple, TypeAlias

from ._errors import InvalidInput

Path: TypeAlias = str | os.PathLike[str]


class Tls:
    """The `tls` setting of a server or a client. The files are PEM, and are read again on a change.

    `certificate` is this end's, followed by its chain; a server needs one. `key` is by default in
    the same file. The peer's certificate must come from `authority`. Without that, a client trusts
    the system's authorities and a server asks for no certificate. With it, a server demands one,
    unless `allow_anonymous_clients`. `server_name` is by default the host in the address.
    """

    __slots__ = ("_parts",)

    def __init__(
        self,
        *,
        certificate: Path | None = None,
        key: Path | None = None,
        authority: Path | None = None,
        allow_anonymous_clients: bool = False,
        server_name: str | None = None,
    ) -> None:
        if certificate is None and key is not None:
            raise InvalidInput("a key needs its certificate")
        if not isinstance(server_name, str | None):
            raise TypeError(f"server_name must be a str, not {type(server_name).__name__}")
        identity = certificate, certificate if key is None else key
        self._parts = (
            tuple(os.fsdecode(it) for it in identity if it is not None) or None,
            None if authority is None else os.fsdecode(authority),
            bool(allow_anonymous_clients),
            server_name,
        )


class PeerCertificate(NamedTuple):
    """The certificate of a peer on TLS, which an authority of this side's has vouched for."""

    common_name: str | None
    names: list[str]
    """The host names, IP addresses, URIs and mail addresses in its `subjectAltName`."""
    der: bytes
