// Runs over time: their figures, the choice of two to compare, and one instance's record.

const RUNS_AT_ONCE = 50;

const seriesOf = (row) => `${row.subject} · ${row.label}`;
const runLink = (ids, more) => link({ runs: ids.join(RUN_SEPARATOR), ...more }, {});
const runWords = ({ commit, started }) => (commit ? `commit ${commit}, ${started}` : started);

/** `rows` is oldest first, and `of` gives each one's mean and interval, if it has them. */
function trend(title, rows, of, shown, reaching = []) {
  const drawn = rows.map((row, index) => ({ row, index, ...of(row) })).filter(({ mean }) => Number.isFinite(mean));
  if (!drawn.length) return null;
  const ends = [0, ...reaching, ...drawn.flatMap(({ mean, interval }) => interval ?? [mean])];
  const [down, up] = [-Math.min(...ends), Math.max(...ends)].map((size) => roundedUp(size, [1, 1.5, 2, 3, 4, 6, 8, 10]));
  const low = 0 - down || 0, high = up || (down ? 0 : 1), width = 300 / rows.length;
  const x = (index) => 62 + width * (index + 0.5), y = (value) => 140 - 128 * (value - low) / (high - low);
  const named = drawn.filter((_, i) => (drawn.length - 1 - i) % Math.ceil(rows.length / 4) === 0);
  return h("section.card", { "aria-label": title }, h("h2", title),
    svg("svg", { class: "scatter run-0", viewBox: "0 0 384 166" },
      [low, (low + high) / 2, high].map((value) => [
        svg("line", { class: "rule", x1: 62, x2: 362, y1: y(value), y2: y(value) }),
        svg("text", { x: 56, y: y(value) + 4, "text-anchor": "end" }, shown(value))]),
      named.map(({ row, index }) => svg("text", { x: x(index), y: 160, "text-anchor": "middle" },
        row.commit?.slice(0, 7).concat(row.commit.endsWith("-dirty") ? "+" : "") ?? row.started.slice(5, 16))),
      svg("polyline", { class: "trend", points: drawn.map(({ index, mean }) => `${x(index)},${y(mean)}`).join(" ") }),
      drawn.map(({ row, index, mean, interval }) => svg("a", { class: "spread", href: runLink([row.id]), tabindex: -1 },
        svg("title", null, `${shown(mean)}${interval ? `, 95% interval ${interval.map(shown).join(" to ")}` : ""}: ${[runWords(row), ...row.remarks].join(", ")}`),
        interval && svg("line", { x1: x(index), x2: x(index), y1: y(interval[0]), y2: y(interval[1]), style: `stroke-width:${Math.min(6, width)}` }),
        svg("circle", { cx: x(index), cy: y(mean), r: Math.min(4, 1 + width / 3) })))));
}

function runRow(row, picked) {
  const others = picked.filter((id) => id !== row.id);
  const pick = () => change({ picked: (picked.includes(row.id) ? others : [...others, row.id]).join(RUN_SEPARATOR) }, "picked");
  return h("tr",
    h("td", h("input", { type: "checkbox", id: `pick ${row.id}`, "data-picked": picked.join(), checked: picked.includes(row.id), "aria-label": `Compare ${row.id}`, onchange: pick })),
    h("th", { scope: "row" }, h("a", { href: runLink([row.id]) }, plain(seriesOf(row))), h("span.quiet", plain(`${runWords(row)}, ${row.id}`))),
    h("td.why", row.going && h("span.pill.running", "Running"), " ", row.remarks.join(", ")),
    h("td.range-cell.run-0", row.rate && intervalBar(row.rate.mean, row.rate.interval)),
    h("td.score-cell", h("b", row.score)), h("td.number", row.passed), h("td.number", row.spent));
}

function historyPage({ runs: all, folder, problems }, state) {
  if (!all.length) {
    return [caveats(problems.map((problem) => h("li", plain(problem)))),
      card("No runs yet", quiet(`A run shows here as soon as it starts in ${folder}. Try `, h("code", "kbench init && kbench eval"), "."))];
  }
  const series = [...new Set(all.map(seriesOf))], chosen = series.includes(state.series) ? state.series : series[0];
  const rows = all.filter((row) => seriesOf(row) === chosen && !row.going).reverse();
  const metrics = [...new Set(rows.flatMap((row) => Object.keys(row.metrics)))].sort();
  const picked = all.map(({ id }) => id).filter((id) => state.picked?.split(RUN_SEPARATOR).includes(id)).reverse();
  const listed = state.series === chosen ? all.filter((row) => seriesOf(row) === chosen) : all, most = Number(state.rows) || RUNS_AT_ONCE;
  return [
    caveats(problems.map((problem) => h("li", plain(problem)))),
    h(".toolbar", choice("series", "Runs of", [["", "All runs"], ...series.map((name) => [name, plain(name)])]),
      h("span.quiet", `The plots show ${counted(rows.length, "run")} of ${plain(chosen)}, with 95% intervals.`)),
    h(".trends", trend("Pass rate", rows, (row) => row.rate, percent, [1]), trend("Cost per trial", rows, (row) => row.cost, dollars),
      metrics.map((name) => trend(plain(name), rows, (row) => row.metrics[name], figure))),
    h("section.card", { "aria-label": "Runs" },
      h(".toolbar", h("h2", counted(listed.length, "run")),
        picked.length > 1 ? h("a.button", { href: runLink(picked) }, `Compare ${picked.length} runs`) : h("span.quiet", "Tick two to compare them.")),
      h(".scroll", h("table.grid.runs", h("tbody", listed.slice(0, most).map((row) => runRow(row, picked))))),
      listed.length > most && h(".foot", button("", () => change({ rows: 5 * most }, "rows"), "Show more", { id: `more-${most}` }))),
  ];
}

let records = { of: new Map() };

/** How the trial's instance did in the runs of the same agent, up to the latest. */
function recordOf(trial) {
  if (records.address !== location.hash) records = { address: location.hash, of: new Map(), old: records.of };
  const { of, old } = records, key = JSON.stringify([trial.run.id, trial.instanceId]);
  if (!of.has(key)) {
    of.set(key, old.get(key) ?? []);
    ask("record", { trials: [nameOf(trial)] }).then((record) => (of.set(key, record), render()), () => {});
  }
  const record = of.get(key), lastPass = record.findIndex(({ passed }) => passed > 0);
  const failing = lastPass < 0 ? record.length : lastPass;
  return record.length > 1 && h(".record", { role: "group", "aria-label": "In other runs" },
    h("span.squares", record.slice(0, 30).reverse().map((run) => {
      const outcome = run.passed === run.scored ? "pass" : run.passed ? "error" : "fail";
      const label = `${run.passed} of ${run.scored} passed: ${runWords(run)}, ${run.id}`;
      return h(`a.square.${outcome}`, { href: runLink([run.id], { instance: trial.instanceId }), title: label, "aria-label": label, "aria-current": run.id === trial.run.id && "true" },
        outcome === "error" ? "~" : OUTCOMES[outcome].sign);
    })),
    quiet(!failing ? "It passed in the latest run." : lastPass < 0 ? `It has failed in all ${whole(failing)} runs.` : [
      `Failing since ${runWords(record[failing - 1])} (${counted(failing, "run")}). `,
      h("a.linked", { href: runLink([record[failing].id, record[failing - 1].id], { instance: trial.instanceId, trial: `A-${record[failing].attempt}`, beside: `B-${record[failing - 1].attempt}` }) },
        "Compare with its last pass")]));
}
