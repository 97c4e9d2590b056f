"""The loopback endpoint between an agent and its provider."""

AGENT = "agent"
"""The role of the one under test. A judge or a simulator has another."""


def preload() -> None:
    """Load all that the first model call would, for a process that is about to fork.

    It starts no thread and opens no connection.
    """
    import encodings.idna  # noqa: F401  the first host name loads it

    from pytest_kbench.gateway import server  # noqa: F401
    from pytest_kbench.gateway.otlp import merge, receiver  # noqa: F401
    from pytest_kbench.gateway.replay import masking, recording
    from pytest_kbench.providers import client, prices, transport  # noqa: F401
    from pytest_kbench.records.outcome import TraceEvent, Usage

    for record in (Usage, TraceEvent, recording.Recording, recording.StoredCall, recording.StoredRequest):
        record.model_rebuild()
    masking.Mask({})
    prices.Prices({}).knows("openai", "gpt-4o")
    transport.new_pool(None, "https").close()
