import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from nuvec.models import building, sizes
from nuvec.models.architectures import BY_LAYERS, BY_TENSOR
from nuvec.models.splits import divide
from tests.system.models import tiny

LENGTH = 7  # No other axis of a tiny model's cache has it, and it is inside the window.


@pytest.fixture(autouse=True)
def quickly():
    mx.disable_compile()  # On a CPU, each kernel takes a C++ compiler seconds.
    yield
    mx.enable_compile()


@pytest.mark.parametrize("name", sorted(BY_LAYERS | BY_TENSOR))
def test_a_token_takes_no_more_cache_than_is_left_for_it(name):
    model = tiny.build(name)
    model(mx.ones((1, LENGTH), mx.int32), cache=(cache := make_prompt_cache(model)))
    arrays = [x for _, x in tree_flatten([each.state for each in cache]) if isinstance(x, mx.array)]
    taken = sum(x.nbytes / n for x in arrays for n in (LENGTH, 256) if n in x.shape[1:-1])
    headers = building.headers_of(building.parameters(model))
    assert taken <= sizes.of(headers, tiny.config_of(name), model).token_bytes


@pytest.mark.parametrize("name", sorted(BY_TENSOR))
def test_by_tensor_a_rank_holds_well_under_all_of_the_layers(name):
    model = tiny.build(name)
    cuts = divide(model, "tensor").shares([1, 1])[0].tensors
    layers = {path: x for path, x in building.parameters(model).items() if ".layers." in path}
    held = sum((cuts[path].take(x) if cuts[path] else x).nbytes for path, x in layers.items())
    assert held < 0.8 * sum(x.nbytes for x in layers.values())
