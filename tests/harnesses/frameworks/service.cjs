// A support agent on the Vercel AI SDK. POST /openai or /anthropic, and it streams the SDK's UI messages.
const { createServer } = require("node:http");
const { json } = require("node:stream/consumers");
const { anthropic } = require("@ai-sdk/anthropic");
const { openai } = require("@ai-sdk/openai");
const { stepCountIs, streamText, tool } = require("ai");
const { z } = require("zod");

const models = { "/openai": openai("gpt-4o"), "/anthropic": anthropic("claude-sonnet-4-6") };
const lookup_order = tool({
  description: "Find an order.",
  inputSchema: z.object({ id: z.string() }),
  execute: async ({ id }) => `${id} is 40 days old`,
});

createServer(async (request, response) => {
  const { messages } = await json(request);
  streamText({
    model: models[request.url],
    system: "Help with orders.",
    messages,
    tools: { lookup_order },
    stopWhen: stepCountIs(5),
    headers: process.env.PASS_TRACEPARENT ? { traceparent: request.headers.traceparent } : {},
  }).pipeUIMessageStreamToResponse(response);
}).listen(Number(process.env.PORT), "127.0.0.1", () => console.log("ready"));
