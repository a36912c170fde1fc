"""Arithmetic on spans: the ranges of a tag's positions that are aborted."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from nuvec.protocol.calls.requests import ALL, Block, Request
from nuvec.wire.notices import Span


def is_trailing(block: Block) -> bool:
    """Whether it is plain, and has a call in flight after its last collective.

    With no exit to show where it ends, that call belongs with the collective that comes next.
    """
    if block.plain and block.depth and block.requests:
        return next(reversed(block.requests)).position == block.end
    return block.trailing


def extent(block: Block) -> tuple[int, int]:
    """The positions that a block covers. With no collective, it covers that of its next one."""
    return block.start, block.end + (block.end == block.start or is_trailing(block))


def span_of(block: Block) -> Span:
    assert block.cause is not None
    return Span(
        *extent(block), block.cause, block.plain, block.index, block.follows_plain, block.culprit
    )


def covers(span: Span, block: Block) -> bool:
    start, end = extent(block)
    # A trim can cut a run of plain calls in two, so one that only touches is the same run.
    return start < span.end + (span.plain and block.plain) and span.start < end


def stands_for(span: Span, call: Request) -> bool:
    """Whether a call in no block, at the span's position, is this rank's part in that span.

    A message may instead be one that comes before the aborted block, which is then still to come.
    """
    is_with_the_aborter = span.cause.ranks == (call.peer,) and not span.follows_plain
    return span.plain or call.peer == ALL or is_with_the_aborter


def bounds(spans: Iterable[Span]) -> list[tuple[int, int, int]]:
    """What the ranks have to agree on."""
    return [(span.start, span.end, span.index) for span in spans]


def moved(span: Span, by: int, index_by: int) -> Span:
    culprit = span.culprit and (span.culprit[0] + by, span.culprit[1])
    start, end, index = span.start + by, span.end + by, span.index + index_by
    return replace(span, start=start, end=end, index=index, culprit=culprit)


def merged(spans: Iterable[Span]) -> list[Span]:
    """In order, with those that overlap joined. Spans that only touch are different blocks."""
    result: list[Span] = []
    for span in sorted(spans, key=lambda span: span.start):
        if result and span.start < result[-1].end:
            last = result[-1]
            index = max(last.index, span.index) if span.start == last.start else last.index
            result[-1] = replace(last, end=max(last.end, span.end), index=index)
        else:
            result.append(span)
    return result


def widened(spans: list[Span], blocks: Sequence[Block]) -> list[Span]:
    """The spans, grown until each block is wholly inside one of them or outside all."""
    while True:
        grown = [_joined(span, block) for span in spans for block in blocks if covers(span, block)]
        before, spans = bounds(spans), merged([*spans, *grown])
        if bounds(spans) == before:
            return spans


def _joined(span: Span, block: Block) -> Span:
    """Blocks with no collective share a position. All up to the latest are given up together, so
    that the ranks go on from the same one.
    """
    start, end = extent(block)
    index = block.index - block.plain  # A plain one has the index of the block after it.
    own = replace(span, start=start, end=max(end, span.start + 1), index=index)
    return merged([replace(span, end=max(span.end, start + 1)), own])[0]
