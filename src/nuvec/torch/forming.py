"""The nuvec group behind one of torch's.

torch calls a backend only on a new group's members, so a part of the job cannot be `split` from
the whole. Each forms a ring of its own.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

import nuvec
from nuvec.api import backends
from nuvec.api.forming import check
from nuvec.api.internal import in_pieces, init_at, leave_out_of_stats
from nuvec.config import environment
from nuvec.config.options import Backend, Options, given
from nuvec.errors import ConfigError
from nuvec.torch.store import TorchStore

_PIECES_TAG = "torch.distributed/pieces"


@dataclass(frozen=True)
class Formed:
    group: nuvec.Group
    owned: nuvec.Group  # what to close in the end: `group`, or the one that it was split from
    options: Options
    owns_links: bool = True  # or shares them with a group that outlives it


def form(request: Any, carries_cuda: bool) -> Formed:
    """`request` is torch's `_DistributedBackendOptions`.

    Large reductions go in pieces if any rank has a CUDA device, which it may start to use later.
    On the host they only cost time, and on MPS each piece would wait for the whole stream.
    """
    formed = _connect(request)
    group = formed.group
    if "pieces" in given(formed.options):
        is_wanted = formed.options.pieces
    else:
        is_wanted = carries_cuda and torch.cuda.device_count() > 0
    leave_out_of_stats(group, _PIECES_TAG)
    try:
        call = group.all_max(is_wanted, tag=_PIECES_TAG, timeout=request.timeout.total_seconds())
        return replace(formed, group=in_pieces(group)) if nuvec.wait(call) else formed
    except BaseException:
        nuvec.wait(formed.owned.aclose())
        raise


def _connect(request: Any) -> Formed:
    rank, size, members = request.group_rank, request.group_size, request.global_ranks_in_group
    options = Options.from_env()
    if options.wire == "mlx":
        raise ConfigError(
            'wire="mlx" lacks calls that PyTorch needs. Unset NUVEC_DISTRIBUTED_WIRE.'
        )
    if options.min_size is not None:
        raise ConfigError(
            "torch.distributed fixes the number of ranks, so it cannot go with min_size. "
            "Unset NUVEC_DISTRIBUTED_MIN_SIZE."
        )
    if size == 1:
        group = nuvec.Group.single()
        return Formed(group, group, options)
    is_limited = "form_timeout" in given(options)
    seconds = options.form_timeout if is_limited else request.timeout.total_seconds()
    if setup := environment.complete_setup(Backend.ANY, None):
        if not members and (setup.size != size or setup.rank not in (rank, None)):
            raise ConfigError(
                f"torch makes this process rank {rank} of {size}, but nuvec's variables make it "
                f"rank {setup.rank} of {setup.size}. Make them agree, or unset nuvec's."
            )
        if not members or list(members) == list(range(setup.size)):
            return _from_the_job(request.group_id, options, seconds)
    check(Backend.RING, options)
    store = TorchStore(request.store, rank, size, seconds, options)
    group = nuvec.wait(init_at(store, options, members))
    return Formed(group, group, options)


def _from_the_job(name: str, options: Options, seconds: float) -> Formed:
    """A split of `init_backend`'s group, so that the program may use that one too."""
    before = list(backends.cache().groups.values())
    job = nuvec.wait(nuvec.init_backend(strict=True, options=Options(form_timeout=seconds)))
    is_ours = job not in before
    try:
        group = nuvec.wait(job.split(0, tag=f"torch.distributed/{name}", timeout=seconds))
    except BaseException:
        if is_ours:
            nuvec.wait(job.aclose())
        raise
    return Formed(group, job if is_ours else group, options, is_ours)
