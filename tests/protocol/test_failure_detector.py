"""Who is blamed by a rank that is itself late to decide."""

from nuvec.protocol.failure.failure_detector import FailureDetector, Report
from nuvec.wire.control import Reason


def _after_one_report():
    detector = FailureDetector(1, 4, in_a_ring=True)
    detector.on_report(Report(3, 0, Reason.SILENT), 0)
    return detector


def test_a_rank_that_was_held_up_waits_for_the_answer_that_it_has_not_read():
    detector = _after_one_report()
    assert detector.decide(5) is None
    detector.on_report(Report(0, 3, Reason.ACCUSED), 5.1)
    assert detector.decide(5.1).ranks == (0, 3)


def test_a_rank_that_is_always_late_decides_all_the_same():
    detector = _after_one_report()
    assert detector.decide(5) is None
    assert detector.decide(10).ranks == (0,)


def test_a_punctual_rank_gives_one_grace():
    detector = _after_one_report()
    assert detector.decide(detector.decide_at).ranks == (0,)
