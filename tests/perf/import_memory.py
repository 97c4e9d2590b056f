"""Time and peak memory of `kbench import` on a small and a large file of each form. Run it as a script.

Its argument is the large size in MB, 1000 by default. Every request differs, so none is a duplicate.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROSE = "Please tell me where my order is, and whether I may still return the blue one. "


def chat(number):
    texts = {"system": PROSE * 30, "user": f"{number}: {PROSE * 3}", "assistant": PROSE * 8}
    return {"messages": [{"role": role, "content": text} for role, text in texts.items()]}


def span(number):
    """Four make a trace, and lie a thousand spans apart."""
    trace = number // 4000 * 1000 + number % 1000
    messages = chat(trace)["messages"]
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.input.messages": json.dumps(messages[:2]),
        "gen_ai.output.messages": json.dumps(messages[2:]),
    }
    return {
        "traceId": f"{trace:032x}",
        "spanId": f"{number:016x}",
        "startTimeUnixNano": str(1_760_000_000 * 10**9 + number * 10**6),
        "attributes": [{"key": key, "value": {"stringValue": text}} for key, text in attributes.items()],
    }


FORMS = {
    "chats, one on each line": ("", chat, "\n", ""),
    "OTLP, one export on one line": ('{"resourceSpans":[{"scopeSpans":[{"spans":[', span, ",", "]}]}]}"),
}


def measure(form, megabytes):
    opening, record, separator, closing = FORMS[form]
    with tempfile.TemporaryDirectory() as folder:
        count, size = 0, 0
        with open(Path(folder, "log"), "w", encoding="utf-8") as file:
            while size < megabytes * 10**6:
                size += file.write((separator if count else opening) + json.dumps(record(count)))
                count += 1
            file.write(closing)
        began = time.monotonic()
        command = [Path(sys.executable).with_name("kbench"), "import", "log"]
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0 and len(list(Path(folder).glob("evals/scenarios/*.yaml"))) == 100
    cpu_s, peak_mb = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    print(f"{form}: {megabytes} MB, {count} records, {time.monotonic() - began:.0f} s, {cpu_s:.0f} s of CPU")
    print(f"  peak {peak_mb:.0f} MiB", flush=True)
    return peak_mb


if __name__ == "__main__":
    large = int(sys.argv[1]) if sys.argv[1:] else 1000
    for form in FORMS:
        small_mb, large_mb = measure(form, large // 20), measure(form, large)
        print(f"  20 times the file takes {large_mb / small_mb:.2f} times the memory")
