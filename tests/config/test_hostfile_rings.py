"""Each shape of hostfile that people have, from the variables to a sum."""

import asyncio
import contextlib

import numpy as np
import pytest

from nuvec import Backend
from nuvec.api import forming
from nuvec.config import environment
from tests.support.forming import Proxy, on_service_loop, options
from tests.support.variables import Variables

X = np.arange(1 << 18)


@pytest.fixture
def sum_over(monkeypatch, tmp_path):
    """Takes each rank's file, which is deleted as soon as it has been read."""
    variables = Variables(monkeypatch, tmp_path)

    async def run(files):
        setups = []
        for rank, file in enumerate(files):
            variables(MLX_HOSTFILE=file, MLX_RANK=rank)
            setups.append(environment.describe(Backend.ANY, strict=True, last_read={}))
            variables.file("MLX_HOSTFILE").unlink()
        return await asyncio.gather(*map(summed, setups))

    return run


async def summed(setup):
    async with await forming.form(setup, options()) as group:
        return np.array_equal(await group.all_sum(X), setup.size * X)


@on_service_loop
async def test_three_ranks_use_both_of_their_wires(sum_over, ports):
    real, seen = ports.hosts(3, 2), ports.hosts(3, 2)
    proxies = [Proxy(seen[rank][wire], real[rank][wire]) for rank in range(3) for wire in range(2)]
    files = [
        [list(map(str, (real if peer == rank else seen)[peer])) for peer in range(3)]
        for rank in range(3)
    ]
    async with contextlib.AsyncExitStack() as stack:
        for proxy in proxies:
            await stack.enter_async_context(proxy)
        assert await sum_over(files) == [True] * 3
    for proxy in proxies:
        assert sum(map(len, proxy.sent + proxy.returned)) > X.nbytes / 100  # by its speed


@on_service_loop
async def test_names_and_both_ip_versions_share_a_ring(sum_over, ports):
    file = [[f"localhost:{ports.address().port}"], [f" {ports.address('::1')} "]]
    file.append([str(ports.address())])
    assert await sum_over([file] * 3) == [True] * 3
