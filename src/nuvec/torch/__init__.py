"""The backend behind `dist.init_process_group("nuvec")`. Nothing in here is public.

process_group   what torch is given for a new group
backend         the methods that torch calls
tools           shows the calls to torch's profiler and modes, and hides them from its compiler
collectives     each call, from torch's tensors to nuvec's arrays and back
tensors         a tensor's memory as a flat array
work            the handle of a call in flight
progress        ends the calls that nobody waits for
forming, store  finding the other ranks
"""
