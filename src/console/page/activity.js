const TONES = { allow: "good", deny: "bad", ask: "warn", taint: "odd" };
const redraw = () => draw(latest, panels.get("activity").body);
const search = el("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter decisions", oninput: redraw });
const onlyDenied = el("input", { type: "checkbox", onchange: redraw });
let latest = [];

function row({ time, sandbox, verdict, subject, reason, remedy, count }) {
  const what = el("div.what", el("span.subject", subject), count > 1 && el("span.count", `×${count}`));
  const why = el("div.why", reason, verdict === "deny" && remedy.startsWith("--") && el("code", remedy));
  return el("li.event", clock(time), chip(TONES[verdict] ?? "plain", verdict), el("div", what, why), el("span.who", sandbox));
}

function draw(events, body) {
  latest = events;
  const wanted = search.value.toLowerCase();
  const shown = events
    .filter(({ verdict }) => verdict === "deny" || !onlyDenied.checked)
    .filter(({ sandbox, subject, reason }) => `${sandbox} ${subject} ${reason}`.toLowerCase().includes(wanted));
  const none = events.length ? "No recent decision matches." : "Every connection, request, tool call and action will show here.";
  body.replaceChildren(shown.length ? el("ol.rows", shown.map(row)) : empty(none));
}

const tools = el("div.tools", el("label", onlyDenied, "denied only"), search);
panel({ name: "activity", title: "Decisions", column: "wide", tools, draw });
