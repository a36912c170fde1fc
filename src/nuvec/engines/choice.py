"""Which engine a ring uses, and why. Forming and `nuvec doctor` both ask here."""

from collections.abc import Iterable
from typing import Literal

import msgspec

from nuvec.config.options import Options
from nuvec.engines import native
from nuvec.net import native_tls
from nuvec.net.network import Link
from nuvec.net.stream import PlainStream


class EngineChoice(msgspec.Struct, frozen=True):
    name: Literal["native", "stream"]
    why: str

    @property
    def kernels(self) -> str:
        """What does the arithmetic of reductions."""
        return native.kernels() if self.name == "native" else "NumPy"


def choose_engine(options: Options, spans_machines: bool = False) -> EngineChoice:
    """The native engine wherever it can be used. JACCL refuses options that would rule it out."""
    if options.engine == "stream":
        return EngineChoice("stream", "it was asked for")
    if not native.is_built():
        why = "the C extension is not built; for it, install a C compiler and then nuvec again"
        return EngineChoice("stream", why)
    if lacks_openssl(options, spans_machines):
        return EngineChoice("stream", f"links are encrypted, and {native_tls.problem()}")
    return EngineChoice("native", "the C extension is built")


def lacks_openssl(options: Options, spans_machines: bool) -> bool:
    """Whether only the stream engine could encrypt what this rank has to."""
    is_default = options.encrypt is None and options.key is not None
    is_encrypted = options.encrypt or (is_default and spans_machines)
    return bool(is_encrypted and options.engine != "stream" and native_tls.problem())


def check_engine(options: Options, spans_machines: bool = False) -> None:
    """Raises `ConfigError` if the native engine was asked for and cannot be used."""
    if options.engine != "native":
        return
    native.require_built()
    if lacks_openssl(options, spans_machines):
        raise native_tls.refusal('engine="native"')


def check_links(links: Iterable[Link], what: str) -> None:
    """Raises `ConfigError` if `what` needs the native engine, which cannot take these over."""
    is_encrypted = any(type(each) is not PlainStream for link in links for each in link.control)
    if is_encrypted and native_tls.problem():
        raise native_tls.refusal(what)
