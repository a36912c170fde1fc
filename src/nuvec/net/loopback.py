"""No key, no network: a rank with no key listens on and dials nothing but loopback.

Every listen passes `require`, and every dial takes its IP addresses from `to_dial`. Both judge what
the kernel is about to get, so the rule holds whatever a name resolves to or a peer has said.
"""

import contextlib
from collections.abc import Iterable

import anyio

from nuvec.config.addresses import Address
from nuvec.config.options import HOW_TO_GET_A_KEY, INSECURE, Options, keeps_to_loopback
from nuvec.errors import ConfigError
from nuvec.net import names
from nuvec.net.names import Endpoint

RESOLVING_SECONDS = 1.0  # A name that takes longer is judged when it is dialled.


def refusal(action: str) -> ConfigError:
    return ConfigError(
        f"with no key, nuvec keeps to loopback, so it will not {action}. {HOW_TO_GET_A_KEY} Or, to "
        f"let in whoever can reach a rank, set {INSECURE}=1 or pass Options(insecure=True)."
    )


def require(endpoint: Endpoint, options: Options) -> None:
    """Raise `ConfigError` unless a rank with `options` may listen there."""
    _, sockaddr = endpoint
    allowed(Address(names.host_of(sockaddr), sockaddr[1]), [endpoint], "listen on", options)


def allowed(
    address: Address, endpoints: list[Endpoint], verb: str, options: Options
) -> list[Endpoint]:
    """Those `endpoints` of `address` that may be used. Raises `ConfigError` if there is none."""
    if not keeps_to_loopback(options):
        return endpoints
    if kept := [each for each in endpoints if names.is_loopback(each[1][0])]:
        return kept
    ip = names.host_of(endpoints[0][1])
    shown = address if address.port else address.host
    raise refusal(f"{verb} {shown}" + (f", which is {ip}" if ip != address.host else ""))


async def to_dial(address: Address, options: Options, verb: str = "dial") -> list[Endpoint]:
    """What may be dialled for `address`; for a wildcard, loopback. Raises `OSError` too."""
    endpoints = []
    for family, (host, *rest) in await names.resolve(address):
        if Address(host, 0).is_wildcard:
            host = "::1" if host == "::" else host.replace("0.0.0.0", "127.0.0.1")
        endpoints.append((family, (host, *rest)))
    return allowed(address, endpoints, verb, options)


async def check_job(
    addresses: Iterable[Address], options: Options, advertises: bool = False
) -> None:
    """Refuse a job that has a rank beyond loopback. Its other ranks would only wait for it."""
    if not keeps_to_loopback(options):
        return
    real = [each for each in addresses if each.port and not each.is_loopback]
    if advertises and options.advertise:
        real.append(Address.parse_advertised(options.advertise))
    with anyio.move_on_after(RESOLVING_SECONDS):
        for address in sorted(real, key=lambda each: not each.is_numeric):
            with contextlib.suppress(OSError):
                await to_dial(address, options, "use")


def host_behind(advertised: Address, options: Options) -> str:
    """Where a rank that advertises an address listens. Behind a mapping, that is not its own."""
    return advertised.host if keeps_to_loopback(options) else names.every_interface()
