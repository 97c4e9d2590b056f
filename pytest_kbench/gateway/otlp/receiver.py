"""Where an agent sends its spans: a loopback OTLP/HTTP endpoint, and kensa's span file."""

import contextlib
import os
import zlib
from collections.abc import Iterator

from pytest_kbench.gateway.otlp.spans import Span, read_export, read_span_file
from pytest_kbench.providers.loopback import Exchange, LoopbackServer
from pytest_kbench.system.scratch import scratch_folder

MOST_BYTES = 64 * 2**20
"""Of spans in one trial."""
_TOO_LARGE = f"the spans of one trial are limited to {MOST_BYTES // 2**20} MiB"
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class Inbox:
    """The spans of one trial."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        """Where the agent may append to `spans.jsonl`."""
        self.spans: list[Span] = []
        self.problem: str | None = None
        """Why some spans were lost."""
        self._room = MOST_BYTES
        self._path = f"/{os.urandom(12).hex()}"  # an earlier trial may have had the same port
        self._server = LoopbackServer(self._answer, self._note_too_large)
        self.url = self._server.url + self._path
        """As `OTEL_EXPORTER_OTLP_ENDPOINT` takes it."""

    def close(self) -> None:
        self._server.close()
        file = f"{self.folder}/spans.jsonl"
        try:
            if os.stat(file).st_size > self._room or not os.path.isfile(file):
                raise ValueError(f"it is not a file of at most {MOST_BYTES // 2**20} MiB")
            with open(file, encoding="utf-8-sig", errors="replace") as lines:
                self.spans += read_span_file(lines.read())
        except FileNotFoundError:
            pass
        except (OSError, ValueError) as error:
            self.problem = f"$KENSA_TRACE_DIR/spans.jsonl: {error}"

    def _answer(self, exchange: Exchange) -> None:
        if exchange.command != "POST" or not exchange.path.startswith(self._path):
            return exchange.reply(404, {}, b"")
        is_json = exchange.headers.get_content_type() == "application/json"
        try:
            if not exchange.path.endswith(("metrics", "logs")):  # the same variable sends these here too
                self.spans += read_export(self._unpacked(exchange), is_json=is_json)
        except (ValueError, zlib.error) as error:
            self.problem = f"an OTLP export: {error}"
            return exchange.reply(400, {}, b"")
        if is_json:
            return exchange.reply_json(200, {})
        return exchange.reply(200, {"content-type": "application/x-protobuf"}, b"")

    def _unpacked(self, exchange: Exchange) -> bytes:
        body = exchange.body
        if exchange.headers.get("content-encoding", "").lower() in ("gzip", "deflate"):
            body = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(body, self._room + 1)
        if len(body) > self._room:
            raise ValueError(_TOO_LARGE)
        self._room -= len(body)
        return body

    def _note_too_large(self, exchange: Exchange) -> None:
        if exchange.path.startswith(self._path):
            self.problem = f"an OTLP export is cut short or too large: {_TOO_LARGE}"


@contextlib.contextmanager
def span_inbox() -> Iterator[Inbox]:
    """Complete on exit, when the agent must have stopped."""
    with scratch_folder() as folder, contextlib.closing(Inbox(str(folder))) as inbox:
        yield inbox
