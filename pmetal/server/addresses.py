"""Checks host names and API keys as text. Nothing here resolves a name or opens a socket."""

import ipaddress
import os

from pmetal.errors import InputError


def is_loopback(host: str) -> bool:
    address = as_ip(host)
    return address.is_loopback if address else host.lower().removesuffix(".") == "localhost"


def http_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def read_key(variable: str, given: str | None = None) -> str | None:
    """Returns the key from the command line, or else from the environment variable."""
    key = (given or os.environ.get(variable, "")).strip()
    if not (key.isascii() and key.isprintable()):
        where = "--api-key" if given else variable
        raise InputError(f"{where} has a character that no HTTP header can carry. Use plain ASCII.")
    return key or None


def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
