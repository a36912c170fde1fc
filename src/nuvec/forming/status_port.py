"""Lets `nuvec status` find rank 0 from the rendezvous or coordinator, all that it knows."""

import contextlib
import logging
import os
from collections.abc import Callable, Sequence

from nuvec.config.options import Options
from nuvec.forming.forming import new_terms
from nuvec.net import names, port_lookup, service, sockets
from nuvec.net.listener import Handlers, Listener, status_handlers
from nuvec.net.network import Network
from nuvec.net.pending import PendingLink
from nuvec.net.stream import close_socket
from nuvec.wire.handshake import Purpose, Verdict

logger = logging.getLogger("nuvec")

# By the port where the ranks met, what stops serving there. Owned by the service loop.
_serving: dict[int, Callable[[], None]] = {}
os.register_at_fork(after_in_child=_serving.clear)


def give_way(port: int) -> None:
    """To a later group of this process that meets at the same port."""
    if stop := _serving.get(port):
        stop()


async def serve(
    network: Network, met_at: Sequence[names.Endpoint], options: Options, *, mapped: bool = False
) -> None:
    """Until the group ends. `met_at` is where this rank has listened for the others, if it did.

    The TCP port stays free, unless it is `mapped`: then no other can be reached from outside.
    """
    if not met_at or network.size == 1:
        return
    port, opened = met_at[0][1][1], contextlib.ExitStack()
    give_way(port)

    def stop() -> None:
        if _serving.get(port) is stop:
            del _serving[port]
        opened.close()

    def give_up(error: Exception) -> None:
        logger.info("`nuvec status` cannot find this job by port %d: %s", port, error)
        stop()

    # As a formed ring does, it tells ranks that are forming the next group to try again.
    terms = new_terms(Purpose.DIRECT, 0, network.size, 1, options)
    handlers = Handlers(terms, lambda caller: Verdict.BUSY, PendingLink.close, give_up)
    _serving[port] = network.on_stop_listening = stop
    try:
        for family, sockaddr in met_at:
            own = (sockaddr[0], port if mapped else 0, *sockaddr[2:])
            bound = sockets.bind((family, own), options)
            listener = Listener(handlers, options, [bound])
            opened.callback(listener.close)
            listener.also_serve(status_handlers(terms, lambda everyone: network.survey(everyone)))
            await listener.open([])
            if not mapped:
                questions = sockets.bind_datagrams((family, sockaddr), options)
                opened.callback(close_socket, questions)
                service.spawn(port_lookup.answer(questions, bound.getsockname()[1]))
    except Exception as error:
        give_up(error)
