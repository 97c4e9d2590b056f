"""Agents behind the `kbench.adapter/v1` protocol."""
