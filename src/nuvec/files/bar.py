"""A progress bar on standard error."""

import contextlib
import os
import sys
import time

_ERASE_REST = "\x1b[K"
_REDRAW_SECONDS = 0.1
_PREFIX_COLUMNS = 12  # left free for a launcher's "[rank N] "


class Bar:
    def __init__(self) -> None:
        self._first: tuple[float, int] | None = None  # the time and the bytes done at the start
        self._drawn_at = 0.0

    def update(self, done: int, total: int) -> None:
        now = time.monotonic()
        began, skipped = self._first = self._first or (now, done)
        if now < self._drawn_at + _REDRAW_SECONDS and done < total:
            return
        self._drawn_at = now
        fraction = done / total if total else 1
        text = f"{int(100 * fraction):3}%  {in_units(done)} of {in_units(total)}"
        if done > skipped and now > began:
            rate = (done - skipped) / (now - began)
            minutes, seconds = divmod(round((total - done) / rate), 60)
            text += f"  {in_units(rate)}/s  {minutes}:{seconds:02} left"
        width = max(5, min(40, _columns() - 56))
        draw(f"[{'#' * int(width * fraction):-<{width}}] {text}")


def draw(text: str) -> None:
    """A line that wrapped could not be drawn over."""
    print(text[: _columns()] + _ERASE_REST, end="\r", file=sys.stderr, flush=True)


def _columns() -> int:
    with contextlib.suppress(OSError):
        return (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
    return 80 - _PREFIX_COLUMNS


def in_units(count: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count:.0f} B"
