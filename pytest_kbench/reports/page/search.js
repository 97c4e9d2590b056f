// Finding words in trials, and marking them.

const TRIALS_AT_ONCE = 100;

let lastQuery = null;

/** Words are taken separately, unless in quotes. `any` matches the whole phrase before its words. */
function queryOf(text = "") {
  if (lastQuery?.text === text) return lastQuery;
  const words = (text.match(/"[^"]+"|\S+/g) ?? []).map((word) => word.replace(/^"(.+)"$/, "$1").replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"));
  const phrase = words.join("\\s+");
  return words.length ? (lastQuery = {
    text, words: words.map((word) => new RegExp(word, "iu")), phrase: new RegExp(phrase, "iu"),
    any: new RegExp(`(${[phrase, ...words].join("|")})`, "iu"),
  }) : null;
}

/** 2 if the text holds the whole phrase, 1 if only each word. */
const rankIn = (text, query) => (query.words.every((word) => word.test(text)) ? 1 + query.phrase.test(text) : 0);

function markIn(element, query) {
  if (!query) return element;
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), nodes = [];
  while (walker.nextNode()) if (query.any.test(walker.currentNode.data)) nodes.push(walker.currentNode);
  for (const node of nodes.filter(({ parentElement }) => !parentElement.closest("mark, h2, h4, dt, button, summary, .toolbar"))) {
    node.replaceWith(fill(document.createDocumentFragment(), null, node.data.split(query.any).map((part, i) => (i % 2 ? h("mark", part) : part))));
  }
  return element;
}

/** Values, and never the names of their fields. */
const textsIn = (value) => (value && typeof value === "object" ? Object.values(value).flatMap(textsIn) : typeof value === "string" ? [value] : []);
const eventText = (event) => plain(textsIn([event?.toolName, event?.message, event?.extra]).join("\n"));

function wholeText({ result, events }) {
  const { task, reason, error, finalText, action, patch, logs = [], checks, judge, judgements, ratings, integrity, benchmarkResult } = result ?? {};
  const parts = [task, reason, error, finalText, action, patch, logs.map((log) => log.text), checks, judge, judgements, ratings, integrity, benchmarkResult];
  return [plain(textsIn(parts).join("\n")), ...(events ?? []).map(eventText)].join("\n");
}

const wholeTexts = new Map();
let inTraces = { ranks: new Map() };

/** Starts a search of every finished trial, unless it is under way or done. */
async function searchTraces(query) {
  const same = inTraces.text === query.text;
  if (same && (inTraces.busy || inTraces.report === report)) return;
  const search = (inTraces = { text: query.text, report, ranks: same ? inTraces.ranks : new Map(), busy: true });
  const trials = runs.flatMap((run) => run.trials).filter((trial) => !search.ranks.has(trial.identity));
  for (let start = 0; start < trials.length || !start; start += TRIALS_AT_ONCE) {
    await new Promise((resolve) => setTimeout(resolve));
    if (search !== inTraces) return;
    const some = trials.slice(start, start + TRIALS_AT_ONCE), unread = some.filter((trial) => !wholeTexts.has(trial.identity));
    for (const read of unread.length ? await loadTrials(unread) : []) wholeTexts.set(read.trial.identity, `${read.trial.text}\n${wholeText(read)}`);
    for (const { identity } of some) search.ranks.set(identity, rankIn(wholeTexts.get(identity) ?? "", query));
  }
  search.busy = false;
  render();
}

function matchRank(trial, state) {
  const query = queryOf(state.q);
  return query ? (state.deep && inTraces.text === query.text && inTraces.ranks.get(trial.identity)) || rankIn(trial.text, query) : 0;
}
