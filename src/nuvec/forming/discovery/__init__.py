"""Finding a job's other processes, for a ring with no hostfile. It yields ranks and addresses.

leads.py      addresses that may be a process of the job, from announcements and from `peers`
mesh.py       links to those that prove the key, over which every profile reaches everyone
link.py       one such link
wires.py      one address for each network that two processes share
seating.py    from the profiles to ranks, with no I/O
seeker.py     one process's wait for its rank, and what it says when that fails
"""
