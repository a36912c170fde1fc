import inspect

import numpy as np

import nuvec
from nuvec.api import shortcuts
from scripts import write_stubs


def test_every_call_exists_at_module_level_with_its_docstring_and_a_group_keyword():
    assert {"all_reduce", "scatter", "split", "recv"} <= {*shortcuts.__all__} <= {*nuvec.__all__}
    for name in shortcuts.__all__:
        function, method = getattr(nuvec, name), getattr(nuvec.Group, name)
        assert (function.__name__, function.__doc__) == (name, method.__doc__) and method.__doc__
        parameters = dict(inspect.signature(function).parameters)
        assert parameters.pop("group").default is None
        assert [*parameters.values()] == [*inspect.signature(method).parameters.values()][1:]


def test_a_module_level_call_passes_its_arguments_on():
    x, group = np.arange(3.0), nuvec.Group.single()
    call = nuvec.reduce_scatter(x, op="mean", counts=[3], group=group, tag="t")
    assert nuvec.wait(call).tolist() == x.tolist()


def test_the_stub_is_up_to_date():
    assert write_stubs.STUB.read_text() == write_stubs.stub(), "run `make stubs`"
