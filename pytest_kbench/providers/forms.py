"""The ways in which servers say the same things, in one table. The tests have a reply for each row."""

# ruff: noqa: E501

import re
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

FormPlace = Literal["status", "label", "message", "finish", "usage", "field", "tag"]
"""Of an error: its status, a `type`, `code` or `reason`, and the start of its message. Of a reply: its finish
reason, a path in its `usage`, a field of its message, and the tag that opens its text."""

Meaning = Literal[
    "account",  # the key is bad, or its money or limit is spent: the provider's fault, and no use to wait
    "passing",  # the provider's fault, and worth another try
    "refused",  # this request will never be served
    "needs_responses",
    "context_overflow",
    "malformed_tool_call",
    "content_filter",
    "max_tokens",
    "cache_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
    "reasoning",
]


class Form(NamedTuple):
    servers: str
    place: FormPlace
    pattern: str
    meaning: Meaning
    statuses: tuple[int, ...] = ()
    """The only ones with which it has this meaning."""


# The first row that fits decides. An error may quote the request, and a fault of the provider's is a free retry,
# so such a row never looks past the start of a message.
# fmt: off
FORMS = (
    Form("OpenRouter", "label", "openrouter_in_flight_budget", "passing"),
    Form("all", "status", "401|402|407", "account"),
    Form("OpenAI", "label", "insufficient_quota|billing_hard_limit_reached|billing_not_active", "account"),
    Form("OpenAI, Groq", "message", r"Request too large for .{,300}? tokens per (min|day)", "account", (200, 413, 429)),
    Form("Anthropic", "message", "Your credit balance is too low|You have reached your specified", "account"),
    Form("Anthropic", "message", "This organization has been disabled", "account"),
    Form("Gemini", "label", r"API_KEY_\w+|CONSUMER_SUSPENDED|BILLING_DISABLED|SERVICE_DISABLED", "account"),
    Form("Gemini", "message", "Your API key was reported as leaked|User location is not supported", "account"),
    Form("LiteLLM", "label", "budget_exceeded|expired_key|no_db_connection", "account"),
    Form("LiteLLM", "message", "Budget has been exceeded|ExceededBudget:|Session budget exceeded", "account"),
    Form("LiteLLM", "message", "No deployments available - crossed budget", "account"),
    Form("OpenRouter", "label", "payment_required|authentication", "account"),
    Form("OpenRouter", "message", "Key limit exceeded", "account"),

    Form("OpenAI", "message", r".*(use|only supported in) (the )?/?v1/responses", "needs_responses", (400, 404)),
    Form("OpenAI", "message", "This is not a chat model", "needs_responses", (400, 404)),
    Form("Azure", "message", "The chatCompletion operation does not work with", "needs_responses", (400,)),

    Form("OpenAI, OpenRouter", "label", "context_length_exceeded", "context_overflow"),
    Form("llama.cpp", "label", "exceed_context_size_error", "context_overflow"),
    Form("LiteLLM", "message", r"litellm\.ContextWindowExceededError", "context_overflow"),
    Form("all", "status", "413", "context_overflow"),
    Form("vLLM, Mistral, OpenRouter, Ollama", "message", ".*maximum context length", "context_overflow", (200, 400, 422, 500)),
    Form("llama.cpp behind Ollama", "message", ".*exceeds the available context size", "context_overflow", (200, 400, 500)),
    Form("vLLM", "message", ".*longer than the maximum model length", "context_overflow", (200, 400)),
    Form("SGLang", "message", ".*(exceeds|longer than) the maximum allowed (input )?length", "context_overflow", (200, 400)),
    Form("Anthropic, Bedrock, GLM", "message", ".*((prompt|input) is too long|prompt exceeds max|request.too.large)", "context_overflow", (200, 400, 422)),
    Form("Gemini", "message", ".*(input token count|maximum number of tokens|too many (input )?tokens,? (in|for))", "context_overflow", (200, 400, 422)),
    Form("Ollama, SGLang, MiniMax", "message", ".*context[_ ](length|window|limit)", "context_overflow", (200, 400, 422)),

    Form("llama.cpp", "message", "Failed to parse (input at pos|tool call arguments)", "malformed_tool_call"),
    Form("Ollama", "message", "error parsing tool call", "malformed_tool_call"),
    Form("a server with no structured output", "message", ".*(response_format|json_schema)", "refused", (500, 501)),
    Form("all", "status", r"408|409|425|429|5\d\d", "passing"),
    Form("OpenAI, OpenRouter, Anthropic", "label", r"\w*(invalid|policy|content_filter|image|refusal)\w*", "refused"),

    Form("Gemini", "finish", r"(.*: )?(MALFORMED_FUNCTION_CALL|MALFORMED_RESPONSE|UNEXPECTED_TOOL_CALL)", "malformed_tool_call"),
    Form("Gemini", "finish", "PUP_LIMITED_DISABLED", "account"),
    Form("OpenRouter, Mistral, GLM", "finish", "error|network_error", "passing"),
    Form("vLLM, SGLang", "finish", "abort|server_interrupted", "passing"),
    Form("OpenAI, Anthropic, Gemini", "finish", "length|max_(output_)?tokens|model_context_window_exceeded", "max_tokens"),
    Form("Mistral", "finish", "model_length", "max_tokens"),
    Form("OpenAI, Anthropic, GLM", "finish", "content_filter|refusal|sensitive", "content_filter"),
    Form("Gemini", "finish", "SAFETY|RECITATION|LANGUAGE|BLOCKLIST|PROHIBITED_CONTENT|SPII|OTHER", "content_filter"),

    Form("OpenAI and most others", "usage", "{input}_tokens_details.cached_tokens", "cache_tokens"),
    Form("Mistral", "usage", "num_cached_tokens", "cache_tokens"),
    Form("DeepSeek", "usage", "prompt_cache_hit_tokens", "cache_tokens"),
    Form("LiteLLM", "usage", "cache_read_input_tokens", "cache_tokens"),
    Form("OpenRouter, LiteLLM", "usage", "{input}_tokens_details.cache_write_tokens", "cache_write_tokens"),
    Form("LiteLLM", "usage", "cache_creation_input_tokens", "cache_write_tokens"),
    Form("vLLM", "usage", "{input}_tokens_details.created_cache_tokens", "cache_write_tokens"),
    Form("OpenAI and most others", "usage", "{output}_tokens_details.reasoning_tokens", "reasoning_tokens"),
    Form("SGLang", "usage", "reasoning_tokens", "reasoning_tokens"),

    Form("llama.cpp, SGLang, LiteLLM", "field", "reasoning_content", "reasoning"),
    Form("vLLM, Ollama, OpenRouter", "field", "reasoning", "reasoning"),
    Form("OpenRouter, MiniMax", "field", "reasoning_details", "reasoning"),
    Form("any server with no reasoning parser", "tag", "<think> </think>", "reasoning"),
    Form("the same, with Mistral's models", "tag", "[THINK] [/THINK]", "reasoning"),
)
# fmt: on


def meaning_of(found: Mapping[FormPlace, Iterable[object]], status: int = 200) -> Meaning | None:
    """What the first row says that fits something `found` in its place."""
    for form in FORMS:
        fits = re.match if form.place == "message" else re.fullmatch
        if status in (form.statuses or (status,)) and any(
            fits(form.pattern, str(value), re.IGNORECASE | re.DOTALL) for value in found.get(form.place, ())
        ):
            return form.meaning
    return None


def forms_at(place: FormPlace) -> list[Form]:
    return [form for form in FORMS if form.place == place]
