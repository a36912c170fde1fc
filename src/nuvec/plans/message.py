"""send and recv. A message ends in buffer SIZED, whatever the receiver expected.

sender → receiver
"""

from nuvec.plans.moves import INPUT, SIZED, WHOLE, At, Plan


def send(peer: int) -> Plan:
    plan = Plan()
    plan.send(peer, At(INPUT), WHOLE)
    return plan


def receive(peer: int) -> Plan:
    plan = Plan()
    plan.receive(peer, At(SIZED), WHOLE)
    return plan
