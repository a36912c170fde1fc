"""From formed links to a running session. All but `alone` run on the service loop."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from nuvec.config.options import Backend, Options
from nuvec.engines.base import Engine, Settings
from nuvec.engines.choice import check_links, choose_engine
from nuvec.engines.native import NativeEngine
from nuvec.net.network import Link, Network
from nuvec.observe import tracing
from nuvec.observe.asking import survey_of
from nuvec.plans.moves import Place
from nuvec.protocol.communicator import Job
from nuvec.protocol.mlx import MlxRank
from nuvec.protocol.rank import Rank
from nuvec.runtime import process
from nuvec.runtime.host import LoneHost
from nuvec.runtime.service_host import Closable, ServiceHost
from nuvec.runtime.session import Session
from nuvec.runtime.waiting.waiters import cancels_of


class Cables(Closable, Protocol):
    @property
    def transport(self) -> object: ...


class Formed(NamedTuple):
    """A running session, and what its plans have to know of the links."""

    session: Session
    place: Place
    is_direct: bool = False  # there are extra links for small collectives
    mlx_wires: int = 0  # how many of MLX's wires there are, if the ring is MLX's


def alone(options: Options, backend: Backend) -> Formed:
    from nuvec.engines.lone import LoneEngine

    rank = Rank(Job(0, ("",), options.timeout, cancels_of), set(), in_a_ring=False)
    return Formed(Session(rank, LoneEngine(), LoneHost(), options, backend), Place(0, 1))


def on_ring(network: Network, options: Options) -> Formed:
    try:
        return (_on_mlx_ring if options.wire == "mlx" else _on_own_ring)(network, options)
    except BaseException:
        network.close()
        raise


def on_cables(
    network: Network, options: Options, cables: Mapping[int, Cables], *, mesh: bool
) -> Formed:
    """`network` has the side channel. The group closes it and the cables when it ends."""
    if network.size == 1:
        network.close()
        return alone(options, Backend.JACCL)
    engine = NativeEngine(Settings(network.rank, network.size, options.timeout))
    for link in network.links:
        engine.attach(link.peer, link, founding=True)
    for peer, each in cables.items():
        engine.attach_cables(peer, each.transport)
    rank = Rank(_job(network, options), set(cables), in_a_ring=False)
    everyone = range(network.size)
    session = _start(rank, engine, network, options, Backend.JACCL, everyone, cables.values())
    place = Place(network.rank, network.size, mesh, options.invariant)
    return Formed(session, place)


def _on_own_ring(network: Network, options: Options) -> Formed:
    engine = _engine(network, options, Settings(network.rank, network.size, options.timeout))
    links, everyone = (*network.links, *network.extra_links), range(network.size)
    for link in links:
        engine.attach(link.peer, link, founding=True)
    rank = Rank(_job(network, options), {link.peer for link in links}, in_a_ring=network.size > 2)
    session = _start(rank, engine, network, options, Backend.RING, everyone)
    place = Place(network.rank, network.size, invariant=options.invariant)
    return Formed(session, place, is_direct=bool(network.extra_links))


def _on_mlx_ring(network: Network, options: Options) -> Formed:
    """Each socket is a link of its own: wire w's left one is 2w, and its right one 2w + 1."""
    wires = len(network.links[0].data)
    links = [
        Link(side.peer, (side.data[wire],), (), options.timeout)
        for wire in range(wires)
        for side in network.links
    ]
    engine = _engine(network, options, Settings(0, len(links), options.timeout, framed=False))
    for index, link in enumerate(links):
        engine.attach(index, link, founding=True)
    peers = [link.peer for link in links]
    rank = MlxRank(_job(network, options), peers)
    session = _start(rank, engine, network, options, Backend.RING, peers)
    return Formed(session, Place(network.rank, network.size), mlx_wires=wires)


def _engine(network: Network, options: Options, settings: Settings) -> Engine:
    if choose_engine(options, network.needs_stream_engine).name == "native":
        check_links(network.links, "the native engine")  # The other end may have insisted.
        return NativeEngine(settings)
    from nuvec.engines.stream.engine import StreamEngine

    return StreamEngine(settings)


def _job(network: Network, options: Options) -> Job:
    return Job(network.rank, tuple(network.addresses), options.timeout, cancels_of)


def _start(
    rank: Rank,
    engine: Engine,
    network: Network,
    options: Options,
    backend: Backend,
    peers: Sequence[int],
    cables: Iterable[Closable] = (),
) -> Session:
    session = Session(rank, engine, ServiceHost(engine, network, cables), options, backend, peers)
    links = (*network.links, *network.extra_links)
    session.sharing.update(link.peer for link in links if link.memory)
    rank.job_ranks = network.job_ranks
    tracing.record_if_asked(session)
    session.start()
    network.on_link, network.on_error = session.on_link, session.crash
    network.survey = partial(survey_of, session)
    process.sessions.add(session)
    return session
