// Beside the grid: one run's figures. A cause or a group narrows the grid to its instances.

const PER_TRIAL = [
  ["inputTokens", "Tokens in", whole], ["outputTokens", "Tokens out", whole], ["modelCalls", "Model calls", whole],
  ["costUsd", "Cost", dollars], ["agentMs", "Agent time", time], ["elapsedMs", "Whole trial", time],
];

const narrowing = (text, run, changes) =>
  button(".link", () => narrow({ ...changes, run: runs.length > 1 && run.letter }), text, { "data-run": run.letter });
const meter = (share, kind) => h(`.meter.${kind}`, h("i", { style: `width:${100 * share}%` }));

function causesCard(run) {
  const causes = run.summary.failures;
  return causes.length > 0 && card("Failure causes", table(null, causes.map(({ status, kind, count }) => {
    const cause = [status, kind].filter(Boolean).join(" · ");
    return [narrowing(cause, run, { cause }), meter(count / causes[0].count, outcomeOf(status, run)), whole(count)];
  })));
}

function attemptsCard({ summary: s }) {
  const ks = Object.keys(s.passAtK);
  const estimates = Object.entries(s.estimatedPassHatK).map(([k, rate]) => `all of ${k} runs ${percent(rate)}`);
  return ks.length > 1 && card("Attempts",
    table(["k", "pass@k: any", "pass^k: all", "instances"],
      ks.map((k) => [k, percent(s.passAtK[k]), percent(s.passHatK[k]), whole(s.instancesAtK[k])])),
    quiet(`Estimated, not measured: ${estimates.join(", ")}. ${counted(s.flaky.length, "flaky instance")}.`));
}

function usageCard({ summary: s }) {
  const rows = PER_TRIAL.filter(([key]) => s.perTrial[key])
    .map(([key, name, shown]) => [name, ...["mean", "p50", "p95"].map((figure) => shown(s.perTrial[key][figure]))]);
  return rows.length > 0 && card("Per scored trial", table(["", "mean", "p50", "p95"], rows), pairs([
    ["Cost per resolved", known(s.costPerResolvedUsd, dollars)],
    ["Cache hit rate", known(s.cacheHitRate, percent)],
    ["Cost unknown for", s.unpricedTrials > 0 && counted(s.unpricedTrials, "trial")],
  ]));
}

function toolsCard({ summary: s }) {
  const tools = Object.entries(s.toolCalls).sort((a, b) => b[1] - a[1]);
  return tools.length > 0 && card("Calls per tool",
    table(null, tools.map(([name, count]) => [name, meter(count / tools[0][1], "tool"), whole(count)])));
}

const groupCards = (run) => Object.entries(run.rated ? run.summary.groups : {})
  .filter(([, groups]) => Object.values(groups).some((group) => group.scored < run.summary.scored))
  .map(([label, groups]) => card(`By ${label}`, table(null, Object.entries(groups)
    .sort((a, b) => b[1].scored - a[1].scored)
    .map(([name, group]) => [
      narrowing(name, run, { group: `${label}: ${name}` }), intervalBar(group.passRate, group.interval),
      percent(group.passRate), h("span.quiet", `${group.passed}/${group.scored}`),
    ]))));

function damageCard(run) {
  const files = Object.entries(run.damaged);
  return files.length > 0 && card("Files that cannot be read", pairs(files));
}

function breakdown(state) {
  const run = runs.find((each) => each.letter === state.figures) ?? runs.at(-1);
  return h("aside.breakdown", { "aria-label": "Figures of one run" },
    runs.length > 1 && h("label.field", "Figures of",
      choice("figures", "Figures of", runs.map((each) => [each === runs.at(-1) ? "" : each.letter, `${each.letter} · ${each.name}`]))),
    h(`.cards.run-${run.index % 6}`, damageCard(run), viewer?.agreementCard(run), causesCard(run), groupCards(run),
      attemptsCard(run), usageCard(run), toolsCard(run)));
}
