"""Writing scenarios, and the spans that their agents report."""

import json

RUN = ("--kbench-benchmark=scenarios", "--kbench-run-dir=run")


def check(type, **params):
    return {"type": type, "params": params}


def says(value):
    return check("output_contains", value=value)


def shell(script):
    """A `run_command` that has the input as `$1`."""
    return ["sh", "-c", script, "agent"]


def scenario(project, id, command, *checks, folder="evals/scenarios", **keys):
    content = {"id": id, "run_command": command, "checks": list(checks), **keys}
    return project.write(f"{folder}/{id}.yaml", json.dumps(content, indent=1).encode())


def span(kind, start, attributes, *, seconds=0.5, **fields):
    """A line of kensa's span file, `start` seconds into a made-up minute."""
    attributes = {"openinference.span.kind": kind, **attributes}
    return {
        "start_time": 1.8e9 + start,
        "end_time": 1.8e9 + start + seconds,
        "attributes": attributes,
        **fields,
    }


def reporting(*spans, then=""):
    """A `run_command` that writes these spans."""
    lines = "\n".join(map(json.dumps, spans))
    return shell(f"cat >>\"$KENSA_TRACE_DIR/spans.jsonl\" <<'END'\n{lines}\nEND\n{then}")


def verdict(word, reasoning="because"):
    return json.dumps({"verdict": word, "reasoning": reasoning, "evidence": []})


def asking(model):
    """A `run_command` that makes one call to this OpenAI model."""
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hello."}]})
    headers = (
        "{'authorization': 'Bearer ' + os.environ['OPENAI_API_KEY'], 'content-type': 'application/json'}"
    )
    request = f"Request(os.environ['OPENAI_BASE_URL'] + '/chat/completions', {body.encode()!r}, {headers})"
    return [
        "python",
        "-S",
        "-c",
        f"import os; from urllib.request import *; urlopen({request}).read(); print('Hi.')",
    ]
