"""What the ranks run in tests of forming with few descriptors to spare."""

import asyncio
import contextlib
import os
import resource

import nuvec
from nuvec.api import backends
from nuvec.config import environment
from nuvec.net import listener, service

_LIMIT = 128


@contextlib.contextmanager
def only_spare(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (_LIMIT, limits[1]))
    held = []
    with contextlib.suppress(OSError):
        while True:
            held.append(os.dup(0))
    for _ in range(count):
        os.close(held.pop())
    try:
        yield
    finally:
        for descriptor in held:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def _open_count():
    return len(os.listdir("/dev/fd"))


async def _form():
    setup = environment.describe(nuvec.Backend.ANY, strict=True, last_read={})
    forming = service.spawn(backends.cache().form(setup, nuvec.Options.from_env()))
    return await asyncio.wrap_future(forming)


async def form_with_ever_more_to_spare():
    """Returns the error for each number from 0 up to the first with which a group forms."""
    listener._RETRY_PAUSE = 0.005
    errors = []
    while True:
        had_loop, before = service._loop is not None, _open_count()
        try:
            with only_spare(len(errors)):
                group = await _form()
        except nuvec.PeerLostError:
            continue  # the other rank was still in the last attempt
        except nuvec.ConfigError as error:
            errors.append(str(error))
            if had_loop or service._loop is None:  # the loop's own stay open
                assert _open_count() == before, f"{len(errors) - 1} to spare: a leak"
        else:
            await group.aclose()
            return errors


async def form_again_and_again():
    while True:
        with contextlib.suppress(nuvec.NuvecError):
            group = await _form()
            if os.environ["NUVEC_DISTRIBUTED_WIRE"] != "mlx":  # which would not notice the end
                await group.wait_failed()
            await group.aclose()
