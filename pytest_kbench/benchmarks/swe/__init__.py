"""The `swe` benchmark: an issue, a repository, and hidden tests that judge the agent's diff."""
