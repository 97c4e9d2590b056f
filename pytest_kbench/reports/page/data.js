// The report, the trials that follow it in the page, and the view that the address names.

/** Python writes NaN and Infinity, which JSON does not have. */
function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return JSON.parse(text.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|NaN|-?Infinity/g, (word) => (word[0] === '"' ? word : "null")));
  }
}

let viewer = null; // what `kbench view` adds to the page
let report, runs = [], instances = [];
const loaded = new Promise((resolve) => document.addEventListener("DOMContentLoaded", resolve));

const OUTCOMES = {
  pass: { sign: "✓", word: "Passed" },
  done: { sign: "•", word: "Finished, not graded" },
  fail: { sign: "✕", word: "Failed" },
  error: { sign: "!", word: "Errored" },
  skip: { sign: "–", word: "Skipped" },
  missing: { sign: "?", word: "Missing" },
  running: { sign: "▸", word: "Running" },
  waiting: { sign: "·", word: "Waiting" },
};

function outcomeOf(status, run) {
  if (status === "ok") return run.summary.graded ? "pass" : "done";
  if (["unresolved", "timeout", "agent_error"].includes(status)) return "fail";
  return { unsupported_capability: "skip", missing: "missing", running: "running", waiting: "waiting" }[status] ?? "error";
}

/** Runs of one `family` share their instances. A trial's `number` finds its result and trace in the page. */
function adopt(fresh) {
  [report, runs] = [fresh, fresh.runs];
  const found = new Map();
  let number = 0;
  for (const [index, run] of runs.entries()) {
    Object.assign(run, { index, letter: runs.length > 26 ? `${index + 1}` : String.fromCharCode(65 + index) });
    for (const trial of run.trials) trial.number = number++;
    for (const trial of [...run.trials, ...run.missing.map((gap) => ({ ...gap, status: viewer?.statusOf(gap, run) ?? "missing" }))]) {
      const id = trial.instanceId, key = `${run.family} ${id}`;
      if (!found.has(key)) found.set(key, { id, key, subject: run.subject, byRun: runs.map(() => []) });
      Object.assign(trial, { run, key: `${run.letter}-${trial.attempt}`, outcome: outcomeOf(trial.status, run) });
      trial.identity = JSON.stringify([run.id ?? index, id, trial.attempt, trial.status]);
      trial.cause = [trial.status, trial.failureKind].filter(Boolean).join(" · ");
      trial.groups = [...Object.entries(trial.labels ?? {}), ...(trial.tags ?? []).map((tag) => ["tag", tag])].map((pair) => pair.join(": "));
      trial.text = [id, ...trial.groups, trial.cause, trial.reason ?? "", ...(trial.flags ?? [])].join("\n");
      found.get(key).byRun[index].push(trial);
    }
  }
  const order = new Intl.Collator("en", { numeric: true }).compare;
  instances = [...found.values()].sort((a, b) => order(a.key, b.key));
  for (const instance of instances) instance.trials = instance.byRun.flatMap((trials) => trials.sort((a, b) => a.attempt - b.attempt));
}

const isMixed = () => runs.some((run) => run.family !== runs[0].family);
const isDisputed = ({ label, judged, outcome }) =>
  Boolean(label) && outcome !== "done" && (label === "pass") !== ((judged ?? outcome) === "pass");

/** The text of an element that may still be loading; undefined if the page has none. */
async function stored(id) {
  while (!byId(id)?.nextSibling && document.readyState === "loading") {
    await Promise.race([loaded, new Promise((resolve) => setTimeout(resolve, 30))]);
  }
  return byId(id)?.textContent;
}

async function storedTrial({ number }) {
  const result = parse(await stored(`result-${number}`) ?? "null");
  return { result, trace: result?.traced && await stored(`trace-${number}`) };
}

/** Each with its result and events. `events` is null if its trace is gone or damaged. */
async function loadTrials(trials) {
  const found = await (viewer?.fetchTrials(trials) ?? Promise.all(trials.map(storedTrial)));
  return found.map(({ trace, ...rest }, index) => {
    try {
      return { ...rest, trial: trials[index], events: typeof trace === "string" ? parse(trace).events.filter((event) => event?.type) : [] };
    } catch {
      return { ...rest, trial: trials[index], events: null };
    }
  });
}

/** The address holds the whole view, so that any of it can be linked to. */
const view = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const link = (changes, from = view()) =>
  `#${new URLSearchParams(Object.entries({ ...from, ...changes }).filter(([, value]) => value))}`;
const NO_TRIAL = { instance: "", trial: "", beside: "", find0: "", find1: "", steps: "" };
const trialLink = (trial, beside, from) =>
  link({ ...NO_TRIAL, runs: report.address, instance: trial.instanceId, trial: trial.key, beside: beside?.key }, from);

/** Back undoes each change, and all that was typed into one field at a time. */
function change(changes, typedIn = null) {
  notePlace();
  history[typedIn && history.state?.typedIn === typedIn ? "replaceState" : "pushState"]({ typedIn }, "", link(changes));
  render();
}

/** Controls that show and change one part of the address. */
const searchField = (name, attributes) => h("input",
  { id: name, type: "search", "data-view": true, oninput: (event) => change({ [name]: event.target.value }, name), ...attributes });
const choice = (name, label, options) => h("select",
  { id: name, "data-view": true, "aria-label": label, onchange: (event) => change({ [name]: event.target.value }) },
  options.map(([value, text]) => h("option", { value }, text)));

const runBadge = (run) => runs.length > 1 && h(`span.letter.run-${run.index % 6}`, run.letter);
const trialName = (trial) => `${trial.run.name}, attempt ${trial.attempt}`;

function square(trial, state, attributes) {
  const marks = [trial.flags && "flagged", state.deep && matchRank(trial, state) && "matched", trial.label && "labelled"].filter(Boolean);
  const label = [`${trial.instanceId}, ${trialName(trial)}: ${trial.cause}`, ...marks].join(", ");
  return h(["a.square", trial.outcome, ...marks].join("."),
    { title: label, "aria-label": label, "data-key": trial.key, ...attributes }, OUTCOMES[trial.outcome].sign);
}
