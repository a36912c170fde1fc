import pytest

from nuvec.forming import extra_links
from nuvec.forming.ring import form_ring
from tests.support.forming import (
    Proxy,
    Server,
    assert_joined,
    assert_ring,
    formed,
    on_service_loop,
    open_sockets,
    options,
    read_to_end,
    until,
)

OPTIONS = options(extra_links=True, shared_memory=False)


async def ring_where(hosts, view):
    """A ring in which rank 0's file has `view` for rank 2."""
    files = [[*hosts[:2], view, *hosts[3:]], *[hosts] * (len(hosts) - 1)]
    return await formed(*(form_ring(file, rank, OPTIONS) for rank, file in enumerate(files)))


@on_service_loop
async def test_partners_are_linked_once_formed_by_the_first_address_that_works(ports):
    hosts = ports.hosts(5)
    with await ring_where(hosts, [ports.address(), *hosts[2]]) as networks:
        links = {(each.rank, link.peer): link for each in networks for link in each.extra_links}
        assert set(links) == {(rank, (rank + far) % 5) for rank in range(5) for far in (2, 3)}
        for (rank, peer), link in links.items():
            await assert_joined(link, links[peer, rank])


@pytest.mark.parametrize("route", ["refuses", "is silent", "drops large packets"])
@on_service_loop
async def test_one_bad_route_leaves_every_rank_on_the_ring_with_no_extra_link(
    ports, monkeypatch, caplog, route
):
    monkeypatch.setattr(extra_links, "PATIENCE", 1000 if route == "refuses" else 0.1)
    hosts, detour, unused = ports.hosts(5), ports.address(), ports.address()
    proxy = Proxy(detour if route == "drops large packets" else unused, hosts[2][0])
    proxy.tamper = lambda data: data if len(data) < 1400 else b""
    async with Server(detour, read_to_end) if route == "is silent" else proxy:
        before = len(open_sockets())
        with await ring_where(hosts, [detour]) as networks:
            assert not any(network.extra_links for network in networks)
            await until(lambda: len(open_sockets()) == before + 5 * 5)  # a listener and two links
            await assert_ring(networks)
    assert not caplog.text
