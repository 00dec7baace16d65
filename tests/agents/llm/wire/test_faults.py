"""Which replies count as finished, and what each provider's errors mean."""

import pytest
from pydantic_ai.exceptions import UnexpectedModelBehavior
from support.apis import APIS
from support.provider import KEY, Response, fails, says

from keylane.agents.llm.wire.faults import fault_of
from keylane.messages.conversations import Message, Request, ToolUse

HALF = "The total you owe is"
REFUND = ("call_1", "refund", {"order": 7})
AFTER_A_TOOL = [
    Message("user", "Post it."),
    Message("assistant", calls=(ToolUse("call_1", "post", "{}"),)),
    Message("tool", "posted", call_id="call_1", tool="post"),
]

UNFINISHED = {
    "transient": {
        "box": ["abort", "error", "insufficient_system_resource", "repetition", "unheard_of"],
        "deepseek": ["insufficient_system_resource", None],
        "openrouter": ["error", "abort", None],
        "together": ["error"],
        "azure": ["incomplete", "failed", "cancelled", "in_progress", None],
        "anthropic": ["pause_turn", None],
        "google": ["OTHER", "FINISH_REASON_UNSPECIFIED", "MALFORMED_FUNCTION_CALL", None],
        "bedrock": ["malformed_tool_use", None],
    },
    "truncated": {
        "box": ["length", "max_tokens"],
        "openrouter": ["length"],
        "azure": ["max_output_tokens"],
        "anthropic": ["max_tokens"],
        "google": ["MAX_TOKENS"],
        "bedrock": ["max_tokens"],
    },
    "overflow": {
        "mistral": ["model_length"],
        "anthropic": ["model_context_window_exceeded"],
        "bedrock": ["model_context_window_exceeded"],
    },
    "filtered": {
        "box": ["content_filter", "SAFETY"],
        "azure": ["content_filter"],
        "anthropic": ["refusal"],
        "google": ["SAFETY", "RECITATION"],
        "bedrock": ["guardrail_intervened", "content_filtered"],
    },
}


@pytest.mark.parametrize(
    ("api", "reason", "kind"),
    [(api, r, kind) for kind, of in UNFINISHED.items() for api in of for r in of[api]],
)
def test_half_a_reply_is_no_answer_and_makes_no_call(ask, api, reason, kind):
    for calls in ((), (REFUND,)):
        reply = ask(api, APIS[api].replies(HALF, *calls, finish=reason))
        assert (reply.message, reply.fault.kind) == (None, kind), reply.fault
        assert reply.usage.input_tokens == 1000 or (api, reason) == ("bedrock", None)


@pytest.mark.parametrize(
    ("api", "reason"),
    [
        *(("box", reason) for reason in ("stop", "eos_token", "stop_sequence", "end_turn", "STOP")),
        ("together", "eos"),
        ("anthropic", "stop_sequence"),
        ("bedrock", "stop_sequence"),
    ],
)
def test_each_servers_word_for_finished_is_accepted(ask, api, reason):
    assert ask(api, APIS[api].replies("Nothing.", finish=reason)).message.text == "Nothing."


def test_a_server_that_gives_no_reason_is_believed_only_if_it_counted_the_reply(ask):
    reply = says("Nothing.", finish=None)
    assert ask("box", reply).message.text == "Nothing."
    del reply.body["usage"]
    assert ask("box", reply).fault.error == "its reply did not finish (no finish reason)"


@pytest.mark.parametrize(
    ("native", "kind"),
    [
        ("end_turn", None),
        ("eosFound", None),
        ("OTHER", "transient"),
        ("MAX_TOKENS", "truncated"),
        ("model_context_window_exceeded", "overflow"),
    ],
)
def test_the_reason_behind_openrouters_is_read_too(ask, native, kind):
    reply = says(HALF)
    reply.body["choices"][0]["native_finish_reason"] = native
    fault = ask("openrouter", reply).fault
    assert (fault and fault.kind) == kind


