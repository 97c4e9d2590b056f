// The grid of instances by run and attempt, with its filters.

const ROWS_AT_ONCE = 200;

const having = (outcome) => (trials) => trials.some((trial) => trial.outcome === outcome);
const isFlaky = (trials) => having("pass")(trials) && having("fail")(trials);
const runNamed = (name) => runs.find((run) => run.name === name);

/** By the name in the address: a label, and a test of an instance's chosen trials. */
const filters = () => new Map([
  ["", ["All", () => true]],
  ["disputed", ["Disagreements", (trials) => trials.some(isDisputed)]],
  ...["running", "fail", "pass", "error", "missing", "skip"].map((outcome) => [outcome, [OUTCOMES[outcome].word, having(outcome)]]),
  ["flaky", ["Flaky", (trials) => trials.length > 1 && runs.some((run) => isFlaky(trials.filter((trial) => trial.run === run)))]],
  ["flagged", ["Flagged", (trials) => trials.some((trial) => trial.flags)]],
  ["labelled", ["Labelled", (trials) => trials.some((trial) => trial.label)]],
  ...report.comparisons.flatMap((comparison, index) => (comparison.scores ? [] : ["Fixed", "Broken"]).map((word) => {
    const after = runNamed(comparison.after), ids = new Set(comparison[word.toLowerCase()].map((entry) => entry.instanceId));
    const test = ([{ run, instanceId }]) => run.family === after.family && ids.has(instanceId);
    return [`${word.toLowerCase()}-${index}`, [report.comparisons.length > 1 ? `${word} by ${after.letter}` : word, test]];
  })),
]);

const highest = (trials, weight) => trials.reduce((most, trial) => Math.max(most, weight(trial) ?? 0), 0);
const needOfReview = (trial) => (isDisputed(trial) ? 3 : trial.label ? 0 : trial.judged ? 2 : 1);
const orders = () => new Map([
  ["", ["By name", () => 0]],
  ["failing", ["Most failures", (trials) => trials.filter((trial) => trial.outcome !== "pass").length]],
  ["cost", ["Highest cost", (trials) => highest(trials, (trial) => trial.costUsd)]],
  ["time", ["Longest time", (trials) => highest(trials, (trial) => trial.agentMs)]],
  ...(viewer ? [["review", ["To review", (trials) => highest(trials, needOfReview)]]] : []),
]);

const chosenTrials = (instance, { run }) => (run ? instance.trials.filter((trial) => trial.run.letter === run) : instance.trials);

function searched(state) {
  const query = queryOf(state.q);
  if (query && state.deep) searchTraces(query);
  const fits = (trial) => (!query || matchRank(trial, state))
    && (!state.group || trial.groups.includes(state.group)) && (!state.cause || trial.cause === state.cause);
  return instances.filter((instance) => chosenTrials(instance, state).some(fits));
}

function shownInstances(state, candidates = searched(state)) {
  const [test, weight] = [[filters(), state.show], [orders(), state.order]].map(([all, name]) => (all.get(name) ?? all.get(""))[1]);
  return candidates.filter((instance) => test(chosenTrials(instance, state)))
    .map((instance) => [weight(chosenTrials(instance, state)), instance])
    .sort((a, b) => b[0] - a[0]).map(([, instance]) => instance);
}

/** The trial that best shows why the instance is in the list: of equals, the first of the last run. */
function telling(instance, state) {
  const chosen = chosenTrials(instance, state), reviewing = state.order === "review" || state.show === "disputed";
  const merits = (trial) => [
    state.cause ? trial.cause === state.cause : trial.outcome === state.show || (state.show === "labelled" && Boolean(trial.label)),
    matchRank(trial, state), reviewing && needOfReview(trial), Boolean(trial.flags),
    Boolean(trial.reason) && trial.outcome !== "pass", trial.outcome === "fail", !["missing", "waiting"].includes(trial.outcome), trial.run.index,
  ];
  return (chosen.length ? chosen : instance.trials).map((trial) => [merits(trial), trial])
    .sort(([a], [b]) => a.reduce((order, merit, index) => order || b[index] - merit, 0))[0][1];
}

/** Under a comparison's filter an instance opens with both runs side by side. */
function instanceLink(instance, state) {
  const [, kind, index] = /^(fixed|broken)-(\d+)$/.exec(state.show) ?? [];
  const comparison = report.comparisons[index];
  const [before, after] = [comparison?.before, comparison?.after].map((name, side) => {
    const outcome = (kind === "fixed") === (side === 1) ? "pass" : "fail";
    return instance.trials.find((trial) => trial.run.name === name && trial.outcome === outcome);
  });
  return before && after ? trialLink(before, after, state) : trialLink(telling(instance, state), null, state);
}

function narrow(changes) {
  change({ show: "", group: "", cause: "", q: "", run: "", ...changes });
  byId("instances").scrollIntoView({ block: "nearest" });
}

