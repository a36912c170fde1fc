"""Rank 0 takes requests, and every rank works on each: one by one, or in batches.

NuvecError
├── OverloadedError       too many requests are running and waiting
├── UnavailableError      a rank is missing or hangs, or the service is not running
└── HandlerError          the handler or the step failed; .rank, where it did
"""

from nuvec.serving.asgi import CancelOnDisconnect
from nuvec.serving.base import ServiceHealth
from nuvec.serving.errors import HandlerError, OverloadedError, UnavailableError
from nuvec.serving.sequence import Sequence
from nuvec.serving.service import BatchService, Service
from nuvec.serving.threads import run_sync

__all__ = [
    "BatchService",
    "CancelOnDisconnect",
    "HandlerError",
    "OverloadedError",
    "Sequence",
    "Service",
    "ServiceHealth",
    "UnavailableError",
    "run_sync",
]
