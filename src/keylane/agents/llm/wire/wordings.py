"""How servers word the errors that have no status of their own. All of it is in lower case."""

import re


def _any(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


OVERFLOW = _any(
    "context_length_exceeded|exceeds the context window",  # OpenAI
    "maximum context length",  # OpenAI, OpenRouter, DeepSeek, Mistral, vLLM, SGLang
    "longer than the maximum model length|context length is only|maximum input length of",  # vLLM
    "longer than the model.s context length",  # SGLang, Together
    "exceeds the maximum allowed (input )?length",  # SGLang, Together
    "must be less than the context length",  # Together
    "inputs. tokens (\\+|and) .max_new_tokens. must|inputs. must have less than",  # Together, TGI
    "prompt (is )?too long|exceed context limit",  # Anthropic, Ollama
    "input is too long|too many input tokens|input tokens exceed",  # Bedrock, OpenAI
    "input token count.{0,30} exceeds the maximum",  # Gemini
    "exceed_context_size_error|exceeds the available context size",  # llama.cpp
    "(exceeds|greater than) the context length",  # Ollama, LM Studio
    "maximum prompt length is",  # xAI
    "reduce the length of the messages",  # Groq
    "exceeded model token limit",  # Moonshot
    "contextwindowexceedederror",  # LiteLLM
    # The files of earlier turns, which compression leaves out too
    "request_too_large|exceeds the maximum allowed number of bytes",  # Anthropic
    "request entity too large|payload too large|request payload size exceeds",  # gateways, Gemini
    r"at most \d+ image|too many images|too much media",  # vLLM, Groq, Anthropic
)

# A limit on tokens in a minute or a day, which Groq sends as 413 and a gateway as anything.
RATE_LIMIT = _any("rate.?limit", "tokens per (min|hour|day)", r"\btp[md]\b")

FILTERED = _any(
    r"\bcontent_filter\b|content management policy",  # Azure
    "content_?policy_?violation|violating our usage polic",  # OpenAI, LiteLLM
    "content filtering policy",  # Anthropic
    "content exists risk",  # DeepSeek
    "data_inspection_failed",  # Alibaba
)

_WINDOW = re.compile(
    r"(?:context length(?: is only| is| of)?|model length of|must be <=|must not exceed"
    r"|context limit: \d+ \+ \d+ >) \(?(\d{1,9})"
)
_FOR_THE_REPLY = re.compile(
    r"is too large: (\d{1,9})|requested (\d{1,9}) output|context limit: \d+ \+ (\d{1,9})"
    r"|(\d{1,9}) (?:(?:tokens )?(?:in|for) the (?:completion|output)|.max_new_tokens)"
)


_AMOUNT = re.compile(
    r"(\d{1,9}(?:\.\d+)?) ?(?:(ms|millisecond)|(s)(?:ec(?:ond)?)?|(m)(?:in(?:ute)?)?|(h)(?:our)?)"
    r"s?(?![a-z])"
)
_SECONDS = (0.001, 1, 60, 3600)
# OpenAI and Groq: try again in 1m5.2s. Gemini: retry in 41s. Azure: retry after 45 seconds.
_COME_BACK = re.compile(rf"(?:try again|retry) (?:in|after)((?: ?{_AMOUNT.pattern})+)")


def wait_asked_for(refusal: str) -> float | None:
    """In seconds. A gateway may pass on a provider's words without its headers."""
    if not (found := _COME_BACK.search(refusal)):
        return None
    return sum(
        float(amount) * seconds
        for amount, *units in _AMOUNT.findall(found[1])
        for unit, seconds in zip(units, _SECONDS, strict=True)
        if unit
    )


def leaves_no_room(overflow: str, max_tokens: int | None) -> bool:
    """Whether the reply's allowance takes so much of the window that no summary would help."""
    if found := _FOR_THE_REPLY.search(overflow):
        max_tokens = int(found[found.lastindex or 0])
    window = _WINDOW.search(overflow)
    return bool(window and max_tokens and max_tokens >= 0.9 * int(window[1]))
