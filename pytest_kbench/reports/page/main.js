// Which view is shown, the keys and the theme.

/** A browser may refuse storage to a local file. */
function remembered(storage, name, value) {
  try {
    if (value) window[storage].setItem(name, value);
    return window[storage].getItem(name);
  } catch {
    return value;
  }
}

// How far each view was scrolled, and what was unfolded in it, for Back and Reload.
const PLACES = `kbench-places ${location.pathname}`;
const places = new Map(JSON.parse(remembered("sessionStorage", PLACES) ?? "[]"));
let placeShown = null;
const placeName = (state) => JSON.stringify(Object.entries({ ...state, runs: report?.address }).sort());

function notePlace() {
  const unfolded = [...document.querySelectorAll("details[open]")].map(({ id }) => id);
  places.delete(placeShown);
  if (placeShown) places.set(placeShown, { scrolled: scrollY, unfolded });
}

function returnToPlace({ scrolled, unfolded }) {
  for (const details of document.querySelectorAll("details")) {
    details.open = unfolded.includes(details.id);
    if (details.open) details.dispatchEvent(new Event("toggle")); // draws it now
  }
  scrollTo(0, scrolled);
}

let opened = null; // the trials on show, loaded
let route = null; // the list that they were opened from, which a new label or result must not reorder
let leastRows = 0;
let renders = 0;
let arriving = false; // the address is new, and its view is not drawn yet
let awaitedReports = 0;

/** The instance and the trials that the address names, if the report has them all. */
function named(state) {
  for (const instance of instances.filter(({ id }) => id === state.instance)) {
    const find = (key) => instance.trials.find((trial) => trial.key === key);
    const chosen = [state.trial ? find(state.trial) : telling(instance, state), ...(state.beside ? [find(state.beside)] : [])];
    if (chosen.every(Boolean)) return { instance, chosen };
  }
  return {};
}

function show(id, title, ...children) {
  const focused = document.activeElement.id, state = view();
  for (const main of document.querySelectorAll("main")) if ((main.hidden = main.id !== id)) put(main);
  renew(byId(id), children);
  document.title = `${title} · kbench`;
  for (const control of document.querySelectorAll("[data-view]")) {
    const value = state[control.id] ?? "";
    if (control.type === "checkbox") control.checked = Boolean(value);
    else if (control.value !== value) control.value = value;
  }
  if (focused && document.activeElement === document.body) byId(focused)?.focus({ preventScroll: true });
}

function showOverview(state) {
  const place = opened && opened.address === report.address ? shownInstances(state).findIndex(({ key }) => key === opened.instance.key) : -1;
  leastRows = Math.max(leastRows, place + 50);
  const unknown = state.instance && `This report has no ${[state.trial, state.beside].filter(Boolean).join(" and ") || "trial"} of ${plain(state.instance)}.`;
  show("overview", report.title, h(".cards.single", unknown && h("p.note", { role: "alert" }, unknown), viewer && h(".cards.single", { id: "progress" }, viewer.progress()), headline()),
    h(".columns", gridCard(state, leastRows), breakdown(state)));
  if (!byId("grid").querySelector("a[tabindex='0']")) byId("grid").querySelector("a")?.setAttribute("tabindex", 0);
  const cells = [...(byId("grid").tBodies[0].rows[place]?.querySelectorAll("a") ?? [])];
  return cells.find((cell) => cell.dataset.key === opened.read[0].trial.key) ?? cells[0];
}

/** Draws the view that the address names, or what is new in it. */
async function render() {
  if (awaitedReports) return;
  const state = view(), turn = ++renders, own = viewer?.ownPage(state), { instance, chosen } = own ? {} : named(state);
  const names = chosen?.map((trial) => trial.identity).join(), isNew = names !== opened?.names;
  let cell;
  if (own) show("other", ...own);
  else if (!instance) cell = showOverview(state);
  else {
    const read = isNew || chosen.some((trial) => trial.outcome === "running") ? await loadTrials(chosen) : opened.read;
    if (turn !== renders) return;
    if (!route?.includes(instance.key) || route.partial || opened.address !== report.address) {
      route = Object.assign(shownInstances(state).map(({ key }) => key), { partial: inTraces.busy });
    }
    const isOther = arriving || chosen[0].key !== opened?.read[0].trial.key;
    if (isNew) put(byId("trial"));
    opened = { instance, names, address: report.address, read: read.map((each, side) => ({ ...each, trial: chosen[side] })) };
    const following = !isNew && chosen[0].outcome === "running" && scrollY + innerHeight > document.body.scrollHeight - 40;
    show("trial", `${instance.id} · ${report.title}`, trialPage(instance, opened.read, route, state));
    if (isNew && isOther) showStart();
    if (following) scrollTo(0, document.body.scrollHeight);
  }
  document.querySelector("h1").textContent = own?.[0] ?? report.title;
  placeShown = placeName(state);
  if (arriving && places.has(placeShown)) returnToPlace(places.get(placeShown));
  else if (arriving && !instance) scrollTo(0, 0);
  if (!instance) opened = route = null;
  arriving = false;
  focusCell(cell);
}

async function arrive() {
  notePlace();
  [placeShown, arriving] = [null, true];
  renders++;
  awaitedReports++;
  await viewer?.sync();
  awaitedReports--;
  render();
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  byId("theme").textContent = theme === "dark" ? "Light" : "Dark";
}

const KEYS = {
  both: { t: press("theme"), "?": press("keys-button") },
  overview: { "/": () => byId("q").focus(), j: () => moveInGrid(1, 0), k: () => moveInGrid(-1, 0) },
  grid: {
    ArrowDown: () => moveInGrid(1, 0), ArrowUp: () => moveInGrid(-1, 0),
    ArrowRight: () => moveInGrid(0, 1), ArrowLeft: () => moveInGrid(0, -1),
  },
  trial: {
    "/": () => (byId("find0") ?? byId("find1"))?.focus(), j: press("next"), k: press("previous"), c: press("beside"),
    e: () => toggleSteps(byId("trial")), Escape: press("back"), ...viewer?.keys,
  },
};

function actionOf({ key, target }) {
  if (target.id === "q" && ["Enter", "ArrowDown"].includes(key)) return () => moveInGrid(0, 0);
  if (target.matches("input:not([type=checkbox]), select")) return key === "Escape" && (() => target.blur());
  const here = { overview: { ...KEYS.overview, ...(target.closest("#grid") && KEYS.grid) }, trial: KEYS.trial };
  return KEYS.both[key] ?? here[document.querySelector("main:not([hidden])").id]?.[key];
}

document.addEventListener("keydown", (event) => {
  const action = !(event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) && actionOf(event);
  if (!action) return;
  event.preventDefault();
  action();
});
byId("theme").onclick = () => setTheme(remembered("localStorage", "kbench-theme", document.documentElement.dataset.theme === "dark" ? "light" : "dark"));
byId("keys-button").onclick = () => byId("keys").showModal();
addEventListener("hashchange", arrive);
addEventListener("pagehide", () => (notePlace(), remembered("sessionStorage", PLACES, JSON.stringify([...places].slice(-50)))));
history.scrollRestoration = "manual";

setTheme(remembered("localStorage", "kbench-theme") ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light"));
if (!viewer) adopt(parse(byId("report").textContent));
arrive().then(viewer?.watch);
