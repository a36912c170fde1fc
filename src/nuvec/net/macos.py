"""What gets in the way of a connection on macOS: ports that seem free, and advice for errors."""

import errno
import socket
import sys
import time
from typing import Any

from nuvec.net import names

AIRPLAY_PORTS = (5000, 7000)
ALLOW_LOCAL_NETWORK = (
    "allow the app that started this process under System Settings > Privacy & Security > "
    "Local Network, or start it from Terminal or over ssh"
)


def is_this_machine() -> bool:
    return sys.platform == "darwin"


def bind_alone(sock: socket.socket, sockaddr: tuple[Any, ...]) -> None:
    """Bind with SO_REUSEADDR as Linux does: past old connections, but not beside a listener.

    With that option, macOS refuses only the very address that another socket has. A specific one
    would take callers from a wildcard listener on its port, and a wildcard would lose them.
    """
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    try:
        sock.bind(sockaddr)
        return
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        if any(_is_held(host, sockaddr[1]) for host in _overlapping(sockaddr[0])):
            raise
    finally:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind(sockaddr)


def _overlapping(host: str) -> list[str]:
    """The other addresses at which a listener would share callers with one at `host`."""
    if host not in ("0.0.0.0", "::"):
        return ["0.0.0.0" if "." in host else "::"]
    hosts = [str(each.ip) for each in names.ipv4_interfaces()]
    return [*hosts, *(["0.0.0.0", "::1"] if host == "::" else [])]


def _is_held(host: str, port: int) -> bool:
    """Asked by binding, since a listener that is dialled may take the caller for its peer."""
    for pause in (0, 0.002, 0.01):  # Another rank may be asking the same.
        time.sleep(pause)
        try:
            with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((host, port))
            return False
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                return False
    return True


def local_network_advice(error: OSError) -> str:
    """Local Network privacy refuses a connection with the same error as a missing route."""
    if error.errno != errno.EHOSTUNREACH or not is_this_machine():
        return ""
    return f". If that machine is up, macOS may be blocking this one: {ALLOW_LOCAL_NETWORK}"


def airplay_advice(port: int) -> str:
    """Given on any system, since the port may be another machine's."""
    if port not in AIRPLAY_PORTS:
        return ""
    return (
        f" On a Mac, AirPlay Receiver holds port {port}: use another, such as 32323, or turn it "
        "off in System Settings."
    )
