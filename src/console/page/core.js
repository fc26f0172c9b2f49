"use strict";
// What every panel uses. Text reaches the page only as text nodes: the content policy forbids markup from strings.

const token = new URLSearchParams(location.search).get("token");
const panels = new Map();
const byId = (id) => document.getElementById(id);
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** `el("p.note", {title: "x"}, "text", child)`. Empty children are left out. */
function el(spec, ...rest) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  if (rest[0]?.constructor === Object) Object.assign(node, rest.shift());
  node.append(...rest.flat().filter((child) => child || child === 0));
  return node;
}

/** `tone` is good, bad, warn, odd or plain. */
const chip = (tone, text, title = "") => el(`span.chip.${tone}`, { title }, text);
const empty = (text) => el("p.empty", text);
const clock = (time) => el("time", { title: time }, new Date(time).toLocaleTimeString([], { hour12: false }));

/** A table of `[name, value]` pairs, without those that have no value. */
function facts(pairs) {
  const plainly = (value) => (typeof value === "string" || value instanceof Node ? value : JSON.stringify(value));
  return el("dl", pairs.filter(([, value]) => value).flatMap(([name, value]) => [el("dt", name), el("dd", plainly(value))]));
}

/** A time span that keeps counting. */
function span(time, prefix) {
  const node = el("span.span");
  Object.assign(node.dataset, { time, prefix });
  return tick(node);
}

function tick(node) {
  const seconds = Math.abs(Math.round((new Date(node.dataset.time) - Date.now()) / 1000));
  const [hours, minutes] = [Math.floor(seconds / 3600), Math.floor(seconds / 60) % 60];
  const length = hours ? `${hours}h ${minutes}m` : minutes ? `${minutes}m ${seconds % 60}s` : `${seconds}s`;
  node.textContent = `${node.dataset.prefix} ${length}`;
  return node;
}
setInterval(() => document.querySelectorAll(".span").forEach(tick), 1000);

/** A `details` element that stays open when its panel is drawn again. */
const opened = new Set();
function folding(key, summary, ...content) {
  const ontoggle = ({ target }) => (target.open ? opened.add(key) : opened.delete(key));
  return el("details", { open: opened.has(key), ontoggle }, el("summary", summary), content);
}

/** Adds a panel to the column "wide" or "side". `draw(view, body)` is called whenever its view changes. */
function panel({ name, title, column, tools, draw }) {
  const [body, count] = [el("div.body"), el("span.figure", { hidden: true })];
  byId(column).append(el("section", { id: name }, el("div.heading", el("h2", title), tools), body));
  byId("summary").append(count);
  panels.set(name, { body, count, draw, version: "" });
}

/** Shows a panel's one figure in the header. */
function figure(name, number, label, tone = "plain") {
  const { count } = panels.get(name);
  Object.assign(count, { hidden: false, className: `figure ${number ? tone : "plain"}` });
  count.replaceChildren(el("b", number), ` ${label}`);
}

/** The tab's title and icon say whether something waits. */
function callForAttention(count) {
  document.title = count ? `(${count}) waiting · nemogate` : "nemogate";
  const icon = (colour) =>
    "data:image/svg+xml," +
    encodeURIComponent(
      `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 32 32"><rect width="32" height="32" rx="8" fill="${colour}"/>` +
        `<path d="M9 24v-9a7 7 0 0 1 14 0v9M16 9v15" fill="none" stroke="#fff" stroke-width="2.6" stroke-linecap="round"/></svg>`,
    );
  document.querySelector("link[rel=icon]").href = icon(count ? "#e07b00" : "#0f8b8d");
  byId("logo").src = icon("#0f8b8d");
}

async function request(path, query, options) {
  const response = await fetch(`${path}?${new URLSearchParams({ token, ...query })}`, options);
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

/** Calls the panel's `act`. On failure it tells the operator why, and gives `null`. */
async function act(name, body) {
  try {
    return await request("/act", { panel: name }, { method: "POST", body: JSON.stringify(body) });
  } catch (error) {
    Object.assign(byId("problem"), { textContent: error.message, hidden: false });
    setTimeout(() => (byId("problem").hidden = true), 8000);
    return null;
  }
}

async function follow() {
  callForAttention(0);
  for (;;) {
    const seen = [...panels.values()].map(({ version }) => version).join("-");
    const changed = await request("/view", { seen }).catch(() => null);
    document.body.classList.toggle("offline", !changed);
    byId("link").textContent = changed ? "live" : "disconnected: start nemogate console again";
    if (!changed) panels.forEach((shown) => (shown.version = ""));
    for (const [name, { view, error, version }] of Object.entries(changed ?? {})) {
      const shown = Object.assign(panels.get(name), { version });
      if (error) shown.body.replaceChildren(empty(error));
      else shown.draw(view, shown.body);
    }
    await pause(changed ? 100 : 2000);
  }
}