/** The least and the most of any trial. */
function range(trials, key, shown) {
  const values = trials.map((trial) => trial[key]).filter(Number.isFinite);
  return values.length > 0 && [...new Set([Math.min(...values), Math.max(...values)].map(shown))].join("–");
}

function gridRow(instance, state) {
  const trial = telling(instance, state), trials = chosenTrials(instance, state);
  const why = trial.flags ? `flagged: ${trial.flags.join(", ")}`
    : ["ok", "waiting"].includes(trial.status) ? "" : plain(trial.reason ?? trial.cause).trim().replace(/(?<=[\p{L}\d])\n/gu, ";\n");
  return h("tr",
    h("th", { scope: "row" }, h("a", { href: instanceLink(instance, state), tabindex: -1 }, plain(instance.id)),
      isMixed() && h("span.quiet", plain(instance.subject))),
    instance.byRun.map((own) =>
      h("td", h(".squares", own.map((each) => square(each, state, { href: trialLink(each, null, state), tabindex: -1 }))))),
    h("td.why", { title: why }, why && runBadge(trial.run), why),
    h("td.number", range(trials, "costUsd", dollars)), h("td.number", range(trials, "agentMs", time)));
}

/** The grid is one stop for the Tab key, and the arrows move inside it. */
function focusCell(cell) {
  if (!cell) return;
  for (const other of byId("grid").querySelectorAll("a[tabindex='0']")) other.tabIndex = -1;
  cell.tabIndex = 0;
  cell.focus();
}

function moveInGrid(rows, columns) {
  const here = document.activeElement, row = here.closest("#grid tbody tr");
  if (!row) return focusCell(byId("grid").querySelector("a[tabindex='0']"));
  const column = [...row.querySelectorAll("a")].indexOf(here) + columns;
  const cells = [...(row.parentElement.rows[row.sectionRowIndex + rows] ?? row).querySelectorAll("a")];
  focusCell(cells[Math.max(0, Math.min(column, cells.length - 1))]);
}

const filterChips = (candidates, state) => h(".chips", { role: "group", "aria-label": "Show" },
  [...filters()].map(([show, [label, test]]) => {
    const count = candidates.filter((instance) => test(chosenTrials(instance, state))).length, pressed = show === (state.show ?? "");
    return (count > 0 || pressed) && button(".chip", () => change({ show }), [label, " ", h("span.count", whole(count))],
      { id: `show-${show}`, "aria-pressed": String(pressed) });
  }),
  ["group", "cause"].map((name) => state[name]
    && button(".chip", () => change({ [name]: "" }), `${state[name]} ✕`, { "aria-pressed": "true", title: "Remove this filter" })));

/** `leastRows` reaches the instance that was last open. */
function gridCard(state, leastRows) {
  const candidates = searched(state), shown = shownInstances(state, candidates);
  const most = Math.max(ROWS_AT_ONCE, leastRows, Number(state.rows) || 0), cut = shown.length > most;
  const heading = (text) => h("th.number", { title: "The least and the most of any trial" }, text);
  return h("section.card.instances", { id: "instances" },
    h(".toolbar", h("h2", "Instances"), searchField("q", { placeholder: "Search  /", "aria-label": "Search instances" }),
      h("label.check", h("input", { id: "deep", type: "checkbox", "data-view": true, onchange: (event) => change({ deep: event.target.checked && "1" }) }),
        "in traces and logs"),
      runs.length > 1 && choice("run", "Filter on", [["", "Any run"], ...runs.map((run) => [run.letter, `Run ${run.letter}`])]),
      choice("order", "Order", [...orders()].map(([value, [text]]) => [value, text]))),
    filterChips(candidates, state),
    h(".scroll", h("table.grid", { id: "grid" },
      h("thead", h("tr", h("th", { scope: "col" }, "Instance"),
        runs.map((run) => h("th", { scope: "col", title: run.name }, runBadge(run) || "Trials")),
        h("th.why", "Reason"), heading(runs.some((run) => run.summary.knownCostUsd != null) && "Cost"), heading("Time"))),
      h("tbody", shown.slice(0, most).map((instance) => gridRow(instance, state))))),
    h(".foot",
      h("span", { id: "shown", role: "status" }, state.deep && queryOf(state.q) && inTraces.busy ? "Searching…"
        : `${cut ? `The first ${whole(most)}` : whole(shown.length)} of ${counted(cut ? shown.length : instances.length, "instance")}`),
      cut && button("", () => change({ rows: 5 * most }, "rows"), "Show more", { id: `more-${most}` }),
      h("span.legend", Object.entries(OUTCOMES)
        .filter(([outcome]) => instances.some((instance) => having(outcome)(instance.trials)))
        .map(([outcome, { sign, word }]) => h("span", h(`span.square.${outcome}`, { "aria-hidden": true }, sign), word)))));
}
