"""From the description of a job to a running session. It all runs on the service loop.

tcp.py, jaccl.py     one backend's steps, from first to last
assemble.py          from links to an engine and a session

addresses.py         where to listen and to dial, agreed over a store
rendezvous.py        a ring that meets at rank 0; `status_port.py` lets `nuvec status` find it
discovery/           a ring whose processes find each other
star.py              every rank links to rank 0, and `all_gather.py` passes values over that

ring.py, mlx.py      the links between neighbours, on nuvec's wire and on MLX's
extra_links.py       those for small collectives
direct.py            those that are made later, on demand
forming.py           what all of these share; `exchange.py` passes their statuses

healing.py           one group after another, with `min_size`
member.py            who is in the next, over `membership_link.py` and by `directory.py`
"""
