"""The handshake that opens every connection.

    dialler                          listener
       | -- HELLO: nonce, terms -------> |
       | <------- CHALLENGE: nonce ----- |    or REFUSAL: busy, or no common version
       | -- PROOF: MAC ----------------> |
       | <-- ANSWER: verdict, terms, MAC |    or REFUSAL: wrong key

Each MAC covers its sender's role and every byte said before it. The dialler proves itself first,
so a stranger who connects gets a nonce and nothing to guess the key against. With no key the same
steps run with an empty one. docs/wire-forming.md has the bytes.
"""

import enum
import hmac
import math
import secrets
import struct
from collections.abc import Callable, Generator
from dataclasses import astuple, dataclass, replace
from typing import Protocol

import msgspec

from nuvec.config.hostfile import MAX_WIRES

MAGIC = b"\x89nuvec"
VERSIONS = (3, 3)  # the lowest and the highest that this release speaks
ID_BYTES = 16
NO_JOB = bytes(ID_BYTES)
ENDING = b"\xff" * ID_BYTES  # as an instance: the job has ended, so no link is wanted
MAX_BODY = 512
MAC_BYTES = 32

_NONCE_BYTES = 32
_NO_FINGERPRINT = bytes(32)
_ENCRYPT = (False, True, None)  # by the byte that stands for each
_HEADER = struct.Struct("!6sBBBH")  # magic, kind, lowest version, highest version, body length
_TERMS = struct.Struct("!BIIHd?B16s16s??IH?IQ")


class Purpose(enum.IntEnum):
    RING = 1
    DIRECT = 2
    RENDEZVOUS = 3
    JACCL = 4
    MEMBERSHIP = 5
    STATUS = 6
    RESUME = 7
    DISCOVERY = 8


class Verdict(enum.IntEnum):
    WELCOME = 0
    BUSY = 1
    WRONG_VERSION = 2
    WRONG_KEY = 3
    KEY_NEEDED = 4
    KEY_UNEXPECTED = 5
    DISAGREED = 6
    DUPLICATE = 7


class _Kind(enum.IntEnum):
    HELLO = 1
    CHALLENGE = 2
    PROOF = 3
    ANSWER = 4
    REFUSAL = 5


OPENING = MAGIC + bytes([_Kind.HELLO])  # a dialler's first bytes, in every version


class HandshakeError(Exception):
    """The handshake failed. The text says what the peer did, with the peer as its subject."""


class Foreign(HandshakeError):
    """The peer does not speak this protocol."""


class Busy(HandshakeError):
    """The listener cannot take this connection now, but may later."""


class Unproven(HandshakeError):
    """The ends do not hold the same key."""


class Disagreed(HandshakeError):
    """The ends' versions or settings do not fit together."""


class Ended(HandshakeError):
    """The peer says that the job has ended."""

    def __init__(self, rank: int) -> None:
        super().__init__("says that the job has ended")
        self.rank = rank


class NoCommonVersion(Disagreed):
    """The listener has no version in common with this dialler."""


@dataclass(frozen=True)
class Terms:
    """What one end says of itself. The fields are in wire order."""

    purpose: Purpose
    rank: int
    size: int
    wires: int  # how many addresses the listener has
    timeout: float
    keyed: bool
    encrypt: bool | None  # whether it insists on TLS, refuses it, or leaves that to the other end
    instance: bytes  # random for each forming, to tell two claimants of one rank apart
    job: bytes = NO_JOB
    invariant: bool = False
    shared_memory: bool = False  # whether it would use it; the ends need not agree
    # Only the dialler fills in the rest.
    target: int = 0
    wire: int = 0
    control: bool = False
    attempt: int = 0  # shared by the connections that are to make one link
    answered: int = 0  # a bit for each wire that is to be in that link; 0 until that is known
    heeds_workers: bool = False  # Not sent. Whether any rank may say `ENDING`, or only rank 0.

    def on_connection(self, leaves_machine: bool) -> "Terms":
        """With a key and no setting, an end insists on TLS if it sees the connection leave."""
        insists = self.encrypt is None and self.keyed and leaves_machine
        return replace(self, encrypt=True) if insists else self

    def encode(self) -> bytes:
        fields = astuple(self)
        return _TERMS.pack(*fields[:6], _ENCRYPT.index(self.encrypt), *fields[7:-1])

    @classmethod
    def decode(cls, data: bytes) -> "Terms":
        try:
            purpose, *rest = _TERMS.unpack(data)
            rest[5] = _ENCRYPT[rest[5]]
            terms = cls(Purpose(purpose), *rest)
        except (struct.error, ValueError, IndexError):
            raise Foreign("sent a malformed handshake") from None
        is_wire = terms.wire < terms.wires <= MAX_WIRES and not terms.answered >> terms.wires
        if terms.rank >= terms.size or not is_wire:
            raise Foreign("sent a handshake with an impossible rank or wire")
        if not 0 < terms.timeout < math.inf:
            raise Foreign("sent a handshake with an impossible timeout")
        return terms


