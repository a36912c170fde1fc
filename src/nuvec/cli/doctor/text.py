"""A report as text for people."""

from nuvec.cli.doctor.report import Device, Endpoint, Report, Topology

_LABEL = 11
_COLUMNS = "{:<8} {:>5}  {:<5} {:>13} {:>17}  {:<13}  {}"
_ENDPOINT_STATES = {
    ("listen", True): "can be bound",
    ("listen", False): "CANNOT be bound",
    ("dial", True): "is to be dialled (not tried)",
    ("dial", False): "CANNOT be dialled",
}


def of_local_checks(report: Report) -> str:
    engine = report.engine
    devices = [_device(device) for device in report.devices]
    sections = {
        "nuvec": [f"{report.version}, Python {report.python}, {report.system}"],
        "engine": [f"{engine.name}, {engine.kernels} kernels ({engine.why})"] if engine else [],
        "this host": [_same_host(report.why_no_shared_memory)],
        "variables": [f"{name}={value!r}" for name, value in report.variables.items()] or ["none"],
        "key": [f"from {report.key}" if report.key else "none"],
        "backend": [f"{report.backend or 'none'}: {report.why}"],
        "topology": _topology(report.topology) if report.topology else [],
        "addresses": [_endpoint(endpoint) for endpoint in report.addresses],
        "found": report.found,
        "rdma": [*devices, *["(emulated)"] * report.emulated]
        if devices
        else [f"none: {report.why_no_devices}"],
    }
    return "\n".join(_section(label, lines) for label, lines in sections.items() if lines)


def of_outcome(report: Report) -> str:
    lines = [""]
    if report.formed is not None:
        lines.append(_section("group", ["formed" if report.formed else "did NOT form"]))
    if report.links:
        lines.append(_section("links", _table(report)))
    lines += [_section("warning", warning.splitlines()) for warning in report.warnings]
    lines += [_section("PROBLEM", problem.splitlines()) for problem in report.problems]
    summary = f"{_count(report.problems, 'problem')}, {_count(report.warnings, 'warning')}."
    is_one_of_several = report.topology and report.topology.size > 1
    if is_one_of_several and report.formed is None and not report.problems:
        summary += " Next, run `nuvec doctor --connect` on every rank."
    return "\n".join([*lines, summary])


def _same_host(why_no_shared_memory: str | None) -> str:
    if why_no_shared_memory:
        return f"links to ranks here use no shared memory ({why_no_shared_memory})"
    return "links to ranks here can use shared memory"


def _count(findings: list[str], noun: str) -> str:
    return f"{len(findings)} {noun}{'' if len(findings) == 1 else 's'}"


def _section(label: str, lines: list[str]) -> str:
    return label.ljust(_LABEL) + f"\n{' ' * _LABEL}".join(lines)


def _topology(topology: Topology) -> list[str]:
    place = "some rank" if topology.rank is None else f"rank {topology.rank}"
    lines = [f"{place} in a {topology.shape} of {topology.size}"]
    if topology.meeting_point:
        lines[0] += f", meeting rank 0 at {topology.meeting_point}"
    for rank, entries in enumerate(topology.ranks):
        if entries:
            own = " (this one)" if rank == topology.rank else ""
            lines.append(f"rank {rank}: {', '.join(entries)}{own}")
    return lines


def _endpoint(endpoint: Endpoint) -> str:
    return f"{endpoint.address} {_ENDPOINT_STATES[endpoint.use, endpoint.ok]}"


def _device(device: Device) -> str:
    gid = f"GID {device.gid} (index {device.gid_index})" if device.gid else "no IPv4 GID"
    return f"{device.name}: port {'active' if device.active else 'down'}, {gid}"


def _table(report: Report) -> list[str]:
    kind = "cable" if report.backend == "jaccl" else "wire"
    figures = "latency (us)", "bandwidth (GB/s)"
    lines = [_COLUMNS.format("ranks", kind, "state", *figures, "transport", "via")]
    for link in report.links:
        figures = f"{link.latency_us:.1f}", f"{link.bandwidth_gb_s:.3f}"
        figures = figures if link.state == "up" else ("", "")
        via = f"{link.via}  <-- the odd one out" if link.odd else link.via
        ranks = "{} - {}".format(*link.ranks)
        lines.append(_COLUMNS.format(ranks, link.number, link.state, *figures, link.transport, via))
    if report.emulated and report.backend == "jaccl":
        lines.append("The RDMA device is emulated: these figures say nothing about real hardware.")
    return lines
