"""`harbor:ENV`: one of Harbor's environment classes behind our sandbox protocol."""

from pytest_kbench.sandboxes.harbor.sandbox import Harbor

__all__ = ["Harbor"]
