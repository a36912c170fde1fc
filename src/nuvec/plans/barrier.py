"""barrier: an exchange of nothing.

3 ← 4 ← 0 → 1 → 2
"""

from nuvec.plans import patterns
from nuvec.plans.moves import Place, Plan


def barrier(place: Place) -> Plan:
    plan = Plan()
    patterns.synchronize(plan, place)
    return plan
