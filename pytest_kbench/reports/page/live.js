// A run that is going, or was killed: how far it is, and the trials in flight.

const inFlight = ({ progress = {} }) => Object.values(progress)
  .map((own) => own && [own.going, own.trials.map(({ instanceId, attempt }) => [instanceId, attempt])]);

/** Of a planned trial that has no result. */
function statusOf(gap, run) {
  const progress = served.progress[run.id];
  if (!progress?.going) return "missing";
  return progress.trials.some(({ instanceId, attempt }) => instanceId === gap.instanceId && attempt === gap.attempt) ? "running" : "waiting";
}

const wholeSeconds = (ms) => (ms < 59500 ? `${Math.max(0, Math.round(ms / 1000))}s` : time(ms));
const shellWord = (text) => (/^[\w./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

function flightRow(run, going, { instanceId, attempt, startedAt, costUsd, last }) {
  const href = trialLink({ instanceId, key: `${run.letter}-${attempt}` });
  return h("tr", h("th", { scope: "row" }, h("a", { href }, plain(instanceId), attempt > 1 && ` #${attempt}`)),
    h("td.doing", plain(last ?? "starting")), h("td.number", known(costUsd, dollars)),
    h("td.number", going && wholeSeconds(Date.now() - Date.parse(startedAt))));
}

function progressCard(run) {
  const { going, trials, endsAt, path } = served.progress[run.id], { total, planned, knownCostUsd } = run.summary;
  const costs = [knownCostUsd, ...trials.map((trial) => trial.costUsd)].filter(Number.isFinite);
  const left = endsAt && 1000 * endsAt - Date.now();
  return h(`section.card.run-${run.index % 6}`, { "aria-label": "Progress" },
    h(".toolbar", h(going ? "span.pill.running" : "span.pill.error", going ? "Running" : "Stopped"), h("h2", runBadge(run), run.name),
      h("p.counts", h("span", h("b", `${whole(total)} of ${whole(planned)}`), " done"),
        h("span", h("b", whole(trials.length)), going ? " in flight" : " cut off"),
        costs.length > 0 && h("span", h("b", dollars(costs.reduce((sum, cost) => sum + cost))), " so far"),
        going && h("span", !endsAt ? "time left is known after the first result"
          : left > 0 ? ["about ", h("b", wholeSeconds(left)), " left"] : "taking longer than its pace so far"))),
    h(".done-share", meter(total / (planned || 1), "tool")),
    !going && quiet("Its session is gone. To run the rest: ", h("code", `pytest --kbench-resume=${shellWord(path)}`)),
    trials.length > 0 && h(".scroll.flights", h("table.grid", h("tbody", trials.map((trial) => flightRow(run, going, trial))))));
}

const progressCards = () => runs.filter((run) => served.progress[run.id]).map(progressCard);