@pytest.mark.parametrize("api", APIS)
def test_an_empty_reply_is_an_answer_only_right_after_tool_results(ask, api):
    empty = APIS[api].replies("")
    assert ask(api, empty, *AFTER_A_TOOL).message == Message("assistant", "")
    assert ask(api, empty).fault.error == "its reply was empty"
    later = [*AFTER_A_TOOL, Message("assistant", ""), Message("user", "Again.")]
    assert ask(api, empty, *later).fault.error == "its reply was empty"
    assert ask(api, APIS[api].replies("", finish=None), *AFTER_A_TOOL).fault.kind == "transient"


OVERFLOWS = [
    "The decoder prompt (length 9001) is longer than the maximum model length of 8192.",
    "You passed 8193 input tokens and requested 0 output tokens. However, the model's context "
    "length is only 8192 tokens, resulting in a maximum input length of 8192 tokens.",
    "'max_tokens' or 'max_completion_tokens' is too large: 2000. This model's maximum context "
    "length is 4096 tokens and your request has 2104 input tokens (2000 > 4096 - 2104).",
    "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 2048. Given: 3474 "
    "`inputs` tokens and 60 `max_new_tokens`",
    "Input token count + max_tokens parameter must be less than the context length of the model",
    "Input length 131393 exceeds the maximum allowed input length of 131040 tokens.",
    "The input (40000 tokens) is longer than the model's context length (32768 tokens).",
    "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens).",
    'AnthropicException - {"error":{"message":"prompt is too long: 208310 tokens > 200000"}}',
    "input length and `max_tokens` exceed context limit: 182831 + 64000 > 200000",
    "Input is too long for requested model.",
    "Too many input tokens. Max input tokens: 8192, request input token count: 9279",
    "Prompt contains 66385 tokens, too large for model with 32768 maximum context length",
    "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).",
    "Request exceeds the maximum allowed number of bytes.",
    "At most 4 image(s) may be provided in one prompt.",
]


@pytest.mark.parametrize("message", OVERFLOWS)
def test_an_overflow_is_known_by_its_wording_in_any_envelope(ask, message):
    relayed = {"code": 400, "message": "Provider returned error", "metadata": {"raw": message}}
    for api, reply in [
        ("box", fails(400, message)),
        ("box", fails(500, message)),
        ("box", Response({"object": "error", "message": message}, 400)),
        ("box", Response({"error": message}, 422)),
        ("box", Response([{"error": {"message": message}}], 400)),
        ("box", Response({"error": {"message": message}})),
        ("together", fails(403, message)),
        ("openrouter", Response({"error": relayed}, 400)),
        ("openrouter", Response({"error": relayed})),
        ("anthropic", fails(400, message)),
        ("bedrock", aws_error(400, "ValidationException", message)),
    ]:
        assert ask(api, reply).fault.kind == "overflow", (api, reply)


def aws_error(status, kind, message):
    return Response({"message": message}, status, {"x-amzn-ErrorType": kind})


TOO_FAST = "Request too large on tokens per minute (TPM): Limit 6000, Requested 9000."
QUOTING = {"loc": ["body", "seed"], "msg": "Not allowed", "input": "My prompt is too long."}


@pytest.mark.parametrize(
    ("api", "reply", "kind"),
    [
        ("box", fails(429, f"{TOO_FAST} Please reduce the length of the messages."), "transient"),
        ("box", fails(413, f"{TOO_FAST} Please reduce the length of the messages."), "permanent"),
        ("box", fails(503, "RateLimitError: input tokens exceed your allowance"), "transient"),
        ("bedrock", aws_error(429, "ThrottlingException", "Too many tokens, wait."), "transient"),
        ("bedrock", aws_error(503, "ServiceUnavailableException", "Later."), "transient"),
        ("bedrock", aws_error(400, "ValidationException", "No such field."), "permanent"),
        ("box", fails(400, "max_tokens is too large: 99999. It supports at most 9."), "permanent"),
        ("anthropic", fails(400, "max_tokens: 99999 > 64000, the maximum allowed"), "permanent"),
        ("box", Response({"detail": [QUOTING]}, 422), "permanent"),
        ("box", fails(429, "No credit.", code="insufficient_quota"), "permanent"),
        ("azure", fails(503), "transient"),
    ],
)
def test_other_errors_are_no_overflow_and_no_sdk_retries_them(ask, api, reply, kind):
    assert ask(api, reply).fault.kind == kind
    assert len(ask.script.requests) == 1


