"""OpenTelemetry spans: receiving them, and reading calls from them."""
