"""Feeding a running command and keeping a bounded part of its output, until it exits or its time is up."""

import contextlib
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from pytest_kbench.records.sandbox import Command, Completed
from pytest_kbench.system.clock import CLOCK

_CHUNK = 2**16
_LARGEST_PIPE = 2**20
_GRACE_S = 0.05
"""For output still on its way through a `tee` that outlives the command."""


class _Stream:
    """The start and the end of one stream."""

    def __init__(self, limit: int, watch: Callable[[bytes], None] | None = None) -> None:
        self._limit = limit
        self._watch = watch
        self._start = bytearray()
        self._end: deque[bytes] = deque()
        self._end_size = 0
        self._total = 0

    @property
    def truncated(self) -> bool:
        return self._total > self._limit

    def add(self, chunk: bytes) -> None:
        if self._watch:
            self._watch(chunk)
        self._total += len(chunk)
        room = self._limit // 2 - len(self._start)
        self._start += chunk[:room]
        if rest := chunk[room:]:
            self._end_size += len(rest)
            if self._end and len(self._end[-1]) < 1024:  # a million tiny pieces would outweigh their bytes
                rest = self._end.pop() + rest
            self._end.append(rest)
            while self._end and self._end_size - len(self._end[0]) >= self._limit - len(self._start):
                self._end_size -= len(self._end.popleft())

    def kept(self) -> bytes:
        if not self.truncated:
            return b"".join((self._start, *self._end))
        end = b"".join(self._end)[self._end_size - (self._limit - len(self._start)) :]
        return b"%b\n[%d bytes left out]\n%b" % (bytes(self._start), self._total - self._limit, end)


class Pipes:
    """A command's stdin, stdout and stderr. `theirs` are its three descriptors, to close once it has them."""

    def __init__(self, command: Command, output_pipe: Callable[[], tuple[int, int]] = os.pipe) -> None:
        self._command = command
        self._stdout = _Stream(command.output_limit, command.on_stdout)
        self._stderr = _Stream(command.output_limit)
        self._unsent = memoryview(command.stdin)
        stdin, self._feed = os.pipe()
        if command.live:
            os.dup2(command.live.stdin, stdin, inheritable=False)
        self._streams: dict[int, _Stream] = {}
        outputs = []
        for stream in (self._stdout,) if command.merge_stderr else (self._stdout, self._stderr):
            ours, theirs = output_pipe()
            self._streams[ours] = stream
            outputs.append(theirs)
        self.theirs: Sequence[int] = (stdin, outputs[0], outputs[-1])
        self._poll = select.poll()

    def __enter__(self) -> "Pipes":
        return self

    def __exit__(self, *error: object) -> None:
        self.close_theirs()
        if self._feed >= 0:
            os.close(self._feed)
        for descriptor in self._streams:
            # A service that the command left running holds the other end, and must be able to go on writing.
            threading.Thread(target=_discard, args=(descriptor,), daemon=True).start()

    def close_theirs(self) -> None:
        for descriptor in set(self.theirs):
            os.close(descriptor)
        self.theirs = ()

    def pump(self, exited: int) -> bool:
        """Until the descriptor `exited` is readable. False if the time is up first."""
        deadline = CLOCK.now() + self._command.timeout_s
        endings = (exited, self._command.live.stop) if self._command.live else (exited,)
        for descriptor in (*endings, *self._streams):
            self._poll.register(descriptor, select.POLLIN)
        os.set_blocking(self._feed, False)
        self._poll.register(self._feed, select.POLLOUT)
        try:
            while (left_s := deadline - CLOCK.now()) > 0:
                for descriptor, _ in self._poll.poll(min(left_s, 3600) * 1000):
                    if descriptor in endings:
                        return descriptor == exited
                    if descriptor == self._feed:
                        self._send()
                    else:
                        self._read(descriptor, _CHUNK)
            return False
        finally:
            for descriptor in endings:
                self._poll.unregister(descriptor)
            if self._feed >= 0:
                self._end_input()

    def finish(self, exit_code: int | None) -> Completed:
        """Read what the ended command left in its pipes. No `exit_code` means a timeout."""
        self.close_theirs()
        deadline = time.monotonic() + _GRACE_S
        left_s = _GRACE_S
        while self._streams and left_s > 0:
            for descriptor, _ in self._poll.poll(left_s * 1000):
                self._read(descriptor, _LARGEST_PIPE)
            left_s = deadline - time.monotonic()
        return Completed(
            124 if exit_code is None else exit_code,
            self._stdout.kept(),
            self._stderr.kept(),
            timed_out=exit_code is None,
            truncated=self._stdout.truncated or self._stderr.truncated,
        )

    def _send(self) -> None:
        try:
            self._unsent = self._unsent[os.write(self._feed, self._unsent[:_CHUNK]) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._unsent = self._unsent[:0]
        if not self._unsent:
            self._end_input()

    def _end_input(self) -> None:
        self._poll.unregister(self._feed)
        os.close(self._feed)
        self._feed = -1

    def _read(self, descriptor: int, size: int) -> None:
        if chunk := os.read(descriptor, size):
            self._streams[descriptor].add(chunk)
        else:
            self._poll.unregister(descriptor)
            del self._streams[descriptor]
            os.close(descriptor)


def _discard(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        while os.read(descriptor, _CHUNK):
            pass
    os.close(descriptor)
