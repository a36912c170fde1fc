"""The dtypes that can be reduced, in the kernels' order.

This loads ml_dtypes, which is slow, so keep it out of modules that ranks in processes import.
"""

from nuvec.arrays import dtypes

REDUCIBLE = tuple(map(dtypes.named, dtypes.ELEMENTS))
ELEMENTS = tuple(dtype for dtype in REDUCIBLE if dtype.kind != "c")
BFLOAT16 = dtypes.named("bfloat16")
