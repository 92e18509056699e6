"""Self-signed certificates for 127.0.0.1, each with its private key."""

import subprocess

from tests.support.programs import program
from tests.support.waiting import until


def _openssl(arguments, given=b"", *, check=True):
    argv = [program("openssl"), *arguments.split()]
    return subprocess.run(argv, input=given, capture_output=True, check=check)


def write_certificate(path, *, bits=2048):
    request = f"req -x509 -newkey rsa:{bits} -nodes -subj /CN=a -keyout -"
    path.write_bytes(_openssl(f"{request} -addext subjectAltName=IP:127.0.0.1").stdout)


def write_expired_certificate(path):
    key = _openssl("genrsa 2048").stdout
    path.write_bytes(key)
    pem = _openssl(f"x509 -new -subj /CN=a -days 0 -key {path}").stdout
    path.write_bytes(pem + key)
    assert b"BEGIN CERTIFICATE" in pem
    until(lambda: _openssl("x509 -checkend 0", pem, check=False).returncode, "its expiry")
