// The top of the overview: the scores, what they cost, and how the runs differ.

/** A note that does not hold for all of these runs names its own. */
const noteLines = (among, key, ...lead) => [...new Set(among.flatMap((run) => run[key]))].map((note) => {
  const owners = among.filter((run) => run[key].includes(note));
  return h("li", owners.length < among.length && owners.map(runBadge), lead.map((word) => h("b", word)), plain(note));
});
const caveats = (lines) => lines.length > 0 && h("ul.note", { "aria-label": "Caveats" }, lines);

function scoreRow(run) {
  const s = run.summary, rated = run.rated && s.interval;
  const count = (number, word, alarm) => h(alarm && number ? "span.alarm" : "span", h("b", whole(number)), ` ${word}`);
  return h("article.score",
    h(".who", h("h3", runBadge(run), run.name), h("p.quiet", { title: run.facts }, run.facts)),
    h(".rate", h(rated ? "strong" : "strong.words", run.score),
      rated && h("span.quiet", `95% interval ${percentRange(s.interval)}`)),
    rated && h(`.range.run-${run.index % 6}`, intervalBar(s.passRate, s.interval, { tick: run.floor?.rate }),
      h(".axis", h("span", "0"), run.floor && h("span", `the mark is the floor, ${percent(run.floor.rate)}`), h("span", "100%"))),
    h("p.counts",
      h("span", h("b", `${whole(s.passed)}/${whole(s.planned)}`), run.rated ? " passed/planned" : " ok/planned"),
      count(s.scored, "scored"), count(s.errors, "errored", true), count(s.missing, run.going ? "to do" : "missing", !run.going),
      s.skipped > 0 && count(s.skipped, "skipped"), s.retries > 0 && count(s.retries, "retries", true),
      s.knownCostUsd != null && h("span", h("b", run.cost), " spent")));
}

/** One track for each metric, on a scale that all its runs share. */
function metricsCard() {
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.summary.metrics)))].sort();
  return names.length > 0 && h("section.card", { "aria-label": "Metrics" }, h("h2", "Metrics"), h(".metrics", names.map((name) => {
    const means = runs.filter((run) => Object.hasOwn(run.summary.metrics, name)).map((run) => [run, run.summary.metrics[name]]);
    const ends = means.flatMap(([, { mean, interval }]) => interval ?? [mean]);
    const from = Math.min(0, ...ends), to = Math.max(1, ...ends);
    return h("div", h("h3", plain(name)), means.map(([run, { mean, interval, lacking }]) => {
      const spread = interval ? `95% interval ${interval.map(figure).join(" to ")}` : "no interval";
      return h(`.metric.run-${run.index % 6}`, h("b", runBadge(run), figure(mean)), intervalBar(mean, interval ?? [mean, mean], { from, to, label: spread }),
        h("span.quiet", spread, lacking > 0 && `; not in ${counted(lacking, "trial")}`));
    }));
  })));
}

/** The free place nearest to a point, for its letter. */
function freePlace([x, y], taken) {
  for (let step = 0; ; step++) {
    const reach = step && 22 * Math.ceil(step / 8), turn = step * Math.PI / 4;
    const place = [x + reach * Math.cos(turn), y + reach * Math.sin(turn)];
    const inside = place[0] > 50 && place[0] < 362 && place[1] > 9 && place[1] < 176;
    if (step > 200 || (inside && taken.every(([a, b]) => Math.hypot(a - place[0], b - place[1]) > 19))) return place;
  }
}

