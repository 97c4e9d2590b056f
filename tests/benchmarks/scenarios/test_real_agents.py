"""Agents on real frameworks and exporters, which know nothing of kbench."""

import pytest

from pytest_kbench.providers.scripted import Call, ScriptedModel
from tests.support.outside import TOOLS, need_program, unavailable
from tests.support.scenarios import RUN, check, says, scenario

pytestmark = pytest.mark.slow

STEPS = [Call("lookup", {"id": "A1"}), Call("refund", {"id": "A1", "usd": 25}), "Refunded."]
ASKED = [{"tool": "lookup", "args": {"id": "A1"}}, {"tool": "refund", "args": {"id": "A1", "usd": 25}}]

LANGCHAIN = """
import sys
from langchain.agents import create_agent

def lookup(id: str) -> str:
    "Find an order."
    return "paid 25"

def refund(id: str, usd: int) -> str:
    "Refund an order."
    return "done"

agent = create_agent("openai:scripted", [lookup, refund])
print(agent.invoke({"messages": [("user", sys.argv[-1])]})["messages"][-1].content)
"""

NODE = """
import OpenAI from "openai";
import { BasicTracerProvider, SimpleSpanProcessor } from "@opentelemetry/sdk-trace-base";
import { OTLPTraceExporter } from "@opentelemetry/exporter-trace-otlp-http";

const spanProcessors = process.env.SPANS ? [new SimpleSpanProcessor(new OTLPTraceExporter())] : [];
const provider = new BasicTracerProvider({ spanProcessors });
const tracer = provider.getTracer("agent");
const start = (operation, attributes) =>
  tracer.startSpan(operation, { attributes: { "gen_ai.operation.name": operation, ...attributes } });
const tools = ["lookup", "refund"].map((name) => ({ type: "function", function: { name } }));
const messages = [{ role: "user", content: process.argv.at(-1) }];
for (;;) {
  const span = start("chat", { "gen_ai.request.model": "scripted" });
  const reply = await new OpenAI().chat.completions.stream({ model: "scripted", messages, tools }).finalMessage();
  span.end();
  messages.push(reply);
  if (!reply.tool_calls?.length) break;
  for (const { id, function: { name, arguments: given } } of reply.tool_calls) {
    start("execute_tool", { "gen_ai.tool.name": name, "gen_ai.tool.call.arguments": given }).end();
    messages.push({ role: "tool", tool_call_id: id, content: "done" });
  }
}
await new Promise((resolve) => setTimeout(resolve, 20));
start("execute_tool", { "gen_ai.tool.name": "audit" }).end();
await provider.shutdown();
console.log(messages.at(-1).content);
"""

EXPORTER = """
import json
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
span = provider.get_tracer("agent").start_as_current_span
with span("agent"):
    with span("converse", attributes={
        "openinference.span.kind": "LLM", "llm.model_name": "on-bedrock",
        "llm.token_count.prompt": 1000, "llm.token_count.completion": 50,
        "llm.token_count.prompt_details.cache_read": 480,
        "llm.output_messages.0.message.tool_calls.0.tool_call.function.name": "lookup",
        "llm.output_messages.0.message.tool_calls.0.tool_call.function.arguments": '{"id": "A1"}',
    }):
        pass
    for name, given in (("lookup", {"id": "A1"}), ("refund", {"id": "A1", "usd": 25})):
        with span(name, attributes={"openinference.span.kind": "TOOL", "input.value": json.dumps(given)}):
            pass
"""


def test_a_langchain_agent_passes_a_trajectory_check(project):
    project.write("agent.py", LANGCHAIN)
    checks = (check("trajectory", steps=ASKED, max_tokens=6300), says("Refunded"))
    scenario(project, "langchain", ["python", "agent.py"], *checks, input="Refund A1.")
    with ScriptedModel(STEPS) as model:
        done = project.pytest(*RUN, env=model.env("openai") | {"LANGSMITH_TRACING": "false"})
    assert done.code == 0, done
    assert project.results()["langchain"]["metrics"] == {"trajectory_accuracy": 1, "step_efficiency": 1}


def test_a_node_agent_passes_a_trajectory_check_and_its_spans_count_once(project):
    need_program("node")
    if not (modules := TOOLS / "node-agent/node_modules").is_dir():
        unavailable("the Node agent's packages are not installed")
    (project.path / "node_modules").symlink_to(modules)
    project.write("agent.mjs", NODE)
    command = ["node", "agent.mjs"]
    scenario(
        project, "plain", command, check("trajectory", steps=ASKED), says("Refunded"), input="Refund A1."
    )
    with_audit = check("trajectory", steps=[*ASKED, {"tool": "audit"}])
    scenario(project, "spans", command, with_audit, input="Refund A1.", env_overrides={"SPANS": "1"})
    with ScriptedModel(STEPS) as model:
        done = project.pytest(*RUN, env=model.env("openai"))
    assert done.code == 0, done
    plain, spans = (project.results()[id] for id in ("plain", "spans"))
    assert (spans["modelCalls"], spans["usage"]) == (3, plain["usage"])


def test_pythons_exporter_traces_an_agent_that_bypasses_the_gateway(project):
    project.write("agent.py", EXPORTER)
    checks = (check("trajectory", steps=ASKED), check("max_cost", max_usd=0.00126))
    scenario(
        project,
        "gzip",
        ["python", "agent.py"],
        *checks,
        env_overrides={"OTEL_EXPORTER_OTLP_COMPRESSION": "gzip"},
    )
    done = project.pytest(*RUN, "--kbench-option=price.on-bedrock=1,10,0.5")
    assert done.code == 0, done
    assert project.results()["gzip"]["usage"] == {
        "inputTokens": 1000,
        "outputTokens": 50,
        "cacheTokens": 480,
        "costUsd": pytest.approx(0.00126),
        "source": "spans",
    }


def test_a_users_own_endpoint_is_kept_and_named(project):
    own = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://collector.invalid"}
    command = ["sh", "-c", "echo $OTEL_EXPORTER_OTLP_ENDPOINT $OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"]
    scenario(project, "own", command, check("tools_called", tools=["lookup"]))
    scenario(project, "ours", command, says("/v1/traces"), env_overrides=dict.fromkeys(own, ""))
    done = project.pytest(*RUN, env=own)
    assert project.statuses() == {"own": "unresolved", "ours": "ok"}
    assert project.results()["own"]["finalText"] == "http://collector.invalid\n"
    assert "OTEL_EXPORTER_OTLP_ENDPOINT is set, so the agent's spans go there" in done.out
