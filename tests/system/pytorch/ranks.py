"""What the ranks of many tests run. None of it imports the backend: torch has to find that."""

import os
from datetime import timedelta

import torch
import torch._dynamo  # The optimizers import it, which takes each rank seconds.
import torch.distributed as dist

from tests.support.forming import KEY

HAS_BACKENDS = torch.__version__ >= (2, 14)  # that are written in Python

if torch.__version__ < (2, 13):  # The tests use the newer names.
    dist.all_gather_single = dist.all_gather_into_tensor
    dist.reduce_scatter_single = dist.reduce_scatter_tensor


def take_place(rank, size, variables):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), NUVEC_DISTRIBUTED_KEY=KEY)
    os.environ.update(LOCAL_RANK=str(rank), HF_HUB_OFFLINE="1")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    for name, value in variables.items():
        os.environ[f"NUVEC_DISTRIBUTED_{name.upper()}"] = str(value)


def init(backend, method, timeout=60):
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group(backend, method, timedelta(seconds=timeout), **place)


def destroy():
    dist.destroy_process_group()


def sum_ranks(length=1):
    x = torch.full((length,), dist.get_rank())
    dist.all_reduce(x)
    return int(x[0])


def outcome(function, *args):
    """The result, or the error's type, its cause's and its text. A cause cannot be pickled."""
    try:
        return function(*args)
    except Exception as error:
        return type(error).__name__, type(error.__cause__).__name__, str(error)
