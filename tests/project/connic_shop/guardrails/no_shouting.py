from connic import GuardrailResult


async def check(content: str, context: dict) -> GuardrailResult:
    if "!!!" in content:
        return GuardrailResult(passed=False, message="This is a library.", details={"marks": 3})
    return GuardrailResult(passed=True)
