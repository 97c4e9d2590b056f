"use strict";
// Elements and figures. Text only ever becomes a text node, so nothing in a run can be markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) if (child != null && child !== false) element.append(child);
  return element;
}

/** `h("td.number", {title: "…"}, children…)`; the attributes may be left out. */
function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  if (classes.length) element.className = classes.join(" ");
  return fill(element, rest[0]?.constructor === Object ? rest.shift() : null, rest);
}

const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const put = (element, ...children) => (element.replaceChildren(), fill(element, null, children));
const CONTAINERS = "div, section, aside, article, nav, table, thead, tbody, tr, ul, li";

/** As `put`, but what is drawn as before stays, with its focus, selection and scrolling. */
function renew(element, ...children) {
  const fresh = [...fill(document.createDocumentFragment(), null, children).childNodes], old = [...element.childNodes];
  for (const [index, node] of fresh.entries()) {
    const nested = node.matches?.(CONTAINERS), drawn = (nested ? node.cloneNode() : node).outerHTML ?? node.data;
    const kept = old[index]?.drawn === drawn ? old[index] : Object.assign(node, { drawn });
    if (nested) renew(kept, [...node.childNodes]);
    if (kept !== node) continue;
    if (old[index]?.open && old[index].id === node.id) node.open = true;
    if (old[index]) old[index].replaceWith(node);
    else element.append(node);
  }
  for (const node of old.slice(fresh.length)) node.remove();
  return element;
}

const byId = (id) => document.getElementById(id);
const press = (id) => () => byId(id)?.click();
const card = (title, ...children) => h("section.card", h("h2", title), children);
const button = (selector, onclick, text, attributes) => h(`button${selector}`, { type: "button", onclick, ...attributes }, text);
const quiet = (...children) => h("p.quiet", children);
const pairs = (rows) => h("dl.facts", rows.filter((row) => row[1] != null && row[1] !== false)
  .map(([name, value]) => h("div", h("dt", name), h("dd", value))));
const table = (header, rows) => h("table.figures",
  header && h("thead", h("tr", header.map((name) => h("th", { scope: "col" }, name)))),
  h("tbody", rows.map((cells) => h("tr", cells.map((cell, i) => (i ? h("td", cell) : h("th", { scope: "row" }, cell)))))));

// A tie rounds as in Python, which writes the headline and the other formats.
const tenths = new Intl.NumberFormat("en", { minimumFractionDigits: 1, maximumFractionDigits: 1, roundingMode: "halfEven" });
const percent = (share) =>
  share === 0 || share === 1 ? `${100 * share}%` : `${tenths.format(Math.min(Math.max(100 * share, 0.1), 99.9))}%`;
const percentRange = ([low, high]) => `${percent(low).slice(0, -1)}–${percent(high)}`;
const points = (share) => `${share < 0 ? "−" : "+"}${tenths.format(Math.abs(100 * share))}`;
const wholeNumbers = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const whole = (number) => wholeNumbers.format(number);
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const dollars = (amount) =>
  amount > 0 && amount < 0.0001 ? "<$0.0001" : `$${amount.toFixed(amount > 0 && amount < 0.1 ? 4 : 2)}`;
const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, roundingMode: "halfEven" });
const figure = (number) => (Math.abs(number) < 100 ? threeDigits : wholeNumbers).format(number);
const known = (value, shown) => (Number.isFinite(value) ? shown(value) : null);

function time(ms) {
  if (ms < 999.5) return `${Math.round(ms)}ms`;
  if (ms < 59500) return `${(ms / 1000).toFixed(ms < 9950 ? 1 : 0)}s`;
  const seconds = Math.round(ms / 1000), minutes = Math.floor(seconds / 60);
  const two = (number) => String(number % 60).padStart(2, "0");
  return minutes < 60 ? `${minutes}m${two(seconds)}s` : `${Math.floor(minutes / 60)}h${two(minutes)}m`;
}

/** Any value as text, without a terminal's colours and with nothing that reorders it. */
const plain = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2) ?? "")
  .replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "")
  .replace(/[\x00-\x08\x0e-\x1f\u202a-\u202e\u2066-\u2069]/g, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);

/** The least round number that is at least `size`. */
function roundedUp(size, steps = [1, 2, 5, 10]) {
  const unit = 10 ** Math.floor(Math.log10(size));
  return size && unit * (steps.find((step) => step * unit >= size) ?? 10);
}

/** An estimate and its interval, on a track from `from` to `to`. */
function intervalBar(value, [low, high], { from = 0, to = 1, tick, label } = {}) {
  const at = (x) => 100 * (x - from) / (to - from);
  return h(".track", { role: "img", "aria-label": label ?? `95% interval ${percentRange([low, high])}` },
    h("i.span", { style: `left:${at(low)}%;right:${100 - at(high)}%` }),
    tick != null && h("i.tick", { style: `left:${at(tick)}%` }),
    h("i.dot", { style: `left:${at(value)}%` }));
}