/** Score against cost; against time where costs are not known. Only runs of the same instances share a plot. */
function scatter(family) {
  const axes = [["costUsd", "cost", dollars], ["agentMs", "agent time", time]].map(([key, name, shown]) => ({
    name, shown, x: (run) => run.summary.perTrial[key].mean,
    drawn: family.filter((run) => run.rated && run.summary.interval && run.summary.perTrial[key]),
  }));
  const axis = axes.find(({ drawn }) => drawn.length > 1);
  if (!axis) return null;
  const most = 1.1 * Math.max(...axis.drawn.map(axis.x)) || 1;
  const step = roundedUp(most / 4), steps = Math.ceil(most / step);
  const x = (value) => 56 + 290 * value / (step * steps), y = (share) => 172 - 160 * share;
  const left = family.filter((run) => !axis.drawn.includes(run));
  const points = axis.drawn.map((run) => ({ run, at: [x(axis.x(run)), y(run.summary.passRate)] })), taken = [];
  for (const point of points) {
    point.letter = freePlace(point.at, [...taken, ...points.filter((other) => other !== point).map((other) => other.at)]);
    taken.push(point.letter);
  }
  return card(`Score against ${axis.name} per trial${isMixed() ? `: ${family[0].subject}` : ""}`,
    svg("svg", { class: "scatter", viewBox: "0 0 372 200", role: "img", "aria-label": `Pass rate against mean ${axis.name}` },
      [0, 0.25, 0.5, 0.75, 1].map((share) => [
        svg("line", { class: "rule", x1: 42, x2: 360, y1: y(share), y2: y(share) }),
        svg("text", { x: 36, y: y(share) + 4, "text-anchor": "end" }, `${100 * share}%`)]),
      Array.from({ length: steps + 1 }, (_, i) =>
        svg("text", { x: x(i * step), y: 196, "text-anchor": "middle" }, i ? axis.shown(i * step) : "0")),
      points.map(({ run, at: [across, up], letter }) => svg("g", { class: `spread run-${run.index % 6}` },
        svg("line", { x1: across, x2: across, y1: y(run.summary.interval[0]), y2: y(run.summary.interval[1]) }),
        svg("path", { d: `M${letter}L${across},${up}m-3,0a3,3 0 1 0 6,0a3,3 0 1 0 -6,0` }))),
      points.map(({ run, letter: [across, up] }) => svg("g", { class: `point run-${run.index % 6}` },
        svg("title", null, `${run.name}: ${run.score}, ${axis.shown(axis.x(run))}`),
        svg("circle", { cx: across, cy: up, r: 9 }), svg("text", { x: across, y: up + 4, "text-anchor": "middle" }, run.letter)))),
    left.length > 0 && quiet(`Not drawn, for lack of a figure: ${left.map((run) => run.name).join(", ")}`));
}

function comparisonCard(comparison, index) {
  const [before, after] = [comparison.before, comparison.after].map(runNamed);
  const reach = Math.min(1, 1.2 * Math.max(...report.comparisons.flatMap((each) => each.interval?.map(Math.abs) ?? [])));
  const changed = (kind) => button(`.chip.${kind}`, () => narrow({ show: `${kind}-${index}` }),
    `${comparison[kind].length} ${kind}`, { disabled: !comparison[kind].length });
  return h(`section.card.comparison.${comparison.verdict}`,
    h("h2", runBadge(after), after.name, h("span.quiet", " against "), runBadge(before), before.name),
    h(".difference", h("strong", points(comparison.difference), h("small", " points")), h("span.pill", comparison.word),
      comparison.interval && intervalBar(comparison.difference, comparison.interval,
        { from: -reach, to: reach, tick: 0, label: `95% interval ${comparison.interval.map(points).join(" to ")}` }),
      comparison.interval && h("span.chips", changed("fixed"), changed("broken"))),
    h("ul.lines", comparison.lines.map((line) => h("li", line)),
      comparison.warnings.map((warning) => h("li.alarm", `Warning: ${warning}`))));
}

function gateCard({ answer, findings, comparisons }) {
  const broke = (comparison) => comparison.broken.slice(0, 50).map(({ instanceId }) => {
    const trial = runNamed(comparison.after).trials.find((each) => each.instanceId === instanceId && each.outcome === "fail");
    return [" ", h("a.linked", { href: trialLink(trial) }, plain(instanceId))];
  });
  return h("section.card", { "aria-label": "Gate" },
    h("h2", h(`span.pill.${{ passed: "pass", failed: "fail" }[answer] ?? "error"}`, `Gate ${answer}`)),
    h("ul.lines", findings.map((line) => h("li", plain(line))), comparisons.map((comparison) => [
      h("li", h("b", `${comparison.after} against the baseline`)), comparison.lines.map((line) => h("li", line)),
      comparison.broken?.length > 0 && h("li", `${whole(comparison.broken.length)} broken:`, broke(comparison))])));
}

function headline() {
  const families = [...new Set(runs.map((run) => run.family))].map((family) => runs.filter((run) => run.family === family));
  const plots = families.map(scatter).filter(Boolean);
  return h(".cards.single", report.gate && gateCard(report.gate),
    caveats([...noteLines(runs, "notes"), ...noteLines(runs, "flagNotes", "Flagged: "),
      ...(isMixed() ? [h("li", "runs of different instances are not compared with each other")] : [])]),
    h(".headline", h("section.card.scores", { "aria-label": "Scores" }, runs.map(scoreRow)), plots.length > 0 && h(".cards.single", plots)),
    report.comparisons.length > 0 && h(".comparisons", report.comparisons.map(comparisonCard)), metricsCard());
}
