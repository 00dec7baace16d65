from keylane import tool


@tool(idempotent=True)
def escalate(reason: str, context: dict) -> dict:
    """Ask a person to look at this process.

    Args:
        reason: What went wrong, in one sentence.
    """
    # A ticket system would take the operation id as the ticket's external id.
    process = context["payload"]["process_id"]
    return {"ticket": context["operation_id"], "process_id": process, "reason": reason}
