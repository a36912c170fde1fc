"""False announcements cannot crowd out a true one. Nothing here opens a socket."""

import asyncio
from ipaddress import ip_network

import anyio
import pytest

from nuvec.config.addresses import DISCOVERY_PORTS, Address
from nuvec.forming.discovery.leads import Leads
from nuvec.net.mdns import Announcement

TRUE = Address("192.0.2.1", DISCOVERY_PORTS[0])
FLOODS = {
    "ports of the true host": [Address(TRUE.host, port) for port in range(1, 300)],
    "all of its network": [Address(f"192.0.2.{n}", 1) for n in range(2, 255)],
    "link-local hosts": [Address(f"fe80::{n:x}%en0", 1) for n in range(300)],
    "hosts from nowhere": [Address(f"10.0.{n // 256}.{n % 256}", 1) for n in range(300)],
}


async def dials_before(wanted, false, turns):
    """How many dials begin before the one to `wanted`, while the flood never lets up."""
    dialled = []

    async def follow(lead):
        dialled.append(lead.address)
        await asyncio.sleep(0.001)

    async with anyio.create_task_group() as tasks:
        leads = Leads(follow, tasks)
        leads.subnets = [ip_network("192.0.2.0/24")]
        while wanted not in dialled and len(dialled) < 2000:
            for address in turns([*false, wanted]):
                leads.add(Announcement(address, {}))
            await asyncio.sleep(0.001)
        tasks.cancel_scope.cancel()
    return dialled.index(wanted)


@pytest.mark.parametrize("flood", FLOODS)
async def test_a_true_lead_waits_for_no_more_than_one_turn_of_its_own_network(flood):
    limit = 254 if flood == "all of its network" else 32
    assert await dials_before(TRUE, FLOODS[flood], list) < limit


async def test_senders_that_fill_a_network_give_up_their_places():
    rounds = iter(range(10**6))

    def turns(heard):  # The true one comes too late at first, and in time later.
        return heard[::-1] if next(rounds) else heard

    wanted = Address("fe80::ffff%en0", TRUE.port)
    assert await dials_before(wanted, FLOODS["link-local hosts"], turns) < 600