class Agreement(msgspec.Struct, frozen=True):
    """The outcome of a handshake that succeeded."""

    peer: Terms
    fingerprint: bytes  # SHA-256 of the certificate that the listener must show in TLS
    tls_proof: bytes  # what the dialler must say first inside TLS
    is_encrypted: bool = True  # TLS follows, since at least one end insists


# A script yields bytes to send them, and a count to be sent exactly that many.
Script = Generator[bytes | int, bytes, Agreement]


def dial(mine: Terms, key: bytes | None, versions: tuple[int, int] = VERSIONS) -> Script:
    """The dialler's side. Raises a `HandshakeError`."""
    log = _Transcript(key, versions)
    yield log.say(_Kind.HELLO, secrets.token_bytes(_NONCE_BYTES) + mine.encode())
    yield from log.hear(_Kind.CHALLENGE)
    if not log.versions_overlap():
        raise NoCommonVersion(log.version_complaint())
    yield log.say(_Kind.PROOF, log.mac(b"dialler"))
    before = log.copy()
    body = yield from log.hear(_Kind.ANSWER)
    signed, mac = body[:-MAC_BYTES], body[-MAC_BYTES:]
    if not hmac.compare_digest(mac, before.mac(b"listener", signed)):
        raise Unproven("could not prove that it has this rank's key")
    theirs = Terms.decode(signed[33:])
    verdict, fingerprint = signed[0], signed[1:33]
    if theirs.keyed != mine.keyed:
        raise Unproven(_KEY_COMPLAINTS[_key_verdict(listener=theirs, dialler=mine)])
    if complaint := _disagreement(mine, theirs, dialling=True):
        raise Disagreed(complaint)
    _check_not_ended(mine, theirs)
    if verdict != Verdict.WELCOME:
        raise _refusal(verdict, mine.rank)
    return Agreement(theirs, fingerprint, log.mac(b"tls"), bool(mine.encrypt or theirs.encrypt))


def refuses_the_version(message: bytes) -> bool:
    return message[len(MAGIC)] == _Kind.REFUSAL and message[-1] == Verdict.WRONG_VERSION


class Answerer(Protocol):
    @property
    def terms(self) -> Terms: ...

    @property
    def admit(self) -> Callable[[Terms], Verdict]:
        """Has the last word on a dialler that has proved itself and agrees on the terms."""


