"""Credentials and TLS, from Python and from the command line."""

import base64
import binascii
import os
import ssl
import subprocess

import nkeys
import pytest

from benchmarks.nats_servers import Servers
from remit import Cluster, System, Unavailable
from remit.cli import main
from tests.cluster import app

# The server hangs up right after its refusal, and the reset may overtake it.
REFUSED = "(Authorization|reset by peer).*credentials"


def ask(servers, **client):
    with System(app.job, cluster=Cluster(servers.url, work=True, **client)) as system:
        return system.run_sync(["ask", ""]).waiting[0].prompt


def test_a_password(tmp_path):
    with Servers(tmp_path, 1, "--user", "ann", "--pass", "right") as servers:
        assert ask(servers, user="ann", password="right") == "Which?"
        with pytest.raises(Unavailable, match=REFUSED):
            ask(servers, user="ann", password="wrong")


def test_a_key_in_a_file(tmp_path):
    user_seed = b"\x95\x00" + os.urandom(32)
    seed = base64.b32encode(user_seed + binascii.crc_hqx(user_seed, 0).to_bytes(2, "little")).rstrip(b"=")
    (tmp_path / "seed").write_bytes(seed)
    public = nkeys.from_seed(bytearray(seed)).public_key.decode()
    (tmp_path / "conf").write_text(f'authorization {{ users = [{{ nkey: "{public}" }}] }}')
    with Servers(tmp_path, 1, "-c", tmp_path / "conf") as servers:
        assert ask(servers, nkeys_seed=str(tmp_path / "seed")) == "Which?"
        with pytest.raises(Unavailable, match=REFUSED):
            ask(servers)


def test_tls_with_a_client_certificate(tmp_path, capsys):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -days 1 -addext"
    subprocess.run([*make.split(), "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key], check=True)
    with Servers(tmp_path, 1, "--tlsverify", "--tlscert", cert, "--tlskey", key, "--tlscacert", cert) as servers:
        with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
            ask(servers)
        with pytest.raises(Unavailable):
            ask(servers, tls=(context := ssl.create_default_context(cafile=cert)))
        context.load_cert_chain(cert, key)
        assert ask(servers, tls=context) == "Which?"
        options = [f"tls_ca={cert}", f"tls_cert={cert}", f"tls_key={key}", "connect_timeout=5"]
        assert main(["runs", "--cluster", servers.url, *(f"--nats={option}" for option in options)]) == 0
        assert "Which?" in capsys.readouterr().out


def test_tls_is_never_dropped(servers):
    with pytest.raises(Unavailable, match="secure connection"):
        ask(servers, tls=ssl.create_default_context())


@pytest.mark.parametrize(
    ("option", "problem"),
    [
        ("--nats=token", "OPTION=TEXT"),
        ("--nats=pasword=x", "Did you mean 'password'"),
        ("--nats=connect_timeout=soon", "takes a value like"),
        ("--nats=tls_ca=missing.pem", "cannot read missing.pem"),
        ("--nats=tls_key=key.pem", "needs --nats tls_cert"),
        ("--namespace=mistyped", "no namespace 'mistyped'"),
    ],
)
def test_wrong_options_on_the_command_line(servers, capsys, option, problem):
    assert main(["runs", "--cluster", servers.url, option]) == 2
    assert problem in capsys.readouterr().err
