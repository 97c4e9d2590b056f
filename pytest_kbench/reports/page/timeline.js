// A trial's model and tool calls, in order.

const STEPS_AT_ONCE = 400;

const isTask = (event) => event.type === "message" && event.role === "user" && Boolean(event.message);

/** Events by which a benchmark says that an earlier step had no effect: the words for it, and how to find the step. */
const DROPPED = new Map([
  ["not_run", ["never ran", (event, step) => step.event.type === "tool_call" && step.event.callId === event.callId && !step.dropped]],
  ["undelivered", ["text never reached the user", (event, step) => step.event.message?.trim() === event.message?.trim()]],
]);

/** Each tool call with its result. A result that names no call belongs to the oldest one still waiting. */
function stepsOf(events) {
  const steps = [], waiting = [];
  for (const event of events) {
    const at = Date.parse(event.ts), extra = event.extra ?? {};
    const place = event.type === "tool_result" ? waiting.findIndex((step) => step.event.callId === event.callId && !step.dropped) : -1;
    const [dropped, concerns] = DROPPED.get(event.type) ?? [], earlier = dropped && steps.findLast((step) => concerns(event, step));
    // An agent CLI reports again what the gateway saw its model say.
    const isEcho = event.role === "assistant" && event.message
      && steps.findLast((step) => step.event.type === "model_call" || step.event.role === "user")?.event.message === event.message
      && steps.at(-1).event.role !== "user";
    if (isEcho) continue;
    if (earlier) earlier.dropped = dropped;
    else if (place >= 0) {
      const [step] = waiting.splice(place, 1);
      Object.assign(step, { result: event, ms: extra.latencyMs ?? step.ms ?? at - step.at, failed: extra.isError });
    } else {
      const failed = event.type === "error" || extra.isError;
      steps.push({ event, extra, at, ms: extra.latencyMs, failed, dropped, number: steps.length + 1 });
      if (event.type === "tool_call") waiting.push(steps.at(-1));
    }
  }
  return steps;
}

const parametersOf = ({ extra: { parameters } }) =>
  parameters?.constructor === Object ? Object.entries(parameters) : parameters == null ? [] : [["input", parameters]];

/** A step's texts, each with its title. */
function stepParts(step) {
  const { event, extra, result } = step;
  const parts = event.type === "tool_call"
    ? [...parametersOf(step), [null, event.message], [step.failed ? "error" : "result", result?.message]]
    : [[null, event.message]];
  const rest = Object.entries(extra).filter(([name]) => !["parameters", "usage", "latencyMs", "isError"].includes(name));
  return [...parts, ...rest].filter(([, value]) => value != null && value !== "").map(([title, value]) => [title, plain(value)]);
}

function tokens(usage) {
  const parts = [known(usage?.inputTokens, (n) => `${whole(n)} in`), known(usage?.outputTokens, (n) => `${whole(n)} out`)];
  return parts.filter(Boolean).join(" · ");
}

const stepText = (step) => `${eventText(step.event)}\n${eventText(step.result)}`;

/** With a `query` it is open, and marked. */
function stepRow(step, id, longest, query) {
  const { event, extra } = step;
  const kind = { model_call: "model", tool_call: "tool", tool_result: "tool", message: "said" }[event.type] ?? "other";
  const name = { model_call: "model", tool_call: event.toolName, message: event.role, not_run: event.toolName, undelivered: "assistant" }[event.type] ?? event.type;
  const gist = event.type === "tool_call" ? parametersOf(step).map(([key, value], index) => `${index ? ` · ${key}: ` : ""}${plain(value)}`).join("") : event.message;
  const body = h(".body");
  const draw = () => body.hasChildNodes() || markIn(put(body,
    stepParts(step).map(([title, text]) => [title && h("h4", title), h("pre", { tabindex: text.length > 1500 && 0 }, text)]),
    pairs([["Cached tokens", known(extra.usage?.cacheTokens, whole)], ["Cost", known(extra.usage?.costUsd, dollars)],
      ["At", typeof event.ts === "string" && event.ts]])), query);
  if (query) draw();
  return h(`details.step.${kind}${step.failed ? ".failed" : ""}${step.dropped ? ".dropped" : ""}`, { id, open: Boolean(query), ontoggle: draw },
    h("summary", h("span.n", step.number), markIn(h("span.kind", plain(name), step.failed && " ✕"), query),
      h("span.gist", step.dropped && h("b.alarm", step.dropped), h("span", plain(gist ?? "").slice(0, 400)),
        step.result?.message && h("span.reply", `→ ${plain(step.result.message).slice(0, 200)}`)),
      h("span.tokens", tokens(extra.usage)),
      h("span.took", step.ms > 0 && [h("i", { style: `width:${100 * step.ms / longest}%` }), h("span", time(step.ms))])),
    body);
}

/** A search that found this trial goes on inside it: the steps that hold it best are open. */
function timeline({ events, trial, side, query }, state) {
  if (events === null) return h("p.alarm", "The trace is gone or damaged.");
  if (events.length <= 1 && events.every(isTask)) return null;
  const steps = stepsOf(events), find = queryOf(state[`find${side}`]);
  const longest = steps.reduce((most, step) => Math.max(most, step.ms || 0), 1);
  const calls = (type) => steps.filter((step) => step.event.type === type).length;
  const holding = (pattern) => steps.filter((step) => pattern.test(stepText(step)));
  const exact = query ? holding(query.phrase) : [], found = new Set(exact.length || !query ? exact : holding(query.any));
  const shown = find ? steps.filter((step) => rankIn(stepText(step), find)) : steps;
  const drawn = shown.filter((step, index) => index < STEPS_AT_ONCE || state.steps || found.has(step) || trial.outcome === "running");
  return [
    h(".toolbar",
      searchField(`find${side}`, { placeholder: "Find in steps  /", "aria-label": `Find in the steps of ${trialName(trial)}` }),
      h("span.quiet", { role: "status" }, find ? `${whole(shown.length)} of ${counted(steps.length, "step")}`
        : `${counted(calls("model_call"), "model call")}, ${counted(calls("tool_call"), "tool call")}`),
      button("", (event) => toggleSteps(event.target.closest(".side")), "Expand all")),
    h(".steps", drawn.map((step) => stepRow(step, `step-${side}-${step.number}`, longest, find ?? (found.has(step) && query))),
      drawn.length < shown.length && button("", () => change({ steps: "all" }), `Show all ${whole(shown.length)} steps`)),
  ];
}

function toggleSteps(within) {
  const steps = [...within.querySelectorAll("details.step")], open = steps.some((step) => !step.open);
  for (const step of steps) step.open = open;
  for (const list of new Set(steps.map((step) => step.parentElement))) {
    list.previousElementSibling.querySelector("button").textContent = open ? "Collapse all" : "Expand all";
  }
}
