"""The real protocol and session for 2 to 8 ranks, on a fake clock and network.

One seed fixes the program, its faults and every delay, so a failure repeats exactly.

scenario.py  what the ranks do, and what goes wrong, as data
world.py     the clock, and the links between ranks
engine.py    an engine that keeps the contract's rules with no bytes and no threads
host.py      timers, dialling and closing
program.py   one rank's run of a scenario
checks.py    running a scenario, and what must hold afterwards
healing.py   the membership protocol, under partitions, crashes and returns
wires.py     one link, over wires that are lost, flap and slow down
shrink.py    from a failing scenario to a short one
mutants.py   faults to put into the protocol, to show that the checks can fail
"""
