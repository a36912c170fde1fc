import platform

import numpy as np

from nuvec.arrays import dtypes


def test_x86s_long_double_does_not_pass_for_arms_on_the_wire():
    for dtype in map(np.dtype, (np.longdouble, np.clongdouble)):
        name = dtypes.name_of(dtype)
        assert name.endswith("_x87") == (platform.machine() == "x86_64")
        assert dtypes.named(name) == dtype