def answer(
    answerer_for: Callable[[Terms | None], Answerer | None],
    key: bytes | None,
    certify: Callable[[], bytes],
    versions: tuple[int, int] = VERSIONS,
    leaves_machine: bool = False,
) -> Script:
    """The listener's side. Raises a `HandshakeError`.

    `answerer_for` gets the terms that the dialler claims, or `None` if it speaks another version.
    It gives `None` if nobody is there for that dialler yet. `certify` gives the fingerprint of
    the listener's certificate. It is called only if TLS follows, so never for a stranger.
    """
    log = _Transcript(key, versions)
    body = yield from log.hear(_Kind.HELLO)
    theirs = Terms.decode(body[_NONCE_BYTES:]) if log.versions_overlap() else None
    if (answerer := answerer_for(theirs)) is None:
        yield log.say(_Kind.REFUSAL, bytes([Verdict.BUSY]))
        raise Busy("belongs to another group than this rank does")
    mine, admit = answerer.terms.on_connection(leaves_machine), answerer.admit
    # A formed group may be about to fail and make way, and a forming one about to be formed.
    formed = mine.purpose is Purpose.DIRECT
    if formed != (theirs is not None and theirs.purpose is Purpose.DIRECT):
        yield log.say(_Kind.REFUSAL, bytes([Verdict.BUSY]))
        raise Busy("is forming a new group" if formed else "belongs to a group that has formed")
    if theirs is None:
        yield log.say(_Kind.REFUSAL, bytes([Verdict.WRONG_VERSION]))
        raise Disagreed(log.version_complaint())

    yield log.say(_Kind.CHALLENGE, secrets.token_bytes(_NONCE_BYTES))
    expected = log.mac(b"dialler")
    proof = yield from log.hear(_Kind.PROOF)
    if not hmac.compare_digest(proof, expected) or theirs.keyed != mine.keyed:
        yield log.say(_Kind.REFUSAL, bytes([_key_verdict(listener=mine, dialler=theirs)]))
        complaint = _KEY_COMPLAINTS[_key_verdict(listener=theirs, dialler=mine)]
        raise Unproven(f"{_claim(theirs)}, but {complaint}")

    disagreement = _disagreement(mine, theirs, dialling=False)
    is_ending = ENDING in (mine.instance, theirs.instance)
    verdict = Verdict.DISAGREED if disagreement else Verdict.BUSY if is_ending else admit(theirs)
    is_encrypted = verdict is Verdict.WELCOME and bool(mine.encrypt or theirs.encrypt)
    fingerprint = certify() if is_encrypted else _NO_FINGERPRINT
    signed = bytes([verdict]) + fingerprint + mine.encode()
    yield log.say(_Kind.ANSWER, signed + log.mac(b"listener", signed))
    if verdict is Verdict.WELCOME:
        return Agreement(theirs, fingerprint, log.mac(b"tls"), is_encrypted)
    if verdict is Verdict.BUSY:
        _check_not_ended(mine, theirs)
        raise Busy(f"{_claim(theirs)}, whose place is taken for now")
    if verdict is Verdict.DUPLICATE:
        raise Disagreed(f"is not the only one to be rank {theirs.rank}: {_SAME_NUMBER}")
    raise Disagreed(f"{_claim(theirs)}, and {disagreement or 'is not expected'}")


def _check_not_ended(mine: Terms, theirs: Terms) -> None:
    is_heeded = mine.purpose is not Purpose.STATUS and (theirs.rank == 0 or mine.heeds_workers)
    if theirs.instance == ENDING != mine.instance and is_heeded:
        raise Ended(theirs.rank)


def _claim(dialler: Terms) -> str:
    is_rank = dialler.purpose is not Purpose.STATUS
    return f"claims to be rank {dialler.rank}" if is_rank else "asks for the status"


class _Transcript:
    """Frames messages, and keeps them all for the MACs."""

    def __init__(self, key: bytes | None, versions: tuple[int, int]) -> None:
        self._key = key or b""
        self._versions = self._peer_versions = versions
        self._said = b""

    def copy(self) -> "_Transcript":
        twin = _Transcript(self._key, self._versions)
        twin._said = self._said
        return twin

    def mac(self, role: bytes, extra: bytes = b"") -> bytes:
        return hmac.digest(self._key, role + b"\0" + self._said + extra, "sha256")

    def say(self, kind: _Kind, body: bytes) -> bytes:
        message = _HEADER.pack(MAGIC, kind, *self._versions, len(body)) + body
        self._said += message
        return message

    def hear(self, expected: _Kind) -> Generator[int, bytes, bytes]:
        header = yield 1  # alone, so that a stranger's short message is not waited on
        if header == MAGIC[:1]:
            header += yield _HEADER.size - 1
        if not header.startswith(MAGIC):
            raise Foreign("does not speak nuvec's protocol")
        _, kind, lowest, highest, length = _HEADER.unpack(header)
        if not 0 < length <= MAX_BODY:
            raise Foreign("sent a malformed handshake")
        body = yield length
        if expected in (_Kind.HELLO, _Kind.CHALLENGE):
            self._peer_versions = (lowest, highest)
        elif self._peer_versions != (lowest, highest):  # no MAC covers its own message's header
            raise Foreign("sent a malformed handshake")
        self._said += header + body
        if kind == _Kind.REFUSAL and expected in (_Kind.CHALLENGE, _Kind.ANSWER):
            if body[0] == Verdict.WRONG_VERSION:
                raise NoCommonVersion(self.version_complaint())
            raise _refusal(body[0])
        if kind != expected:
            failure = Unproven if self._key else Foreign
            raise failure("sent a replayed or reflected handshake, which proves no key")
        return body

    def versions_overlap(self) -> bool:
        (low, high), (peer_low, peer_high) = self._versions, self._peer_versions
        return max(low, peer_low) <= min(high, peer_high)

    def version_complaint(self) -> str:
        return (
            "speaks versions {} to {} of nuvec's protocol, and this rank {} to {}. "
            "Install the same release of nuvec on every machine"
        ).format(*self._peer_versions, *self._versions)


