"""Where an agent sends its spans: a loopback OTLP/HTTP endpoint, and kensa's span file."""

import contextlib
import os
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from pytest_kbench.gateway.otlp.spans import Span, read_span_file
from pytest_kbench.system.scratch import scratch_folder

MOST_BYTES = 64 * 2**20
"""Of spans in one trial."""


@dataclass
class Inbox:
    """The spans of one trial."""

    url: str
    """As `OTEL_EXPORTER_OTLP_ENDPOINT` takes it."""
    folder: str
    """Where the agent may append to `spans.jsonl`."""
    spans: list[Span] = field(default_factory=list)
    problem: str | None = None
    """Why some spans were lost."""
    room: int = MOST_BYTES


class Collector:
    """One port and one folder for all the trials of a process, which run one at a time."""

    def __init__(self) -> None:
        self._held = contextlib.ExitStack()  # until the process ends, which removes its scratch folders
        self._folder = str(self._held.enter_context(scratch_folder()))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._origin = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._inboxes: dict[str, Inbox] = {}
        threading.Thread(target=self._accept, name="kbench-otlp", daemon=True).start()

    @contextlib.contextmanager
    def inbox(self) -> Iterator[Inbox]:
        """Complete on exit, when the agent must have stopped."""
        token = os.urandom(12).hex()
        inbox = self._inboxes[token] = Inbox(f"{self._origin}/{token}", self._folder)
        try:
            yield inbox
        finally:
            del self._inboxes[token]
            self._take_file(inbox)

    def _take_file(self, inbox: Inbox) -> None:
        file = f"{self._folder}/spans.jsonl"
        try:
            if os.stat(file).st_size > inbox.room or not os.path.isfile(file):
                raise ValueError(f"it is not a file of at most {MOST_BYTES // 2**20} MiB")
            with open(file, encoding="utf-8-sig", errors="replace") as lines:
                inbox.spans += read_span_file(lines.read())
        except FileNotFoundError:
            if os.path.isdir(self._folder):
                return
        except (OSError, ValueError) as error:
            inbox.problem = f"$KENSA_TRACE_DIR/spans.jsonl: {error}"
        self._held.close()
        self._folder = str(self._held.enter_context(scratch_folder()))

    def _accept(self) -> None:
        while True:
            connection, _ = self._listener.accept()
            from pytest_kbench.gateway.otlp.http import serve

            threading.Thread(target=serve, args=(connection, self._inboxes), daemon=True).start()
