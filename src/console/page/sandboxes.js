function live({ name, run, status, started_at, command, program, workspace, layers = [], details = {}, profiles }) {
  const marks = [status !== "GOVERNED" && chip("bad", status), details.tainted && chip("odd", "tainted", details.tainted)];
  const layer = ({ name, active, detail }) => chip(active ? "good" : "bad", `${active ? "✓" : "✕"} ${name}`, detail);
  const listed = (value) => (Array.isArray(value) ? value.join(", ") : value);
  const more = [
    ["workspace", workspace?.path],
    ["profiles", listed(profiles.map((profile) => profile.name))],
    ...layers.map(({ name, detail }) => [name, detail]),
    ...Object.entries(details).map(([name, value]) => [name, listed(value)]),
  ];
  const summary = [
    el("div.meta", el("span.dot"), el("b", name), marks, span(started_at, "up")),
    el("div.command", (command ?? [program]).join(" ")),
    el("div.chips", layers.map(layer)),
  ];
  return el("li", folding(run, summary, facts(more)));
}

function ended({ name, program, how, ended_at }) {
  return el("li.ended", el("div.meta", el("span.dot"), el("b", name), el("span.why", `${program} · ${how}`), ended_at && clock(ended_at)));
}

function draw(all, body) {
  const rows = all.map((one) => (one.state === "running" ? live(one) : ended(one)));
  body.replaceChildren(rows.length ? el("ol.rows", rows) : empty("None yet. Start one with nemogate run -- CMD"));
  figure("sandboxes", all.filter(({ state }) => state === "running").length, "running", "good");
}

panel({ name: "sandboxes", title: "Sandboxes", column: "side", draw });