_SAME_KEY = "Give every rank the same key: in ~/.config/nuvec/key, NUVEC_DISTRIBUTED_KEY or Options"
_SAME_NUMBER = "two ranks claim the same number. Give each process a rank of its own"
_KEY_COMPLAINTS: dict[int, str] = {
    Verdict.WRONG_KEY: f"has another key. {_SAME_KEY}",
    Verdict.KEY_NEEDED: f"has a key, and this rank has none. {_SAME_KEY}",
    Verdict.KEY_UNEXPECTED: f"has no key, and this rank has one. {_SAME_KEY}",
}
_ACTIVITIES = {
    Purpose.RING: "a ring",
    Purpose.DIRECT: "a direct link",
    Purpose.RENDEZVOUS: "a rendezvous",
    Purpose.JACCL: "a JACCL group",
    Purpose.MEMBERSHIP: "a group with min_size",
    Purpose.STATUS: "a status connection",
    Purpose.RESUME: "a wire of a link",
    Purpose.DISCOVERY: "a group by discovery",
}


def _key_verdict(*, listener: Terms, dialler: Terms) -> Verdict:
    if listener.keyed == dialler.keyed:
        return Verdict.WRONG_KEY
    return Verdict.KEY_NEEDED if listener.keyed else Verdict.KEY_UNEXPECTED


def _refusal(verdict: int, rank: int | None = None) -> HandshakeError:
    if verdict == Verdict.BUSY:
        return Busy(
            "is busy: it is still in an earlier group, or two ranks claim the same number "
            "and the other one came first"
        )
    if verdict in _KEY_COMPLAINTS:
        return Unproven(_KEY_COMPLAINTS[verdict])
    if verdict == Verdict.DUPLICATE and rank is not None:
        return Disagreed(f"is already linked to another rank {rank}: {_SAME_NUMBER}")
    return Disagreed("does not expect this rank. Check that the ranks' settings match")


def _disagreement(mine: Terms, theirs: Terms, *, dialling: bool) -> str | None:
    """Why the two ends cannot be linked, if they cannot."""
    if theirs.purpose != mine.purpose:
        return (
            f"is forming {_ACTIVITIES[theirs.purpose]}, and this rank {_ACTIVITIES[mine.purpose]}. "
            "Start every rank with the same backend and variables"
        )
    if mine.purpose is Purpose.STATUS:  # The dialler is no rank, so only the keys must agree.
        return None
    if theirs.job != mine.job:
        return "belongs to another job"
    if mine.purpose is Purpose.DISCOVERY:  # Neither end has a rank yet.
        return None
    if theirs.size != mine.size:
        return (
            f"has a group of size {theirs.size}, and this rank one of size {mine.size}: "
            "the ranks disagree on the size. Check that every hostfile lists the same ranks"
        )
    if theirs.rank == mine.rank:
        return f"is rank {mine.rank} too: {_SAME_NUMBER}"
    if dialling and theirs.rank != mine.target:
        return f"says that it is rank {theirs.rank}: the hostfiles differ, or {_SAME_NUMBER}"
    if not dialling and theirs.target != mine.rank:
        return f"took this rank for rank {theirs.target}: the hostfiles differ, or {_SAME_NUMBER}"
    if {mine.encrypt, theirs.encrypt} == {True, False}:
        there, here = (
            "requires TLS" if each.encrypt else "has encrypt=False" for each in (theirs, mine)
        )
        return (
            f"{there}, and this rank {here}. A rank requires TLS with encrypt=True, and by default "
            "between machines. Set it the same on every rank"
        )
    if theirs.invariant != mine.invariant:
        return (
            f"has invariant={theirs.invariant}, and this rank invariant={mine.invariant}. "
            "Set it the same on every rank"
        )
    return None
