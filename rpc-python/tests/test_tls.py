"""TLS, with certificates that openssl makes."""

import ssl
import subprocess
from pathlib import Path

import coverb
import pytest
from support import OTHER, connected

ADDRESS = "tls://127.0.0.1:0"


@pytest.fixture(scope="module")
def files(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("certificates")
    for name in ("ca", "server", "ann"):
        line = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        line += f" -subj /CN={name} -out {name}.pem -keyout {name}.key"
        if name != "ca":
            line += " -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
            line += f" -addext subjectAltName=IP:127.0.0.1,DNS:{name}.test"
        subprocess.run(line.split(), cwd=folder, check=True, capture_output=True)
    return folder


def tls(files: Path, name: str, **more: object) -> coverb.Tls:
    certificate, key = files / f"{name}.pem", files / f"{name}.key"
    return coverb.Tls(certificate=certificate, key=key, authority=files / "ca.pem", **more)


def test_each_end_sees_the_others_certificate(files: Path) -> None:
    with coverb.Server(tls=tls(files, "server", allow_anonymous_clients=True)) as server:
        server.register_rpc_func(OTHER, lambda call: b"%r" % (call.conn.peer_certificate,))
        conn = connected(server, ADDRESS, tls=tls(files, "ann", server_name="server.test"))
        der = ssl.PEM_cert_to_DER_cert((files / "server.pem").read_text())
        assert conn.peer_certificate == ("server", ["127.0.0.1", "server.test"], der)
        assert b"common_name='ann'" in conn.call(OTHER).wait()
        anonymous = coverb.connect(server.address, tls=coverb.Tls(authority=files / "ca.pem"))
        assert (anonymous.transport, anonymous.call(OTHER).wait()) == ("tls", b"None")


def test_a_refusal_names_its_cause(files: Path) -> None:
    with coverb.Server(tls=tls(files, "server")) as server:
        server.listen(ADDRESS)
        for text, settings in {
            "demands a client certificate": coverb.Tls(authority=files / "ca.pem"),
            "another name": tls(files, "ann", server_name="other.test"),
            "unknown authority": coverb.Tls(authority=files / "ann.pem"),
        }.items():
            with pytest.raises(coverb.Refused, match=text):
                coverb.connect(server.address, tls=settings)
    with pytest.raises(coverb.Error, match=r"missing\.pem"):
        coverb.Client(tls=coverb.Tls(authority=files / "missing.pem"))
    with pytest.raises(TypeError, match=r"tls must be a coverb\.Tls, not bool"):
        coverb.Client(tls=True)


def test_pem_text_serves_as_a_file_does_and_is_never_quoted(files: Path) -> None:
    key = (files / "server.key").read_text()
    own = coverb.Tls(certificate=(files / "server.pem").read_bytes(), key=key)
    with coverb.Server(tls=own) as server:
        conn = connected(server, ADDRESS, tls=coverb.Tls(authority=(files / "ca.pem").read_text()))
        assert conn.peer_certificate.common_name == "server"
    line = key.splitlines()[1]
    for mistake in (key, key.replace("\n", " "), line, line.encode()):
        wrong = coverb.Tls(certificate=files / "ann.pem", key=mistake)
        with pytest.raises(coverb.Error) as caught:
            coverb.Client(tls=wrong)
        assert line[-20:] not in f"{wrong!r} {caught.value!r}"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("allow_anonymous_clients", it) for it in ("false", "", 1, None)),
        *((it, 7) for it in ("certificate", "key", "authority", "server_name")),
        ("authority", False),
        ("authority", ["ca.pem"]),
    ],
)
def test_an_argument_of_another_type_is_refused(name: str, value: object) -> None:
    with pytest.raises(TypeError, match=f"{name} must be .*, not {type(value).__name__}"):
        coverb.Tls(**{"certificate": "own.pem", name: value})


def test_a_client_with_tls_does_not_connect_in_the_clear(files: Path) -> None:
    with coverb.Server() as server:
        server.listen("tcp://127.0.0.1:0")
        with pytest.raises(coverb.InvalidInput, match="would not be encrypted"):
            coverb.connect(server.address, tls=tls(files, "ann"), credential=b"a token")


def test_a_revocation_list_in_der_form_is_honoured(files: Path, tmp_path: Path) -> None:
    def openssl(line: str) -> bytes:
        command = ["openssl", *line.split()]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout

    for name in ("ca.pem", "ca.key", "ann.pem"):
        (tmp_path / name).symlink_to(files / name)
    (tmp_path / "index").touch()
    (tmp_path / "ca.cnf").write_text("[ca]\ndefault_ca=it\n[it]\ndatabase=index\n")
    ca = "ca -config ca.cnf -cert ca.pem -keyfile ca.key -md sha256"
    openssl(f"{ca} -revoke ann.pem")
    openssl(f"{ca} -gencrl -crldays 1 -out list.pem")
    text, revoked = openssl("x509 -text -in ca.pem"), openssl("crl -in list.pem -outform DER")
    authority = tmp_path / "authority"
    own = coverb.Tls(
        certificate=files / "server.pem", key=files / "server.key", authority=authority
    )

    def check_that_only_ann_is_refused(server: coverb.Server) -> None:
        with pytest.raises(coverb.Refused):
            coverb.connect(server.address, tls=tls(files, "ann"))
        coverb.connect(server.address, tls=tls(files, "server")).close().wait()

    authority.write_bytes(text)
    with coverb.Server(tls=own) as server:
        connected(server, ADDRESS, tls=tls(files, "ann")).close().wait()
        authority.write_bytes(text + revoked)
        check_that_only_ann_is_refused(server)
    for content in (text + revoked, revoked + text, text + b"A list:\n" + revoked + b"\n"):
        authority.write_bytes(content)
        with coverb.Server(tls=own) as server:
            server.listen(ADDRESS)
            check_that_only_ann_is_refused(server)
    for wrong in (revoked[:-1], openssl("x509 -in ann.pem -outform DER")):
        authority.write_bytes(text + wrong)
        with pytest.raises(coverb.InvalidInput, match="something else in DER form"):
            coverb.Client(tls=own)
