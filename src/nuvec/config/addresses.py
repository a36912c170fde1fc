"""Network addresses as people write them: `host:port` and `[v6]:port`."""

import encodings.idna  # noqa: F401 (its first use would otherwise need a free descriptor)
import ipaddress
import re
import socket
from dataclasses import dataclass
from typing import Self

from nuvec.errors import ConfigError

LAST_PORT = 65535
# Under discovery, a process takes the first of each that is free, so `peers` need give only hosts.
DISCOVERY_PORTS, DATA_PORTS = range(32300, 32308), range(32308, 32316)
_NAME = re.compile(r"(?:[a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z0-9_][a-z0-9_-]{0,62}\.?")
_ZONE = re.compile(r"[A-Za-z0-9_.-]{1,64}")


@dataclass(frozen=True, slots=True)
class Address:
    """A host name or an IP address (without brackets), and a TCP port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `host:port`, in one spelling per address. Port 0 passes; names are not resolved."""
        text = text.strip()
        shown = repr(text if len(text) <= 80 else text[:80] + "...")
        if "://" in text:
            raise ConfigError(f"{shown} is a URL; write only host:port")
        host, colon, port = text.rpartition(":")
        if not colon or not port or text.endswith("]") or (host.endswith(":") and not _ip(host)):
            raise ConfigError(f"{shown} has no port; write host:port, or [address]:port for IPv6")
        if not re.fullmatch(r"[0-9]{1,5}", port.strip()) or int(port) > LAST_PORT:
            raise ConfigError(
                f"{shown} has an impossible port; use a whole number from 1 to {LAST_PORT}"
            )
        if ":" in host and not _ip(host) and _ip(text):
            raise ConfigError(f"{shown} has no port; write [address]:port for IPv6")
        try:
            return cls(checked_host(host), int(port))
        except ConfigError as error:
            raise ConfigError(f"in {shown}, {error}") from None

    @classmethod
    def parse_advertised(cls, text: str) -> Self:
        """Read `host` or `host:port`, for others to dial. With no port, it is 0."""
        text = text.strip()
        if "://" in text or (":" in text and not text.endswith("]") and not _ip(text)):
            address = cls.parse(text)
            if address.port == 0:
                raise ConfigError(f"{address} has port 0; choose a port, or leave it out")
        else:
            address = cls(checked_host(text), 0)
        if address.is_wildcard:
            raise ConfigError(f"nobody can dial {address.host}; give an address of this machine")
        return address

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_numeric(self) -> bool:
        """Whether the host is an IP address, not a name."""
        return _ip(self.host) is not None

    @property
    def is_loopback(self) -> bool:
        """Whether the host is loopback by its spelling alone."""
        if ip := _ip(self.host):
            return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback
        return self.host.lower().rstrip(".") in ("localhost", "ip6-localhost", "ip6-loopback")

    @property
    def is_link_local(self) -> bool:
        """Whether the host is an IPv6 address that means nothing without a zone."""
        ip = _ip(self.host)
        return ip is not None and ip.version == 6 and ip.is_link_local

    @property
    def is_wildcard(self) -> bool:
        """Whether the host stands for every interface: `0.0.0.0` or `::`."""
        ip = _ip(self.host)
        return ip is not None and (getattr(ip, "ipv4_mapped", None) or ip).is_unspecified


def checked_host(text: str) -> str:
    """A host name or an IP address in its usual spelling; `ConfigError` if it is neither."""
    host = text.strip()
    if host.startswith("[") and host.endswith("]"):
        host = host[1:-1].strip()
    if not host:
        raise ConfigError("the host is missing")
    bare, percent, zone = host.partition("%")
    if (ip := _ip(host)) and (not percent or _ZONE.fullmatch(zone)):
        if ip.version == 4:
            return host
        return (
            socket.inet_ntop(socket.AF_INET6, ipaddress.IPv6Address(bare).packed) + percent + zone
        )
    try:
        name = host.encode("idna").decode("ascii").lower()
    except UnicodeError:
        name = ""
    # The resolver would take 10.0.1 and 010.0.0.1 for other addresses than they seem.
    numeric = name.rstrip(".").rpartition(".")[2].isdigit()
    if numeric or len(name) > 254 or not _NAME.fullmatch(name):
        raise ConfigError(f"{host[:80]!r} is neither a host name nor an IP address")
    return name


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
