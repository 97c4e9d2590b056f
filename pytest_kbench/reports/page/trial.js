// One trial, or two of one instance side by side.

const verdictHead = (trial, selector = ".verdict-head") => h(selector,
  h(`span.pill.${trial.outcome}`, `${OUTCOMES[trial.outcome].sign} ${OUTCOMES[trial.outcome].word}`),
  h("h3", runBadge(trial.run), trialName(trial)));

const WITHOUT_RESULT = {
  running: "Its steps appear below as they happen.", waiting: "This trial has not begun.",
  missing: "This trial was planned, and has no result that can be read.",
};

function verdict({ trial, result }) {
  if (!result) return quiet(WITHOUT_RESULT[trial.outcome] ?? WITHOUT_RESULT.missing);
  const usage = result.usage ?? {};
  const reasons = new Set([result.reason, result.error?.message].filter(Boolean));
  return [
    result.status !== "ok" && h("p.cause", trial.cause),
    [...reasons].filter((text) => text === result.reason || !result.reason?.includes(text))
      .map((text) => h(`pre.reason.${trial.outcome}`, plain(text))),
    result.integrity.length > 0 && h("ul.note", result.integrity.map(({ kind, detail }) =>
      h("li", h("b", `Flagged ${kind}: `), plain(detail)))),
    pairs([
      ["Agent time", known(result.agentMs, time)], ["Whole trial", known(result.elapsedMs, time)],
      ["Tokens", tokens(usage) || null], ["Cached", known(usage.cacheTokens, whole)], ["Cost", known(usage.costUsd, dollars)],
      ["Agent ended", result.agentStatus !== "ok" && result.agentStatus], ["Retries", result.retries],
      ["Sandbox", result.sandbox && result.sandbox + (result.isolation === "none" ? ", no isolation" : "")],
      ...Object.entries(result.metrics ?? {}).map(([name, value]) => [name, known(value, figure)]),
    ]),
  ];
}

const checkRow = (outcome, name, ...detail) => h("li",
  h(`span.square.${outcome}`, { role: "img", "aria-label": OUTCOMES[outcome].word }, OUTCOMES[outcome].sign), h("div", h("b", name), detail));

function checks({ result }) {
  const { checks = [], judge, judgements = judge ? [judge] : [], ratings = [] } = result;
  const grounds = (opinion) => [opinion.model && h("span.quiet", ` ${opinion.model}`),
    opinion.criterion && h("p.quiet", `Criterion: ${plain(opinion.criterion)}`), h("p", plain(opinion.reasoning)),
    ...opinion.evidence.map((quote) => h("blockquote", plain(quote)))];
  const turn = ({ diagnostics }) => (diagnostics?.turn ? `Turn ${diagnostics.turn}: ` : "");
  const unasked = !judgements.length && result.benchmarkResult?.criterion;
  const why = checks.some((check) => !check.passed) ? "skipped, as a check failed" : "no verdict, as the trial ended before one";
  return (checks.length + judgements.length + ratings.length > 0 || unasked) && h("ul.checks",
    checks.map((check) => checkRow(check.passed ? "pass" : "fail", turn(check) + plain(check.check),
      check.description && ` ${plain(check.description)}`, h("p", plain(check.detail)))),
    unasked && checkRow("skip", `Judge: ${why}`, h("p.quiet", `Criterion: ${plain(unasked)}`)),
    judgements.map((one) => checkRow(one.verdict === "pass" ? "pass" : "fail", `Judge: ${one.verdict}`, ...grounds(one))),
    ratings.map((one) => h("li", h("span.square"), h("div", h("b", `${plain(one.name)}: ${one.score}`), grounds(one)))));
}

const sorted = (value) => (value?.constructor === Object ? Object.keys(value).sort().map((key) => [key, sorted(value[key])])
  : Array.isArray(value) ? value.map(sorted) : value);

/** What a right answer holds, where the benchmark says. */
function expected({ result, events }) {
  const { expectedOutcome, expected: answer, expectedActions, expectedOutputs, context } = result.benchmarkResult ?? {};
  const signature = (name, parameters) => JSON.stringify([name, sorted(parameters)]), listed = (value) => (Array.isArray(value) ? value : null);
  const made = new Set(stepsOf(events ?? []).filter((step) => step.event.type === "tool_call" && !step.dropped)
    .map((step) => signature(step.event.toolName, step.extra.parameters)));
  const parts = [
    ...Object.entries({ Outcome: expectedOutcome, Answer: answer, "The judge's context": context })
      .map(([title, text]) => text != null && [h("h4", title), textBlock(plain(text), ".prose.task")]),
    listed(expectedActions)?.length === 0 && quiet("No tool call was needed."),
    listed(expectedActions)?.length > 0 && h("ul.checks", expectedActions.map((action) => {
      const done = made.has(signature(action?.name, action?.kwargs));
      return checkRow(done ? "pass" : "fail", plain(action?.name), !done && " was not called with", h("p", plain(JSON.stringify(action?.kwargs))));
    })),
    listed(expectedOutputs)?.length > 0 && quiet(`To tell the user: ${expectedOutputs.map(plain).join(", ")}`),
  ];
  return parts.some(Boolean) && parts;
}

