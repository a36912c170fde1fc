"""Joins the protocol to an engine, and to the program's tasks and threads.

session.py        the one class that takes the lock. Every call and every event goes through it
driver.py         gives the protocol the engine's events, and carries out its actions
inbox.py          the engine's receives for one mailbox
splitting.py      runs the two steps of a split
steps.py          a collective of several transfers, as for a tree
surveys.py        asks every rank what it is doing, and answers
operations.py     a call's arrays, and the wait for its end
any_reception.py  the same for a receive from any rank
fast_path.py      small calls that the native engine starts and ends with no Python
recipes.py        what that needs to repeat an earlier call
sequences.py      the calls that native code makes alone, as under MLX
healing.py        what ties a session to a job that heals
tracing.py        recording calls for `nuvec trace`, into the files of trace_files.py
call.py           the coroutine that a call returns, and `wait` for blocking code
blocking.py       which async functions `wait` may run with no loop
waiters.py        sleeping on asyncio, on trio or in a thread
ctrl_c.py         making Ctrl-C a cancel, wherever in a call it comes
collector.py      keeping the garbage collector out of nuvec's own steps
host.py           what the session needs of the world: a clock, a timer and links
service_host.py   that, on the service loop
process.py        exiting and forking
exiting.py        nuvec's turn at exit, which is taken before the rest is loaded
workers.py        threads that prepare inputs
"""
