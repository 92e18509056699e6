"""Reads [gateway], and the files that it names."""

import hashlib
import ipaddress
import re
from contextlib import suppress
from functools import partial

from trtllmd.common.errors import ConfigError, Problem
from trtllmd.common.folder_calls import Call, Hung
from trtllmd.common.record import changed
from trtllmd.config.certificate import read_certificate
from trtllmd.config.document import Document
from trtllmd.config.env_file import read_env_file, sound_assignments
from trtllmd.config.files import read_what_is_text, refusal
from trtllmd.config.settings import GATEWAY_KEYS, GatewaySettings
from trtllmd.config.tables import TableReader, is_sound


def read_gateway(
    main: Document, problems: list[Problem], *, files: bool
) -> tuple[int | None, GatewaySettings | None]:
    """Returns the gateway's port and settings.

    A faulty table gives a dummy port and no settings, so that no slot is blamed for its errors.
    """
    if "gateway" not in main.data:
        return None, None
    reader, before = TableReader(main, problems), len(problems)
    values = reader.read(("gateway",), main.data["gateway"], GATEWAY_KEYS)
    if "port" not in values:
        reader.refuse(("gateway",), "has no port. Add port = 8080.")
    address = values.get("address")
    if isinstance(address, str) and not is_loopback(address) and "keys_file" not in values:
        message = 'other hosts could use every model. Add keys_file = "keys", or keys_file = false.'
        reader.refuse(("gateway", "address"), message)
    for key, field, read in _FILES if files else ():
        if isinstance(path := values.get(key), str):
            try:
                values[field] = Call(path, partial(read, path)).result()
            except ConfigError as error:
                reader.refuse(("gateway", key), str(error))
            except Hung:
                reader.refuse(("gateway", key), f"{path} does not answer. Is a mount hung?")
    if len(problems) > before or not is_sound(values):
        return 1, None
    return values["port"], GatewaySettings(**values)


def with_todays_files(gateway: GatewaySettings) -> GatewaySettings:
    """Reads a stored gateway's files again, and skips bad keys. Raises ConfigError or Hung."""
    keys_file, certificate = gateway.keys_file, gateway.certificate
    if keys_file:
        names: dict[str, str] = {}
        text = Call(keys_file, partial(read_what_is_text, keys_file)).result()
        for name, key in sound_assignments(text):
            with suppress(ConfigError):
                names = _by_digest({name: key}, keys_file) | names
        gateway = changed(gateway, key_names=names)
    if certificate:
        text = Call(certificate, partial(read_certificate, certificate)).result()
        gateway = changed(gateway, certificate_text=text)
    return gateway


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _key_names(path: str) -> dict[str, str]:
    # A repeated name would silently revoke its earlier key.
    return _by_digest(read_env_file(path, allows_repeats=False), path)


def _by_digest(keys: dict[str, str], path: str) -> dict[str, str]:
    """Returns each key's name by the key's digest, so that no key reaches a log or a file."""
    names: dict[str, str] = {}
    for number, (name, key) in enumerate(keys.items(), 1):
        # A bare key in base64 reads as a name and its padding, so the name is not shown.
        if not key.strip("="):
            raise refusal(path, f"entry {number} lacks its name or its key. Write NAME=KEY.")
        if name.startswith("sk-") and len(name) > len(key):
            raise refusal(path, f"entry {number} has its key before its name. Write NAME=KEY.")
        if not re.fullmatch("[!-~]+", key):
            raise refusal(path, f"the key of {name} holds a space or a non-ASCII sign.")
        if (other := names.setdefault(hashlib.sha256(key.encode()).hexdigest(), name)) != name:
            raise refusal(path, f"{other} and {name} have the same key. Give each its own.")
    return names


_FILES = (
    ("keys_file", "key_names", _key_names),
    ("certificate", "certificate_text", read_certificate),
)
