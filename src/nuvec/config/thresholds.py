"""Every number that trades one kind of speed for another, with the measurement that set it.

Figures are median µs from `python -m scripts.bench.sweep`, on the machine of docs/performance.md:
float32 `all_sum` on 2 native ranks over TCP, unless they say otherwise. Compare them only within
a comment.
"""

KIB = 1 << 10
MIB = 1 << 20

# The first five choose plans, so all ranks must agree: changing one changes the wire version.

# Two ranks swap whole arrays up to here. Against two phases: 341 to 363 at 1 MiB, 746 to 704 at 2.
PAIR_EXCHANGE_BYTES = MIB
# A ring of four swaps twice. Against two phases: 410 to 536 at 64 KiB, 427 to 425 at 128 KiB.
SQUARE_EXCHANGE_BYTES = 128 * KIB
# Others exchange whole arrays while each would receive this much. On 3 ranks, against two phases:
# 312 to 400 for 32 KiB arrays, 342 to 304 for 64 KiB. Only such calls take the direct route.
EXCHANGE_BYTES = 96 * KIB
# On the direct route, so many ranks do that in one round. More take log2 n, to bound the sockets.
ONE_ROUND_RANKS = 8
# How far a mesh rank sends ahead of the sums that come back. 32 MiB on 4 emulated ranks: 46,700
# with 512 KiB, 43,800 with 2 MiB, 46,000 with 8.
MESH_WINDOW_BYTES = 2 * MIB

# These two cut a tree into parts, so all ranks must agree on them too.

# Leaves up to here are packed. It equals COPY_BYTES, so a cancel copies larger ones off the loop.
SMALL_LEAF_BYTES = 256 * KIB
# The most that is packed into one part. A worker holds the GIL while it copies that much.
BUCKET_BYTES = 2 * MIB

# What a collective sends on a link before it hears from that peer, who may have to buffer it.
# 64 KiB to 1 MiB are within 11% of each other on loopback; this lasts 200 µs at 10 Gbit/s.
EAGER_BYTES = 256 * KIB
# The least that is passed on at a time. 4 to 256 KiB are within 5% on 4 ranks.
FORWARD_BYTES = 64 * KIB
# What the native engine offers in one write. A round trip of 16 MiB: 9,600 with 256 KiB, 7,700
# with 1 MiB, 8,200 with 4. A large operation that is still receiving offers one frame instead: a
# 16 MiB all_sum takes 10,400 that way, and 11,800 with 1 MiB.
BATCH_BYTES = MIB

# Each way of a link in shared memory; both ends must agree. At 1 MiB: 144 with 512 KiB, 122 with
# 1 MiB. At 4 MiB on 4 ranks: 4,580 and 3,680. With 4 MiB, both are slower again.
SHARED_BUFFER_BYTES = MIB

# A caller drives its own operation up to here. Against the engine's thread: 19 to 104 at 4 KiB,
# 679 to 773 at 2 MiB, 1,371 to 1,424 at 4 MiB.
INLINE_BYTES = 2 * MIB
# For the stream engine: 110 to 291 at 4 KiB, 829 to 1,079 at 1 MiB, 1,999 to 1,639 at 2.
STREAM_INLINE_BYTES = MIB
# How long a caller spins when nothing moves. At 1 MiB: 317 with 50 µs, 274 with 200 and with 800.
CALLER_SPIN_SECONDS = 200e-6
# How long a caller blocks its loop in all. At 2 MiB: 789 with 0.2 ms, 682 with 1 ms, 675 with 4.
CALLER_LIMIT_SECONDS = 1e-3
# How often calls that never have to wait let other tasks run. At 4 KiB: 28 if always, 27 with
# 0.1 ms, 23 with 1 ms, 24 with 10.
YIELD_SECONDS = 1e-3
# How long after a call the sockets are left to callers. At 4 KiB: 59 if never, 19 with 2 ms or 10.
STANDBY_SECONDS = 2e-3

# The engine's thread spins for this long before it sleeps. A round trip of 4 MiB: 2,058 if never,
# 1,860 with 50 µs or 500.
THREAD_SPIN_SECONDS = 50e-6
# Its spin on RDMA cables, after which a sender must wake it. 16 MiB, emulated: 4,180 with 0.2 ms,
# 3,490 with 2 ms, 3,590 with 20.
RDMA_SPIN_SECONDS = 2e-3

# The most that is packed or copied in one turn of the caller's loop. By timeit, packing a
# transposed array takes 100 µs for this much, about the cost of handing it to a thread.
COPY_BYTES = 256 * KIB
# The same for the arrays of a tree or an object, which are nearly always contiguous.
PACK_BYTES = 2 * MIB

# Freed results of this size and up go to the buffer pool. Against malloc, per allocating call:
# 23 to 22 at 4 KiB, 28 to 38 at 16 KiB, 103 to 259 at 256 KiB, 27,500 to 38,000 at 64 MiB.
POOL_LEAST_BYTES = 16 * KIB
# These two only bound the memory that a group keeps in the pool.
POOL_TOTAL_BYTES = 256 * MIB
POOL_SECONDS = 10.0

# With `Options.pieces`, a longer reduction is cut to this, so all ranks must agree on it. It is
# chosen to make a piece's copies short beside 16 MiB on the network, and was not timed on a GPU.
PIECE_BYTES = 4 * MIB
# The most that one call pins of the arrays that it stages whole. Libraries never unpin memory.
PINNED_BYTES = 64 * MIB
