"""nuvec beside MLX's ring, gloo, MPICH and bare C. Run `python -m scripts.bench --help`.

__main__    the command
suites      what is compared with what; `shaped` (which needs root) and `delayed` are two more
rounds      takes turns between contenders, and summarises their samples
team        the processes of one contender, started as `contenders` says
worker      one such process: it times a `Case` through an adapter, in one of the `pacing` ways
forms       the forms that users' calls take, which `form_timing` runs in a worker
inputs      the arrays that go in, and the check on what comes out
targets     ratios against their limits
report      JSON, tables and the plot

files, imports, mlx_programs, pytorch, services, serving, sweep, trees and wires are commands of
their own.
"""