const textBlock = (text, kind = "") => h(`pre.block${kind}`, { tabindex: 0 }, text);
const answer = ({ result }) => (result.finalText || result.action) && textBlock(plain(result.finalText || result.action), ".prose");

function task({ events, result }) {
  const { chats, input } = result?.benchmarkResult ?? {}; // a chat's first message may be of its history
  const asked = (chats && input) || (events?.find(isTask)?.message ?? result?.task ?? input);
  return asked != null && textBlock(plain(asked), ".prose.task");
}

/** A hunk's own counts say where it ends, so that a removed line "-- x" is not taken for a file's header. */
function diffFiles(patch) {
  const files = [];
  let file, old = 0, next = 0, oldLeft = 0, nextLeft = 0;
  for (const text of patch.replace(/\n$/, "").split("\n")) {
    const hunk = /^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@/.exec(text);
    if ((oldLeft > 0 || nextLeft > 0) && /^([-+ ]|$)/.test(text)) {
      const kind = { "+": "added", "-": "removed" }[text[0]] ?? "same";
      file.lines.push({ kind, text, old: kind !== "added" && (oldLeft--, old++), next: kind !== "removed" && (nextLeft--, next++) });
      continue;
    }
    if (!file || text.startsWith("diff ") || (text.startsWith("--- ") && file.lines.some((line) => line.kind === "hunk"))) {
      files.push((file = { name: /^diff --git .* "?b\/(.*?)"?$/.exec(text)?.[1], lines: [] }));
    }
    if (hunk) [old, oldLeft, next, nextLeft] = hunk.slice(1).map((number) => Number(number ?? 1));
    if (text.startsWith("+++ ")) file.name ??= text.slice(4).replace(/^b\//, "");
    else if (!/^(diff |index |--- )/.test(text)) file.lines.push({ kind: hunk ? "hunk" : "about", text });
  }
  return files;
}

const diff = ({ result, side, query }) => result.patch && diffFiles(plain(result.patch)).map(({ name, lines }, index) => {
  const count = (kind) => lines.filter((line) => line.kind === kind).length, body = h(".code", { tabindex: 0 });
  const draw = () => body.hasChildNodes() || put(body, lines.map(({ kind, text, old, next }) =>
    h(`.line.${kind}`, { "data-old": old, "data-new": next }, h("span", text))));
  const open = (index < 10 && lines.length < 600) || Boolean(query && lines.some((line) => query.any.test(line.text)));
  if (open) draw();
  return h("details.file", { id: `file-${side}-${index}`, open, ontoggle: draw },
    h("summary", markIn(h("code", name ?? "patch"), query), h("span.plus", `+${count("added")}`), h("span.minus", `−${count("removed")}`)), body);
});

function logBlock({ name, text, skipped }) {
  if (text === undefined) return h("p.alarm", `${name} is gone.`);
  const lines = plain(text).split(/^((?:FAILED|ERROR|FAIL:|E {3}|PASSED).*)$/m)
    .map((part, i) => (i % 2 ? h(part.startsWith("PASSED") ? "span.plus" : "span.minus", part) : part));
  return [h("h4", name, skipped > 0 && `, without its first ${counted(skipped, "byte")}`), textBlock(lines, ".log")];
}

function logs(wanted) {
  return ({ result }) => {
    const isNews = ({ text }) => !["", result.finalText?.trim() ?? ""].includes(text?.trim());
    const found = result.logs.filter((log) => wanted.includes(log.kind) && isNews(log));
    return found.length > 0 && found.map(logBlock);
  };
}

const record = ({ result }) => [
  quiet("Files: ", h("code", result.folder), " in the run directory"),
  result.error?.stack && textBlock(plain(result.error.stack)),
  result.benchmarkResult != null && textBlock(plain(result.benchmarkResult)),
];

const SECTIONS = [
  ["Task", task], ["Checks and judge", checks], ["Expected", expected], ["Answer", answer], ["Diff", diff],
  ["Timeline", timeline], ["Verifier log", logs(["verifier-log"])], ["Agent output", logs(["stdout", "stderr"])], ["Record", record],
];

/** The most telling trial to put beside this one: of another run and with another outcome, if there is one. */
function counterpart(instance, trial) {
  const interest = (other) => 2 * (other.run !== trial.run) + (other.outcome !== trial.outcome) - 4 * ["missing", "waiting"].includes(other.outcome);
  return instance.trials.filter((other) => other !== trial).sort((a, b) => interest(b) - interest(a))[0];
}

function picker(instance, chosen, side, state) {
  const href = (trial) => trialLink(...chosen.with(side, trial));
  return instance.trials.length > 1 && h("nav.picker", { "aria-label": side ? "Trial on the right" : "Trial" },
    instance.byRun.filter((trials) => trials.length).map((trials) => h("span.squares", runBadge(trials[0].run),
      trials.map((trial) => square(trial, state, { href: href(trial), "aria-current": trial === chosen[side] && "true" })))));
}

/** `route` is the keys of the instances to step through. */
function trialBar(instance, chosen, route, state) {
  const place = route.indexOf(instance.key), other = counterpart(instance, chosen[0]);
  const neighbour = (id, offset, label, sign) => {
    const next = place >= 0 && instances.find(({ key }) => key === route[place + offset]);
    if (!next) return h("span.button.off", { "aria-hidden": true }, sign);
    const same = chosen.map(({ key }) => next.trials.find((trial) => trial.key === key));
    const follow = same.every(Boolean) && !state.show && !state.cause && !state.q && state.order !== "review";
    return h("a.button", { id, href: follow ? trialLink(...same) : instanceLink(next, state), "aria-label": label, title: label }, sign);
  };
  return h(".trial-bar",
    h("a.button", { id: "back", href: link(NO_TRIAL) }, "← Grid"),
    h("h2", { id: "trial-title", tabindex: -1 }, plain(instance.id)),
    other && h("a.button", { id: "beside", href: trialLink(chosen[0], chosen[1] ? null : other) }, chosen[1] ? "One trial" : "Side by side"),
    h("span.pager", neighbour("previous", -1, "Previous instance (k)", "↑"),
      place >= 0 && h("span.quiet", `${place + 1} of ${whole(route.length)}`), neighbour("next", 1, "Next instance (j)", "↓")));
}

const withoutRepeat = (cells) => [...new Map(cells.filter(Boolean).map((cell) => [cell.textContent, cell])).values()];

function jumpTo(title) {
  const section = byId("trial").querySelector(`section[aria-label="${title}"]`);
  section.scrollIntoView();
  section.focus();
}

/** `read` is the chosen trials, loaded. Stacked on a phone, each side says whose it is. */
function trialPage(instance, read, route, state) {
  const chosen = read.map(({ trial }) => trial), query = state.deep && queryOf(state.q);
  const sides = read.map((each, side) => ({ ...each, side, query }));
  const row = (cells) => h(cells.length > 1 ? ".sides.two" : ".sides", cells.map((cell, side) =>
    h(".side", cells.length > 1 && verdictHead(chosen[side], ".whose"), cell ? markIn(h(".content", cell), query) : quiet("None."))));
  const sections = SECTIONS
    .map(([title, draw]) => [title, sides.map((side) => (side.result || [task, timeline].includes(draw)) && draw(side, state))])
    .filter(([, cells]) => cells.some(Boolean))
    .map(([title, cells]) => [title, title === "Task" ? withoutRepeat(cells) : cells]);
  const groups = new Set([...(isMixed() ? [instance.subject] : []), ...chosen.flatMap((trial) => trial.groups)]);
  return [
    h(".sticky", trialBar(instance, chosen, route, state),
      h("nav.jumps", { "aria-label": "Sections" }, sections.map(([title]) => button(".link", () => jumpTo(title), title))),
      h(chosen.length > 1 ? ".sides.two" : ".sides", chosen.map((trial) => verdictHead(trial)))),
    h("section.card.verdict", { "aria-label": "Verdict" },
      groups.size > 0 && h("p.groups", [...groups].map((group) => h("span", group))),
      row(sides.map((side) => [picker(instance, chosen, side.side, state), verdict(side), viewer?.trialTools(side)]))),
    sections.map(([title, cells]) => fill(card(title, row(cells)), { "aria-label": title, tabindex: -1 }, [])),
    caveats(noteLines([...new Set(chosen.map((trial) => trial.run))], "notes")),
  ];
}

/** Logs show their end, unless a search's best match is there. */
function showStart() {
  for (const log of byId("trial").querySelectorAll(".log")) log.scrollTop = log.scrollHeight;
  scrollTo(0, 0);
  byId("trial-title").focus({ preventScroll: true });
  const marks = [...byId("trial").querySelectorAll("mark")];
  marks.reduce((best, mark) => (mark.textContent.length > best.textContent.length ? mark : best), marks[0])?.scrollIntoView({ block: "center" });
}
