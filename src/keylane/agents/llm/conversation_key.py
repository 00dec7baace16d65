"""A model that hands its conversation over does not say whose conversation it is."""

from keylane.agents.session_opening import find_key, is_key_of
from keylane.agents.steps import Steps
from keylane.agents.triggers.terms import Terms
from keylane.journal.values import decode, encode
from keylane.lanes.keys import DotPath


async def with_conversation_key(steps: Steps, session_id: str, terms: Terms) -> Terms:
    """For a child in its scope, if the model has written that key or the child's lane needs it."""
    own, execution = steps.agent.spec.session, steps.execution
    if not (own and own.scope and (child := await execution.host.agent_named(terms.agent))):
        return terms
    session, rule = child.spec.session, child.spec.concurrency
    if not (session and session.scope == own.scope and session.payload_path):
        return terms
    path, payload = DotPath(session.payload_path), decode(terms.payload)
    if path.find(payload) is None and not (rule and rule.key == session.payload_path):
        return terms
    key = find_key(steps, own) if own.key else None
    if not is_key_of(own, key, session_id):  # it has joined its own parent's
        key = None
    given = DotPath(own.payload_path).find(decode(steps.payload)) if own.payload_path else None
    path.put(payload, given if type(given) is int and str(given) == key else key)
    return terms._replace(payload=encode(payload, "the payload"))
