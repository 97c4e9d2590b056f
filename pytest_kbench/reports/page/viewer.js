// `kbench view`: the page asks its server for the report, and again whenever that may have changed.

const SHORTEST_PAUSE_MS = 300, LONGEST_PAUSE_MS = 400;
const RUN_SEPARATOR = "//"; // no run's id holds it

async function ask(name, question = {}) {
  const reply = await fetch(name, { method: "POST", body: JSON.stringify(question) })
    .catch(() => Promise.reject(new Error("The viewer does not answer. Start `kbench view` again, and open its new address.")));
  const text = await reply.text();
  if (!reply.ok) throw new Error(text);
  return parse(text);
}

const nameOf = (trial) => ({ run: trial.run.id, instance: trial.instanceId, attempt: trial.attempt });

let served = {}; // what the server last said: `stamp`, `progress`, `history` or `problem`
let syncing = Promise.resolve();

/** Returns what has changed: "report", "progress" or nothing. */
async function fetchNews() {
  const state = view(), before = served, differs = (part) => JSON.stringify(part(before)) !== JSON.stringify(part(served));
  try {
    const { report: fresh, ...news } = state.page ? {} : await ask("report", { runs: state.runs?.split(RUN_SEPARATOR), stamp: served.stamp });
    served = Object.keys(news.progress ?? {}).length ? news : { history: await ask("history") };
    if (served.progress && (fresh || differs(inFlight))) {
      for (const run of (fresh ?? report).runs) run.going = served.progress[run.id]?.going;
      adopt(fresh ? { ...fresh, address: fresh.runs.map(({ id }) => id).join(RUN_SEPARATOR) } : report);
      return "report";
    }
  } catch (error) {
    served = { ...(state.runs && state.runs !== report?.address ? {} : before), problem: error.message };
  }
  return differs(({ history, problem }) => [history, problem]) ? "report" : differs(({ progress }) => progress) && "progress";
}

async function watch() {
  for (let pause = SHORTEST_PAUSE_MS; ;) {
    await new Promise((resolve) => setTimeout(resolve, served.history || served.problem ? 2 * LONGEST_PAUSE_MS : pause));
    if (document.hidden) continue;
    const began = performance.now(), news = await viewer.sync();
    if (news === "report" || (news && opened?.read.some(({ trial }) => trial.outcome === "running"))) await render();
    else if (byId("progress")) renew(byId("progress"), progressCards());
    pause = Math.min(Math.max(SHORTEST_PAUSE_MS, 4 * (performance.now() - began)), LONGEST_PAUSE_MS);
  }
}

viewer = {
  watch,
  /** One at a time, so that an old answer never follows a newer one. */
  async sync() {
    const news = await (syncing = syncing.then(fetchNews));
    renew(byId("problem"), served.problem).hidden = !served.problem;
    return news;
  },
  ownPage: (state) => !served.progress && ["Runs", served.history && historyPage(served.history, state)],
  fetchTrials: (trials) => ask("trials", { trials: trials.map(nameOf) }).catch(() => trials.map(() => ({ result: null, trace: "" }))),
  statusOf, progress: progressCards, agreementCard,
  trialTools: (side) => side.result && [labelTools(side), recordOf(side.trial)],
  keys: { p: press("label-pass-0"), f: press("label-fail-0"), n: () => byId("note-0")?.focus(), m: press("new-test-0") },
};

byId("keys-button").before(h("a.button", { href: "#" }, "Latest"), h("a.button", { href: "#page=history" }, "History"));
document.querySelector("header").after(h("p.note", { id: "problem", role: "alert", hidden: true }));
fill(document.querySelector("#keys dl"), null, Object.entries({ "p f": "Label the trial pass or fail; again to take that back", n: "Write a note on it", m: "Make it a test" })
  .map(([keys, text]) => [h("dt", keys.split(" ").map((key) => [h("kbd", key), " "])), h("dd", text)]));
