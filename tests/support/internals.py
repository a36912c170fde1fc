"""What tests need to see inside a group."""

from nuvec.api.group import scope_of


def communicator_of(group):
    return scope_of(group).communicator


def busy_tags(group):
    """How many tags have an open block, a call in flight or an unsettled abort on this rank.

    A message counts only until it has been sent, since word of its receipt comes in batches.
    """
    session, communicator = scope_of(group).session, communicator_of(group)
    session.locked(session.driver.sweep, communicator)
    in_flight = set(communicator.requests.transfers.values())

    def is_busy(state):
        block = state.block
        is_open = block and block.depth and not block.plain
        requests = {request for each in list(state.blocks) for request in list(each.requests)}
        return is_open or state.aborting or state.mailboxes or requests & in_flight

    states = list(communicator.tags.busy.values())
    return sum(bool(is_busy(state)) for state in states if state is not communicator.tags.untagged)