@pytest.mark.parametrize(
    "message",
    [
        "'max_tokens' is too large: 9000. This model's maximum context length is 8192 tokens",
        "This model's maximum context length is 8192 tokens. However, you requested 9020 tokens "
        "(20 in the messages, 9000 in the completion).",
        "`inputs` tokens + `max_new_tokens` must be <= 8193. Given: 20 `inputs` tokens and 9000 "
        "`max_new_tokens`",
        "Requested token count exceeds the model's maximum context length of 8192 tokens.",
    ],
)
def test_a_max_tokens_that_fills_the_window_is_named_and_not_compressed_for(ask, message):
    fault = ask("box", fails(400, message), max_tokens=9000).fault
    assert (fault.kind, fault.error.endswith("Set a lower `max_tokens`")) == ("permanent", True)


FLAGGED = {"reasons": ["violence"], "flagged_input": "the user's words", "provider_name": "Acme"}


@pytest.mark.parametrize(
    ("api", "reply"),
    [
        ("azure", fails(400, "The response was filtered.", code="content_filter")),
        ("box", fails(400, "The response was filtered.", code="content_filter")),
        ("box", fails(400, "litellm.ContentPolicyViolationError: no")),
        ("deepseek", fails(400, "Content Exists Risk")),
        ("anthropic", fails(400, "Output blocked by content filtering policy")),
        ("google", Response({"promptFeedback": {"blockReason": "OTHER"}})),
        ("openrouter", Response({"error": {"message": "Flagged.", "metadata": FLAGGED}}, 403)),
    ],
)
def test_a_refused_prompt_is_filtered(ask, api, reply):
    fault = ask(api, reply).fault
    assert (fault.kind, "the user's words" in fault.error) == ("filtered", False)


@pytest.mark.parametrize(
    ("header", "message", "seconds"),
    [
        ("1.5", "Slow down.", 1.5),
        ("7", "Please try again in 2s.", 7),
        (None, "Rate limit reached. Please try again in 14.2s. Visit the docs.", 14.2),
        (None, "Please try again in 450ms.", 0.45),
        (None, "Please try again in 1m30.5s", 90.5),
        (None, "Please retry in 2h3m.", 7380),
        (None, "Please retry after 45 seconds. Go here.", 45),
        ("soon", "Try again in 1 minute.", 60),
        ("nan", "Please try again later.", None),
        ("-1", "Try again in 3 months.", None),
    ],
)
def test_a_429_may_say_when_to_come_back_in_other_ways(ask, header, message, seconds):
    headers = {"Retry-After": header} if header else {}
    fault = ask("box", Response({"error": {"message": message}}, 429, headers)).fault
    assert (fault.too_many, fault.retry_after) == (True, pytest.approx(seconds))


def test_openrouters_errors_keep_what_the_provider_behind_it_said(ask):
    metadata = {"provider_name": "Acme", "raw": f'{{"error": {{"message": "No GPU for {KEY}"}}}}'}
    error = {"code": 502, "message": "Provider returned error", "metadata": metadata}
    cut = says(HALF, finish="error")
    cut.body["choices"][0]["error"] = error
    for reply in (Response({"error": error}, 502), Response({"error": error}), cut):
        fault = ask("openrouter", reply).fault
        assert fault.kind == "transient"
        assert fault.error.endswith("Provider returned error (Acme: No GPU for [key])")
    assert ask("openrouter", Response({"error": error | {"code": 402}})).fault.kind == "permanent"


def test_an_error_of_the_library_does_not_quote_the_reply():
    error = UnexpectedModelBehavior("Unsupported response from Gemini: Part(text='a secret')")
    assert fault_of(Request(None, []), error).error == "Unsupported response from Gemini:"
