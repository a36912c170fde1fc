"""/metrics, for Prometheus. prometheus_client escapes the labels, some of which are users' text."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.exposition import choose_encoder
from starlette.responses import Response

import nuvec
from nuvec.serving import BatchService, ServiceHealth


async def metrics(service: BatchService, model: str, request: Any) -> Any:
    group = nuvec.default_group()
    families = [*of_service(service.health(), model), *of_stats(group.stats(), group.members)]
    families += of_status(await group.status(), group.members)
    encode, media_type = choose_encoder(request.headers.get("accept"))
    body = encode(SimpleNamespace(collect=lambda: families))
    return Response(body, headers={"content-type": media_type})


def family(kind: Any, name: str, meaning: str, labels: list[str], rows: Iterable[Any]) -> Any:
    """Each row has the labels' values, and then the number."""
    result = kind(f"nuvec_{name}", meaning, labels=labels)
    for *values, number in rows:
        result.add_metric([printable(str(value)) for value in values], number)
    return result


def printable(text: str) -> str:
    """The format escapes only quotes, backslashes and newlines, and people read it with curl."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def of_service(health: ServiceHealth, model: str) -> Iterator[Any]:
    yield family(
        GaugeMetricFamily, "up", "1 while it can serve", ["model"], [(model, bool(health))]
    )
    rows = [("running", health.running), ("waiting", health.waiting)]
    yield family(GaugeMetricFamily, "requests", "Sequences in the service", ["state"], rows)


def of_stats(stats: Any, members: Sequence[int]) -> Iterator[Any]:
    """Rank 0's totals. They start again with each new group, which `rate` allows for."""
    for field, name, meaning in [
        ("count", "calls", "Calls that succeeded"),
        ("bytes", "call_bytes", "Bytes of their arrays"),
        ("wait_seconds", "call_wait_seconds", "Time from those calls to their results"),
    ]:
        rows = [(call, totals[field]) for call, totals in stats["operations"].items()]
        yield family(CounterMetricFamily, name, meaning, ["call"], rows)
    for way in ("sent", "received"):
        rows = [(members[peer], link[f"bytes_{way}"]) for peer, link in stats["links"].items()]
        yield family(CounterMetricFamily, f"link_{way}_bytes", f"Bytes {way}", ["peer"], rows)


def of_status(status: Any, members: Sequence[int]) -> Iterator[Any]:
    """Labels are the job's numbers, which stay the same when a group shrinks."""

    def per_rank(name: str, meaning: str, value: Callable[[Any], float]) -> Any:
        rows = [(members[rank["rank"]], value(rank)) for rank in status["ranks"]]
        return family(GaugeMetricFamily, f"rank_{name}", meaning, ["rank"], rows)

    yield per_rank("up", "1 if it works", lambda rank: rank["state"] in ("running", "waiting"))
    yield per_rank("late_seconds", "Its delay to the latest calls", itemgetter("late_seconds"))
    yield per_rank(
        "unclaimed_bytes",
        "Messages that it has not received",
        lambda rank: sum(each["bytes"] for each in rank["unclaimed"]),
    )
    # Every step has a tag of its own, so only a stall's becomes a label.
    calls = [call for rank in status["ranks"] for call in rank["calls"]]
    rows = []
    for culprit in status["holding_up"]:
        theirs = (call for call in calls if culprit in call["waits_for"])
        call = max(theirs, key=itemgetter("seconds"))
        tag = "" if call["tag"] is None else call["tag"]
        rows.append((members[culprit], call["name"], tag, call["seconds"]))
    meaning = "How long a rank has held up the others"
    yield family(GaugeMetricFamily, "stall_seconds", meaning, ["rank", "call", "tag"], rows)
