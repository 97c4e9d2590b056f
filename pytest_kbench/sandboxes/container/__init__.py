"""The `docker` and `podman` sandboxes: one driver over either program, using only flags that both document."""

from pytest_kbench.sandboxes.container.sandbox import Docker, Podman

__all__ = ["Docker", "Podman"]
