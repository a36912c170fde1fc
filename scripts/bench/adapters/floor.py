"""The floor: floor.c on plain sockets, timed from inside C. Only float32 `all_sum`, in place."""

import ctypes
import json
import os
import shlex
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from nuvec.arrays.dtypes import NDArray
from scripts.bench.adapters import Adapter, Call
from scripts.bench.case import Case


class Floor(Adapter):
    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as directory:
            library, source = Path(directory, "floor.so"), Path(__file__).with_suffix(".c")
            compiler = shlex.split(os.environ.get("CC", "cc"))
            flags = ["-std=c11", "-O3", "-march=native", "-shared", "-fPIC"]
            subprocess.run([*compiler, *flags, source, "-o", library], check=True)
            self._all_sum = ctypes.CDLL(str(library), use_errno=True).timed_all_sum
        self._all_sum.restype = ctypes.c_double
        self._seconds = 0.0

    async def form(self) -> None:
        hosts = json.loads(Path(os.environ["MLX_HOSTFILE"]).read_text())
        addresses = [(host, int(port)) for host, port in (wires[0].split(":") for wires in hosts)]
        self.rank, self.size = int(os.environ["MLX_RANK"]), len(hosts)
        partners = [self.rank ^ (1 << level) for level in range(self.size.bit_length() - 1)]
        links = {}
        with socket.create_server(addresses[self.rank]) as listener:
            for partner in partners:
                if partner < self.rank:
                    links[partner] = _dial(addresses[partner])
                    links[partner].sendall(bytes([self.rank]))
            while len(links) < len(partners):
                link, _ = listener.accept()
                links[link.recv(1)[0]] = link
        self._links = [links[partner] for partner in partners]
        for link in self._links:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.setblocking(False)
        self._descriptors = (ctypes.c_int * len(partners))(*(s.fileno() for s in self._links))

    async def close(self) -> None:
        for link in self._links:
            link.close()

    async def barrier(self) -> None:
        self._sum(np.zeros(1, np.float32))

    def bind(self, case: Case, x: NDArray, out: NDArray) -> Call:
        return lambda: self._sum(x)

    def own_timing(self) -> float:
        return self._seconds

    def _sum(self, x: NDArray) -> NDArray:
        data, count = ctypes.c_void_p(x.ctypes.data), ctypes.c_size_t(x.size)
        self._seconds = self._all_sum(self._descriptors, len(self._links), self.rank, data, count)
        if self._seconds < 0:
            raise ConnectionError(os.strerror(ctypes.get_errno()))
        return x


def _dial(address: tuple[str, int]) -> socket.socket:
    deadline = time.monotonic() + 30
    while True:
        try:
            return socket.create_connection(address)
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)


ADAPTER = Floor
