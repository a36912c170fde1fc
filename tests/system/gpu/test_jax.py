"""JAX's arrays, on its last device: a GPU where it has one, or else the second of two CPUs."""

import asyncio

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.clusters import NATIVE, running

jax.config.update("jax_num_cpu_devices", 2)


def put(values):
    return jax.device_put(values, jax.devices()[-1])


def assert_on_device(actual, expected):
    assert (actual.devices(), actual.dtype) == ({jax.devices()[-1]}, expected.dtype)
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int8, jnp.complex64])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 2), (1100, 1000)])
async def test_a_result_is_on_the_inputs_device(dtype, shape):
    values = (np.arange(np.prod(shape)).reshape(shape) % 7).astype(dtype)
    async with running(NATIVE, 2, pieces=True) as (first, second):
        x = put(values.T).T  # It is still being computed.
        total, _ = await asyncio.gather(first.all_sum(x), second.all_sum(values))
        assert_on_device(total, values + values)
        await asyncio.gather(first.send(x, 1), second.send(values, 0))
        assert_on_device(await first.recv_like(x, 1), values)
        assert np.array_equal(await second.recv_array(0), values)


async def test_a_tree_of_gradients():
    weights = {"w": put(np.ones((300, 300), np.float32)), "b": put(np.ones(3, np.float32))}
    gradients = jax.jit(jax.grad(lambda tree: (tree["w"] ** 2).sum() / 2 + tree["b"] @ tree["b"]))(
        weights
    )
    others = jax.tree.map(lambda leaf: 3 * np.asarray(leaf), gradients)
    async with running(NATIVE, 2) as (first, second):
        calls = first.all_reduce(gradients, "mean"), second.all_reduce(others, "mean")
        mean, _ = await asyncio.gather(*calls)
    assert_on_device(mean["w"], np.full((300, 300), 2, np.float32))
    assert_on_device(mean["b"], np.full(3, 4, np.float32))


async def test_what_cannot_come_back_as_it_went_is_refused():
    x, gone = put(np.ones(2, np.float32)), jnp.ones(2)
    gone.delete()
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), "axis")
    spread = jax.device_put(x, jax.NamedSharding(mesh, jax.sharding.PartitionSpec("axis")))
    async with running(NATIVE, 1) as (group,):
        for error, words, call in [
            (TypeError, "cannot be traced", lambda: jax.jit(group.all_sum)(x)),
            (TypeError, "never changes", lambda: group.all_sum(x, x)),
            (TypeError, "lies on 2 devices", lambda: group.all_sum(spread)),
            (TypeError, "key_data", lambda: group.broadcast(jax.random.key(0))),
            (TypeError, "would arrive on the host", lambda: group.all_gather_object([x])),
            (ValueError, "deleted", lambda: group.all_sum(gone)),
        ]:
            with pytest.raises(error, match=words):
                call()
        await group.send(np.ones(2), 0)
        with pytest.raises(TypeError, match="float64 that came to 32 bits"):
            await group.recv_array(0, like=x)
        assert (await group.recv_array(0, timeout=30)).tolist() == [1, 1]
