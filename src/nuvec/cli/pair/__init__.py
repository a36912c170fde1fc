"""Give this machine's key to another, by a short code.

  nuvec pair         on the machine that has the key; it makes one if there is none
  nuvec pair CODE    on the other machine, with the code that the first has printed

A code works once. It ends after one wrong guess, or ten minutes.
"""

import argparse
import contextlib
import time

import anyio

from nuvec.cli.arguments import UsageError
from nuvec.cli.pair import key_file, meeting
from nuvec.cli.pair.codes import Code
from nuvec.cli.pair.exchange import MAX_KEY_BYTES, Exchange, NotAuthenticError, Outcome
from nuvec.config.addresses import Address
from nuvec.config.keys import USER_FILE
from nuvec.net import macos, sockets

CODE_SECONDS = 600.0
_AGAIN_HERE = "That code is used up. Run `nuvec pair` again for a new one."
_AGAIN_THERE = "Run `nuvec pair` again on the other machine for a new code"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("code", nargs="*", metavar="CODE", help="as printed, in any letter case")
    add("--address", metavar="HOST", help="the other machine, where multicast does not find it")
    add("--force", action="store_true", help="replace a different key")


def run(args: argparse.Namespace) -> int:
    if args.code:
        code = Code.parse("".join(args.code))
        address = None if args.address is None else Address.parse_advertised(args.address)
        anyio.run(_fetch, code, address, args.force)
    elif args.address is not None or args.force:
        raise UsageError("--address and --force go with a CODE, on the machine that gets the key.")
    else:
        anyio.run(_offer)
    return 0


async def _offer() -> None:
    key = key_file.read_or_make()
    if len(key.encode()) > MAX_KEY_BYTES:
        raise _failure(f"the key in {USER_FILE} is over {MAX_KEY_BYTES} bytes. Copy that file.")
    key_file.check_use(key)
    exchange, source = await _wait_for_guess()
    with contextlib.closing(exchange):
        try:
            name = f"{exchange.judge_guess()} ({source.host})"
        except NotAuthenticError:
            raise _failure(
                f"{source.host} gave a wrong code, or its traffic was altered. It got no key. "
                + _AGAIN_HERE
            ) from None
        try:
            with anyio.fail_after(meeting.ANSWER_SECONDS):
                outcome = await exchange.send_key(key)
        except OSError:
            raise _failure(
                f"{name} had the right code, but has not confirmed that it got the key. "
                + _AGAIN_HERE
            ) from None
    if outcome is Outcome.KEPT_ANOTHER:
        raise _failure(
            f"{name} has a different key, and has kept it. To replace it, run `nuvec pair` again, "
            "and add --force there."
        )
    if outcome is Outcome.NOT_WRITTEN:
        raise _failure(f"{name} could not write its key file. {_AGAIN_HERE}")
    print(f"Paired with {name}, which has this machine's key.")


async def _wait_for_guess() -> tuple[Exchange, Address]:
    expiry = time.time() + CODE_SECONDS  # The loop's clock stops while a laptop sleeps.
    with meeting.listening() as (code, listener), anyio.move_on_after(CODE_SECONDS):
        print(f"On the other machine, within ten minutes, run:\n\n    nuvec pair {code}\n")
        print("Waiting for it.", flush=True)
        exchange, source = await meeting.first_guess(listener, code)
        if time.time() < expiry:
            return exchange, source
        exchange.close()
    raise _failure("the code was not used within ten minutes. Run `nuvec pair` again.")


async def _fetch(code: Code, address: Address | None, force: bool) -> None:
    old = key_file.read_before_fetching(force)
    exchange, address = await _reach(code, address)
    with contextlib.closing(exchange):
        try:
            with anyio.fail_after(meeting.ANSWER_SECONDS):
                name, key = await exchange.fetch_key()
        except OSError:
            raise _failure(
                f"{address.host} gave no key: the code is wrong or used, or the traffic was cut or "
                f"altered. {_AGAIN_THERE}."
            ) from None
        name = f"{name} ({address.host})"
        outcome = Outcome.NOT_WRITTEN
        try:
            outcome = _keep(key, old, force)
        finally:
            with contextlib.suppress(OSError):
                await exchange.send_outcome(outcome)
    if outcome is Outcome.KEPT_ANOTHER:
        raise _failure(
            f"{name} has a different key from the one in {USER_FILE}, which is unchanged. "
            f"{_AGAIN_THERE}, and add --force here to replace it."
        )
    key_file.check_use(key)
    when = "is now" if outcome is Outcome.WRITTEN else "was already"
    print(f"Paired with {name}. Its key {when} in {USER_FILE}.")


async def _reach(code: Code, address: Address | None) -> tuple[Exchange, Address]:
    if address is None:
        try:
            return await meeting.find(code)
        except OSError as error:
            allow = f" On this Mac, {macos.ALLOW_LOCAL_NETWORK}." * macos.is_this_machine()
            raise _failure(
                f"found nobody waiting with that code ({error}). Check the code, that `nuvec pair` "
                "is still running on the other machine, and its firewall. Where multicast does not "
                f"pass, as over a VPN, add --address and that machine's address.{allow}"
            ) from None
    address = Address(address.host, address.port or code.port)
    try:
        return await meeting.greeted(address, code), address
    except OSError as error:
        raise _failure(
            f"nobody is waiting with that code at {address} ({sockets.explain(error)}). Check the "
            "code and the address, that `nuvec pair` is still running there, and its firewall."
        ) from None


def _keep(key: str, old: str | None, force: bool) -> Outcome:
    if key == old:
        return Outcome.HAD_IT
    if (old is None or force) and key_file.write(key, replace=force):
        return Outcome.WRITTEN
    return Outcome.KEPT_ANOTHER


def _failure(message: str) -> UsageError:
    return UsageError(message, status=1)
