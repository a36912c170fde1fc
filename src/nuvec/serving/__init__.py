"""Rank 0 takes requests, and every rank works on each: one by one, or in batches.

NuvecError
├── OverloadedError       too many requests are running and waiting
│   └── OverBudgetError   this one costs more than the whole budget
├── UnavailableError      a rank is missing or hangs, or the service is not running
└── HandlerError          the handler or the step failed; .rank, and .type_name
"""

from nuvec.serving.asgi import CancelOnDisconnect
from nuvec.serving.base import ServiceHealth
from nuvec.serving.errors import HandlerError, OverBudgetError, OverloadedError, UnavailableError
from nuvec.serving.sequence import Sequence
from nuvec.serving.service import BatchService, Service
from nuvec.serving.threads import run_sync

__all__ = [
    "BatchService",
    "CancelOnDisconnect",
    "HandlerError",
    "OverBudgetError",
    "OverloadedError",
    "Sequence",
    "Service",
    "ServiceHealth",
    "UnavailableError",
    "run_sync",
]
