import contextlib
import dataclasses
import itertools
import math
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nuvec.wire import handshake
from nuvec.wire.handshake import (
    MAX_BODY,
    OPENING,
    Agreement,
    Busy,
    Disagreed,
    Foreign,
    HandshakeError,
    Purpose,
    Terms,
    Unproven,
    Verdict,
)

KEY = b"a key that only these tests use"
DIALLER = Terms(Purpose.RING, 0, 3, 2, 30.0, True, False, b"d" * 16, target=1, wire=1)
LISTENER = Terms(Purpose.RING, 1, 3, 2, 45.0, True, False, b"l" * 16)


class End:
    """Runs one script on bytes in memory. `outcome` stays None while it waits for more."""

    def __init__(self, script):
        self._script, self._wanted = script, 0
        self.unread, self.said, self.outcome = b"", b"", None

    def feed(self, data):
        self.unread += data
        start = len(self.said)
        try:
            while self.outcome is None and len(self.unread) >= self._wanted:
                piece, self.unread = self.unread[: self._wanted], self.unread[self._wanted :]
                step = self._script.send(piece or None)
                self._wanted = step if isinstance(step, int) else 0
                self.said += b"" if isinstance(step, int) else step
                assert self._wanted <= MAX_BODY
        except StopIteration as finished:
            self.outcome = finished.value
        except HandshakeError as error:
            self.outcome = error
        return self.said[start:]


def dialler(key=KEY, versions=handshake.VERSIONS, **changes):
    terms = dataclasses.replace(DIALLER, keyed=key is not None, **changes)
    return End(handshake.dial(terms, key, versions))


def listener(
    key=KEY, versions=handshake.VERSIONS, verdict=Verdict.WELCOME, leaves=False, **changes
):
    terms = dataclasses.replace(LISTENER, keyed=key is not None, **changes)
    answerer = SimpleNamespace(terms=terms, admit=lambda caller: verdict)
    return End(handshake.answer(lambda caller: answerer, key, lambda: b"f" * 32, versions, leaves))


def converse(one, other, tamper=lambda turn, message: message):
    message = b""
    for turn, end in enumerate([one, other] * 3):
        message = tamper(turn, end.feed(message))
    return one.outcome, other.outcome


@pytest.mark.parametrize("key", [KEY, None])
def test_both_ends_learn_the_others_terms_and_read_nothing_further(key):
    near, far = dialler(key), listener(key)
    ours, theirs = converse(near, far, lambda turn, m: m + b"next" if turn in (2, 3) else m)
    assert ours.peer == dataclasses.replace(LISTENER, keyed=key is not None)
    assert theirs.peer == dataclasses.replace(DIALLER, keyed=key is not None)
    assert ours.tls_proof == theirs.tls_proof
    assert near.unread == far.unread == b"next"
    for secret in (KEY, ours.tls_proof):
        assert secret not in near.said + far.said


@pytest.mark.parametrize("keys", [(KEY, KEY + b"!"), (KEY, None), (None, KEY), (None, b"\0")])
def test_other_keys_are_refused_before_the_listener_tells_anything(keys):
    far = listener(keys[1])
    for outcome in converse(dialler(keys[0]), far):
        assert isinstance(outcome, Unproven)
        assert "key" in str(outcome)
    assert LISTENER.instance not in far.said


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"size": 4}, "disagree on the size"),
        ({"encrypt": True}, "encrypt=True"),
        ({"invariant": True}, "invariant=True"),
        ({"rank": 1}, "two ranks claim the same number"),
        ({"target": 2}, "hostfiles differ"),
        ({"purpose": Purpose.JACCL}, "JACCL"),
        ({"job": b"j" * 16}, "another job"),
        ({"versions": (4, 5)}, "4 to 5"),
    ],
)
def test_both_ends_name_what_they_disagree_on(changes, cause):
    for outcome in converse(dialler(**changes), listener()):
        assert isinstance(outcome, Disagreed)
        assert cause in str(outcome)


@pytest.mark.parametrize("settings", list(itertools.product([None, True, False], repeat=2)))
def test_tls_follows_if_either_end_sees_the_connection_leave_and_a_refusal_is_an_error(settings):
    for leaves in itertools.product([False, True], repeat=2):
        near = dataclasses.replace(DIALLER, encrypt=settings[0]).on_connection(leaves[0])
        far = listener(encrypt=settings[1], leaves=leaves[1])
        outcomes = converse(End(handshake.dial(near, KEY)), far)
        ends = zip(settings, leaves, strict=True)
        is_required = any(is_far if setting is None else setting for setting, is_far in ends)
        for outcome in outcomes:
            if is_required and False in settings:
                assert isinstance(outcome, Disagreed) and "has encrypt=False" in str(outcome)
            else:
                assert outcome.is_encrypted is is_required
                assert outcome.fingerprint == (b"f" if is_required else b"\0") * 32


def test_with_no_key_the_default_is_the_clear():
    near = dataclasses.replace(DIALLER, keyed=False, encrypt=None).on_connection(True)
    outcomes = converse(End(handshake.dial(near, None)), listener(None, encrypt=None, leaves=True))
    assert [outcome.is_encrypted for outcome in outcomes] == [False, False]


