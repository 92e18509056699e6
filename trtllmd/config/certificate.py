"""Reads and tests the gateway's certificate. Every call blocks."""

import re
import ssl
from contextlib import suppress

from trtllmd.common.memory import memory_file
from trtllmd.config.files import read_text, refusal

_TOO_WEAK = ("EE_KEY_TOO_SMALL", "CA_KEY_TOO_SMALL", "CA_MD_TOO_WEAK")  # These are OpenSSL's.
_BAD_DATES = {9: "is not valid yet", 10: "has expired"}  # These are its X509_V_ERR codes.
_FIRST_CERTIFICATE = re.compile("-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.S)
_HANDSHAKE_ROUNDS = 3


def read_certificate(path: str) -> str:
    """Reads and tests the certificate. A bad one would stop HAProxy, and so every front."""
    text = read_text(path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(path, password="")
    except OSError as error:
        reason = error.reason if isinstance(error, ssl.SSLError) else None
        if reason in _TOO_WEAK:
            message = f"is too weak for TLS ({reason}). Make one with RSA 2048 and SHA-256."
            raise refusal(path, message) from None
        why = f" ({reason})" if reason else ""
        message = f"needs a certificate and its private key, as PEM with no password{why}."
        raise refusal(path, f"{message} Join them: cat fullchain.pem privkey.pem") from None
    return text


def date_problem(text: str) -> str | None:
    """Says why clients would refuse the certificate for its dates, or returns None."""
    # OpenSSL wants a file, and the one on disk may since have been renewed.
    with open(memory_file("certificate"), "wb", buffering=0) as file:
        file.write(text.encode())
        try:
            _shake_hands(f"/proc/self/fd/{file.fileno()}", text)
        except (OSError, ValueError) as error:  # `read_certificate` judges any other fault.
            if fault := _BAD_DATES.get(getattr(error, "verify_code", 0)):
                return f"the gateway's certificate {fault}, so clients refuse it."
    return None


def _shake_hands(path: str, text: str) -> None:
    """Connects, in memory, a client that trusts the certificate, as Python can't parse one."""
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(path, password="")
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.check_hostname, client.verify_flags = False, ssl.VERIFY_X509_PARTIAL_CHAIN
    client.load_verify_locations(cadata="".join(_FIRST_CERTIFICATE.findall(text)[:1]))
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up), server.wrap_bio(up, down, server_side=True)
    for end in ends * _HANDSHAKE_ROUNDS:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
