"""A rank's rules, as state machines: events come in as method calls, and actions go out as data.

Nothing here touches a lock, a clock, a thread, a socket or an engine, so a simulation can run it.

    Rank                      rank.py              routes events; makes and ends communicators
    ├── FailureDetector       failure_detector.py  who is lost
    ├── Timeouts              timeouts.py          what becomes of a call whose time is up
    ├── Split                 split.py             the two calls that make a new communicator
    └── Communicator          communicator.py      one group's calls, and its health
        ├── Lifecycle         lifecycle.py         closing and failing
        ├── TaskGuard         task_guard.py        untagged collectives belong to one task at a time
        ├── TagTable          tags.py              where each call stands among its tag's
        │   ├── Mailbox       matching.py          which receive gets which message
        │   └── TagMap        tag_map.py           a number for each of very many tags
        ├── Trimmer           trimming.py          forgetting tags that are no longer used
        ├── Tagging           tagging.py           which block each call belongs to
        │   └── Abort         aborts.py            giving up a block, on every rank
        │       └── Rounds    abort_round.py       agreeing on what was given up
        ├── RequestTable      request_table.py     the calls in flight
        │   ├── Window        flow_control.py      how much may be sent unasked
        │   └── Deadlines     deadlines.py         when time is up, and who has not arrived
        ├── Departures        departures.py        who has left, and what can still finish
        ├── Absences          absences.py          ending the calls that need an absent rank
        │   └── RollCall      roll_call.py         errors that wait, in case a rank is lost
        └── Relay             relay.py             notices to the other ranks

`requests.py` has the records of calls and blocks, `actions.py` what comes out, and `causes.py` the
words of the errors. `dispatch.py` hands out a communicator's notices. `wildcard.py` has the receive
from any rank, and `mlx.py` has the rank and the communicator of MLX's wire. `snapshot.py` says what
a rank is doing, and `diagnosis.py` and `arrivals.py` add all ranks' snapshots up to what
`status.py` describes.
"""