@pytest.mark.parametrize("insisting", ["dialler", "listener"])
def test_no_changed_byte_talks_the_ends_down_to_the_clear(insisting):
    def ends():
        return (
            dialler(encrypt=insisting == "dialler" or None),
            listener(encrypt=None, leaves=insisting == "listener"),
        )

    lengths = []
    converse(*ends(), lambda turn, message: lengths.append(len(message)) or message)
    for changed_turn, length in enumerate(lengths):
        for at, mask in itertools.product(range(length), (1, 3)):  # True to False, and to None

            def tamper(turn, message, changed_turn=changed_turn, at=at, mask=mask):
                if turn != changed_turn:
                    return message
                return message[:at] + bytes([message[at] ^ mask]) + message[at + 1 :]

            for outcome in converse(*ends(), tamper):
                assert not isinstance(outcome, Agreement) or outcome.is_encrypted


@pytest.mark.parametrize("old_end", ["dialler", "listener"])
def test_both_ends_refuse_version_2_in_the_first_exchange(old_end):
    near = dialler(versions=(2, 2)) if old_end == "dialler" else dialler()
    far = listener(versions=(2, 2)) if old_end == "listener" else listener()
    near.feed(far.feed(near.feed(b"")))
    for end in (near, far):
        assert isinstance(end.outcome, Disagreed)
        assert "2 to 2" in str(end.outcome) and "3 to 3" in str(end.outcome)


def test_version_ranges_need_only_overlap():
    outcomes = converse(dialler(versions=(1, 7)), listener())
    assert all(isinstance(outcome, Agreement) for outcome in outcomes)


@pytest.mark.parametrize("changes", [{}, {"key": b"other"}, {"size": 9}, {"versions": (4, 4)}])
def test_a_formed_group_tells_any_forming_rank_to_try_again(changes):
    outcome, _ = converse(dialler(**changes), listener(purpose=Purpose.DIRECT))
    assert isinstance(outcome, Busy)


@pytest.mark.parametrize("timeout", [0.0, -1.0, math.inf, math.nan])
def test_an_impossible_timeout_is_refused(timeout):
    assert isinstance(converse(dialler(timeout=timeout), listener())[1], Foreign)


def test_no_bit_can_be_flipped_unnoticed():
    lengths = []
    converse(dialler(), listener(), lambda turn, message: lengths.append(len(message)) or message)
    assert all(lengths[:4])
    for victim, length in enumerate(lengths):
        for bit in range(8 * length):

            def flip(turn, message, victim=victim, bit=bit):
                if turn != victim:
                    return message
                return (int.from_bytes(message) ^ 1 << bit).to_bytes(len(message))

            near, far = converse(dialler(), listener(), flip)
            assert not isinstance(near, Agreement), (victim, bit)
            assert victim == 3 or not isinstance(far, Agreement), (victim, bit)


def test_a_replay_proves_nothing_to_either_end():
    near, far = dialler(), listener()
    converse(near, far)
    for fresh, recording in [(listener(), near.said), (dialler(), far.said)]:
        fresh.feed(recording)
        assert isinstance(fresh.outcome, Unproven)


def test_the_diallers_proof_is_no_proof_of_the_listeners():
    proofs = []

    def reflect(turn, message):
        proofs.append(message[-32:])
        return message[:-32] + proofs[2] if turn == 3 else message

    assert isinstance(converse(dialler(), listener(), reflect)[0], Unproven)


@st.composite
def messages(draw):
    body = draw(st.binary(max_size=140) | st.binary(min_size=32, max_size=32).map(with_terms))
    versions = draw(st.just(bytes(handshake.VERSIONS)) | st.binary(min_size=2, max_size=2))
    length = draw(st.just(len(body)) | st.integers(0, 65535))
    return OPENING[:-1] + bytes([draw(st.integers(0, 6))]) + versions + length.to_bytes(2) + body


def with_terms(nonce):
    return nonce + DIALLER.encode()


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.lists(messages() | st.binary(max_size=20), max_size=4), st.sampled_from([KEY, None]))
def test_arbitrary_bytes_never_join_and_raise_only_handshake_errors(pieces, key):
    for end in (dialler(key), listener(key)):
        for piece in pieces:
            end.feed(piece)
        assert end.outcome is None or isinstance(end.outcome, HandshakeError)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.binary(max_size=len(DIALLER.encode())), st.integers(0, len(DIALLER.encode())))
def test_terms_that_decode_are_possible(patch, offset):
    valid = DIALLER.encode()
    with contextlib.suppress(Foreign):
        terms = Terms.decode((valid[:offset] + patch + valid[offset + len(patch) :])[: len(valid)])
        assert terms.rank < terms.size
        assert terms.wire < terms.wires
        assert 0 < terms.timeout < math.inf


@pytest.mark.parametrize("key", [KEY, None, b"another key, that only these tests use"])
def test_only_a_rank_with_the_key_can_say_that_the_job_has_ended(key):
    ending = {"instance": handshake.ENDING}
    dialled = converse(dialler(key, **ending), listener())[1]
    answered = converse(dialler(heeds_workers=True), listener(key, **ending))[0]
    assert type(dialled) is type(answered) is (handshake.Ended if key == KEY else Unproven)
