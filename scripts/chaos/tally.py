"""The counts of a chaos run."""

import asyncio
import statistics
import sys
import time
from collections import Counter, defaultdict

from nuvec.wire.heartbeat import TIME_TO_RESUME

_PROBLEMS = ("hang", "wrong result", "wrong blame", "false alarm", "late", "crash")
_SLOW = ("leave", "stop", "drop")
_SLACK = 3.0  # seconds past its bound that a loaded machine may take before an error is late


class Tally:
    def __init__(self, timeout: float) -> None:
        self.checked = self.cancelled = 0
        self.problems: Counter[str] = Counter()
        self.wire_faults: Counter[str] = Counter()  # which the group must outlive
        # Once two ranks have left, a third's goodbye may not get through, so a dial runs out.
        self._bounds = {"kill": 1, "reset": 1} | dict.fromkeys(_SLOW, timeout + 1)
        # With `min_size`, from the last survivor's `init_backend` until all have summed.
        self._bounds |= {"shrink": 1, "shrink by two": timeout + 1}
        self._returns: list[float] = []
        self._longest_pause = 0.0
        self._seconds: dict[str, list[float]] = defaultdict(list)

    @property
    def faults(self) -> int:
        return sum(map(len, self._seconds.values()))

    def add_fault(self, kind: str, seconds: float, where: str, may_resume: bool = False) -> None:
        """`seconds` is from the fault until the last rank had its error."""
        self._seconds[kind].append(seconds)
        if seconds > self._bounds[kind] + (TIME_TO_RESUME if may_resume else _SLACK):
            self.add_problem("late", f"{where}: after {seconds:.1f} s")
        if self.faults % 100 == 0:
            print(f"{self.faults} faults", file=sys.stderr, flush=True)

    def add_return(self, seconds: float) -> None:
        """`seconds` is from the lost ranks' return until all have summed."""
        self._returns.append(seconds)

    def add_problem(self, kind: str, detail: str) -> None:
        self.problems[kind] += 1
        print(f"{kind.upper()} in {detail}", file=sys.stderr, flush=True)

    async def watch_relays(self) -> None:
        """They run on this loop, so whenever it is held up, their wires really are silent."""
        while not (self.faults or self.wire_faults):  # The first fork waits for imports.
            await asyncio.sleep(0.01)
        while True:
            before = time.monotonic()
            await asyncio.sleep(0.01)
            self._longest_pause = max(self._longest_pause, time.monotonic() - before)

    def summary(self) -> str:
        lines = [
            f"{self.faults:,} faults, {self.checked:,} results checked, "
            f"{self.cancelled:,} calls cancelled",
            ", ".join(f"{kind}: {self.problems[kind]}" for kind in _PROBLEMS),
            f"the relays' longest pause: {self._longest_pause:.2f} s",
            "",
            "| fault | count | median | 99% | longest | bound | over it |",
            "|---|---|---|---|---|---|---|",
        ]
        for kind, bound in self._bounds.items():
            if times := sorted(self._seconds[kind]):
                marks = (statistics.median(times), times[len(times) * 99 // 100], times[-1])
                cells = " | ".join(f"{seconds:.2f} s" for seconds in marks)
                over = sum(seconds > bound for seconds in times)
                lines.append(f"| {kind} | {len(times)} | {cells} | {bound:g} s | {over} |")
        if self.wire_faults:
            kinds = ", ".join(f"{kind}: {count}" for kind, count in self.wire_faults.items())
            lines += ["", f"and {self.wire_faults.total():,} faults of single wires ({kinds})"]
        if self._returns:
            median, longest = statistics.median(self._returns), max(self._returns)
            lines += ["", f"taking ranks back: median {median:.2f} s, longest {longest:.2f} s"]
        return "\n".join(lines)
