"""The steps of one broadcast, which all ranks take together.

1. The root lists its files.
2. The others compare the files that they have with the root's, and plan their changes.
3. Each checks its plan against where the others' files are.
4. Each rank with something to change locks its path. Of ranks that share one, the first to do so
   writes for all. If another broadcast has a lock, all let go of theirs, wait, and start again.
5. The writers check their disks, and compare their partial files with the root's.
6. The root sends whatever any writer lacks. Only now does anything but a staging folder change.
"""

import itertools
import os
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from nuvec.api.group import Group
from nuvec.files import blocks, pipeline
from nuvec.files.background import Progress
from nuvec.files.destination import Changes, Destination
from nuvec.files.errors import trying_to
from nuvec.files.manifest import Manifest
from nuvec.files.peers import Introduction, Peers, meeting
from nuvec.files.pipeline import ChunkReader, Reader, read_chunk
from nuvec.files.places import Place
from nuvec.files.source import Source
from nuvec.files.survey import Survey
from nuvec.files.writer import Needs, Writer, discard_partials, remove_if_empty

Lengths = dict[int, int]  # bytes from the start of each file, by its place in the manifest
Digests = dict[int, list[bytes]]  # of the blocks of each file


@dataclass(frozen=True)
class Result:
    """The two counts of bytes add up to the size of the root's files."""

    files: int  # how many the root has
    bytes_received: int  # what this rank wrote of the data that was sent
    bytes_skipped: int  # what it had, under any name, or got from a rank that shares its path


def transfer(
    group: Group,
    path: bytes,
    root: int,
    introductions: list[Introduction],
    cancelled: threading.Event,
    progress: Progress,
) -> Result:
    shown = "files.broadcast", f"files.broadcast of {os.fsdecode(path)!r}"
    with meeting(group, introductions, cancelled, shown) as (peers, tag):
        return _Transfer(peers, path, root, progress).run(tag)


class _Transfer:
    def __init__(self, peers: Peers, path: bytes, root: int, progress: Progress) -> None:
        self._peers, self._root, self._progress = peers, root, progress
        self._source = Source(path) if peers.view.rank == root else None
        scan = partial(self._source.scan, peers.check) if self._source else None
        self._manifest: Manifest = peers.step(scan, Manifest)[root]
        self._manifest.check(root)
        self._destination = Destination(path, self._manifest)
        self._writer: Writer | None = None
        self._made: list[bytes] = []  # folders that hold only a staging folder so far
        self._received = 0

    def run(self, tag: str) -> Result:
        try:
            for attempt in itertools.count():
                if self._try(f"{tag} {attempt:020}".encode()):
                    break
                self._close_writer()
        except BaseException:
            self._close_writer()
            remove_if_empty(self._made)
            raise
        size = self._manifest.size
        self._progress(size, size)
        received = min(self._received, size)
        return Result(len(self._manifest.files), received, size - received)

    def _try(self, owner: bytes) -> bool:
        """Returns whether every rank has a copy now."""
        peers = self._peers
        survey = self._survey()
        peers.step(partial(self._lock, survey.changes, owner) if survey else None)
        if any(peers.step(partial(self._is_locked_out, owner))):
            self._wait_for_lock()
            return False
        self._copy()
        self._close_writer()
        peers.step(None)
        return not any(peers.step(survey.is_outdated if survey else None))

    def _survey(self) -> Survey | None:
        peers = self._peers
        if source := self._source:
            self._offer(lambda lengths: source.digests(lengths, peers.check))
            peers.step(source.place, Place)
            peers.step(None)
            return None
        survey = Survey(self._destination, peers.check)
        matching = self._compare(peers.attempt(survey.candidates) or {}, survey.read)
        places = peers.step(partial(survey.plan, matching), Place)
        peers.step(partial(survey.check, places, peers.view.rank))
        return survey

    def _offer(self, digests: Callable[[Lengths], Digests]) -> None:
        """The root's side of `_compare`."""
        if longest := self._longest({}):
            self._peers.step(partial(digests, longest), Digests)

    def _compare(self, own: Lengths, read: Reader | None) -> Lengths:
        """How much of each of these is the same as the root's, up to the end of a block."""
        peers, files, blob = self._peers, self._manifest.files, self._manifest.blob
        own = {
            file: length if length == files[file].size else length - length % blocks.BLOCK_BYTES
            for file, length in own.items()
        }
        if not self._longest({blob(file): length for file, length in own.items()}):
            return {}
        ours = peers.attempt(partial(self._hash, partial(read_chunk, read), own)) if read else None
        theirs = peers.step(None, Digests)[self._root]
        matching = {}
        for file, digests in (ours or {}).items():
            same = itertools.takewhile(bool, map(bytes.__eq__, digests, theirs[blob(file)]))
            matching[file] = min(own[file], sum(same) * blocks.BLOCK_BYTES)
        return matching

    def _longest(self, own: Lengths) -> Lengths:
        longest: Lengths = {}
        for lengths in self._peers.step(lambda: own, Lengths):
            longest |= {file: max(n, longest.get(file, 0)) for file, n in lengths.items()}
        return longest

    def _hash(self, read: ChunkReader, lengths: Lengths) -> Digests:
        return pipeline.hash_files(lengths, read, self._peers.check)

    def _lock(self, changes: Changes, owner: bytes) -> None:
        if changes:
            self._made = changes.above
            self._writer = Writer(self._destination, changes, self._peers.check)
            with trying_to("lock", self._destination.path):
                self._writer.staging.try_lock(owner)
        else:
            discard_partials(self._destination, changes, self._peers.check)

    def _is_locked_out(self, owner: bytes) -> bool:
        with trying_to("lock", self._destination.path):
            return bool(self._writer and not self._writer.staging.is_held_for(owner))

    def _wait_for_lock(self) -> None:
        """No rank waits while it holds a lock, so two broadcasts cannot wait for each other."""
        if self._writer and self._writer.staging.is_locked:
            self._close_writer()
        while True:
            time.sleep(random.SystemRandom().uniform(0, 0.1))  # or they could collide for ever
            self._peers.check()
            if not (self._writer and self._writer.staging.is_busy()):
                return

    def _copy(self) -> None:
        peers, files = self._peers, self._manifest.files
        writer = self._writer if self._writer and self._writer.staging.is_locked else None
        partials = (peers.attempt(writer.partials) if writer else None) or {}
        needs = peers.step(partial(writer.check, partials) if writer else None, Needs)
        others = [each for rank, each in enumerate(needs) if each and rank != peers.view.rank]
        matching: Lengths = {}
        if source := self._source:
            needed = {blob for each in others for blob in each.blobs}
            peers.attempt(partial(source.digests, needed, peers.check))
            self._offer(partial(self._hash, source.read_again))
        else:
            matching = self._compare(partials, writer.read if writer else None)
        first: Lengths = {}
        for starts in peers.step(
            partial(writer.plan, matching, others) if writer else None, Lengths
        ):
            first |= {file: min(n, first.get(file, n)) for file, n in (starts or {}).items()}
        self._made = []
        if writer:
            peers.attempt(writer.prepare)
        spans = [(file, start, files[file].size) for file, start in sorted(first.items())]
        size = self._manifest.size
        done = size - sum(end - start for _, start, end in spans)

        def advance(count: int) -> None:
            nonlocal done
            done += count
            self._progress(done, size)

        advance(0)
        read = source.read_again if source else None
        pipeline.send(peers, self._root, blocks.chunks(spans), read, writer, advance)

    def _close_writer(self) -> None:
        if writer := self._writer:
            self._writer = None
            self._received += writer.bytes_written
            writer.close()
