"""Joins the protocol to an engine, and to the program's tasks and threads.

queue.py          the one way of a call into the engine, and out of it again
session.py        owns the lock. Every event goes through it
driver.py         gives the protocol the engine's events, and carries out its actions
operations.py     a call's arrays, and the wait for its end
parts.py          a collective of several transfers, as for a tree
splitting.py      runs the two parts of a split
inbox.py          the engine's receives for one mailbox
own_messages.py   what a rank sends to itself
strands.py      the calls that native code makes alone, as under MLX
healing.py        what ties a session to a job that heals
injection.py      the faults of `nuvec.testing`
host.py           what the session needs of the world: a clock, a timer and links
service_host.py   that, on the service loop
process.py        exiting and forking
exiting.py        nuvec's turn at exit, which is taken before the rest is loaded
waiting/          the coroutine that a call returns, sleeping, Ctrl-C, and worker threads
"""
