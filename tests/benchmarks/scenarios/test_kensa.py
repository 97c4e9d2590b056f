"""The scenarios for which kensa 0.6.0's own results are known."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.outside import shared_data
from tests.support.scenarios import RUN

STATUSES = {"pass": "ok", "fail": "unresolved", "error": "agent_error"}
PRICE = "--kbench-option=price.scripted=1,10,0.5"


class Steps(BaseHTTPRequestHandler):
    """Answers with the replies and the token counts that kensa was given."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        turn = sum(message["role"] == "assistant" for message in request["messages"])
        step = self.server.steps[turn if request.get("tools") else -1]
        message = {"role": "assistant", "content": step.get("text")}
        if "tool" in step:
            function = {"name": step["tool"], "arguments": json.dumps(step["args"])}
            message["tool_calls"] = [{"id": f"call_{turn}", "type": "function", "function": function}]
        used = step.get("usage", {"input": 1, "output": 1, "cached": 0})
        usage = {
            "prompt_tokens": used["input"],
            "completion_tokens": used["output"],
            "prompt_tokens_details": {"cached_tokens": used["cached"]},
        }
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if "tool" in step else "stop"}
        body = json.dumps({"model": request["model"], "choices": [choice], "usage": usage}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def data(project):
    data = shared_data("scenarios")
    for folder in ("scenarios", "judges"):
        shutil.copytree(data / folder, project.path / ".kensa" / folder, copy_function=shutil.copyfile)
    return data


@pytest.mark.slow
def test_all_seven_trials_get_kensas_verdicts_and_figures(project, data):
    project.write("agent.py", (data / "agent.py").read_bytes())
    with ThreadingHTTPServer(("127.0.0.1", 0), Steps) as server:
        server.steps, server.requests = json.loads((data / "model_steps.json").read_text()), []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            "OPENAI_BASE_URL": f"http://127.0.0.1:{server.server_port}/v1",
            "OPENAI_API_KEY": "sk-dummy-key",
        }
        done = project.pytest(*RUN, PRICE, env=env)
        server.shutdown()
    assert done.code == 1, done
    assert len(server.requests) == 29
    results = project.results()
    ids = ["all_checks", "crash", "extra_step", "judged", "rows-1", "rows-2", "rows-3"]
    for id, kensa in zip(ids, json.loads((data / "kensa-0.6.0-results.json").read_text()), strict=True):
        ours = results[id]
        assert ours["status"] == STATUSES[kensa["status"]], done
        assert [(c["check"], c["passed"], c["scores"]) for c in ours.get("checks", [])] == [
            (c["check"], c["passed"], c["scores"]) for c in kensa["check_results"]
        ]
        for mine, theirs in zip(ours.get("checks", []), kensa["check_results"], strict=True):
            assert mine["diagnostics"] == theirs["diagnostics"]
        assert ours.get("metrics", {}) == kensa["metrics"]
        assert ours.get("judge", {}).get("verdict") == (kensa["judge_result"] or {}).get("verdict")
        assert (ours["benchmarkResult"]["input"], ours["benchmarkResult"].get("expected")) == (
            kensa["input"],
            kensa["expected"],
        )
        usage, trace = ours["usage"], kensa["trace"]
        assert ours["modelCalls"] == trace["llm_calls"]
        assert sum(ours["toolCalls"].values()) == trace["tool_calls"]
        assert usage["inputTokens"] + usage["outputTokens"] == trace["total_tokens"]
        assert (usage["cacheTokens"], usage["costUsd"]) == (480, pytest.approx(0.00126))


def test_a_trace_that_kensa_stored_passes_all_ten_checks(project, data):
    trace = data / "kensa-0.6.0-trace.jsonl"
    project.write(
        "agent.py",
        f"import os, shutil; shutil.copy({str(trace)!r}, os.environ['KENSA_TRACE_DIR'] + '/spans.jsonl')",
    )
    done = project.pytest(*RUN, PRICE, "-k", "all_checks")
    assert done.code == 0, done
    assert project.results()["all_checks"]["modelCalls"] == 4
