"""nuvec from the main thread of a program with no event loop."""

import nuvec
from scripts.bench.adapters.nuvec_group import Nuvec


class Blocking(Nuvec):
    is_async = False
    wait = staticmethod(nuvec.wait)

    async def form(self) -> None:
        self.group = nuvec.wait(nuvec.init_backend(strict=True))
        self.rank, self.size = self.group.rank, self.group.size

    async def close(self) -> None:
        nuvec.wait(self.group.aclose())


ADAPTER = Blocking
