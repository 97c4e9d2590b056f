"""The `bwrap` sandbox: the host's programs, read-only, around a private file system."""

from pytest_kbench.sandboxes.bwrap.sandbox import Bwrap

__all__ = ["Bwrap"]
