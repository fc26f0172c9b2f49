// A version is ruled on in a dialog that shows its files, so nothing that a run writes meanwhile can take its place.
const TONES = { active: "good", held: "warn", rejected: "bad", revoked: "bad", external: "odd" };
const RULINGS = {
  held: [["primary", "Approve", "approved"], ["danger", "Reject", "rejected"]],
  active: [["danger", "Revoke", "revoked"]],
  replaced: [["", "Roll back to this", "restored"]],
  revoked: [["", "Restore", "restored"]],
};
const SHARE = ["", "Share with every repository", "shared"];
const WITHDRAW = ["", "Use the shared version again", "withdrawn"];
const LONGEST_COLOURED = 50_000;
const dialog = document.body.appendChild(el("dialog.skill"));
const search = el("input", { type: "search", placeholder: "Search by task", ariaLabel: "Search skills by task" });
const mark = (word) => chip(TONES[word] ?? "plain", word);
let latest = { rows: [], total: 0 };

async function open(id, ruling = null) {
  const shown = await act("skills", { version: { ...id, ruling } });
  if (!shown) return dialog.close();
  const { row, diff, versions } = shown;
  const button = ([style, label, ruling]) => el(`button.${style}`, { onclick: () => open(row.id, ruling) }, label);
  const line = (text) => el(`span.${{ "+": "good", "-": "bad" }[text[0]] ?? "plain"}`, `${text}\n`);
  const inRepository = row.shared ? [] : ({ active: [SHARE], deleted: [WITHDRAW] }[row.status] ?? []);
  const close = el("button", { autofocus: true, onclick: () => dialog.close() }, "Close");
  dialog.replaceChildren(
    el("div.meta", el("h3", row.label), mark(row.status), mark(row.provenance), close),
    facts(shown.facts),
    el("pre", diff.length > LONGEST_COLOURED ? diff : diff.trimEnd().split("\n").map(line)),
    el("fieldset", [...inRepository, ...(RULINGS[row.status] ?? [])].map(button)),
    el("h2", "History"),
    el("ol.rows", versions.map(item)),
  );
  if (!dialog.open) dialog.showModal();
}

function item({ id, label, gist, status, provenance, activations, belongs_to }) {
  const used = el("span.why", `${activations} activation${activations === 1 ? "" : "s"}`);
  const head = el("div.meta", el("b", label), mark(status), mark(provenance), id.store !== "default" && el("code", id.store), used);
  return el("li", el("button.entry", { onclick: () => open(id) }, head, el("div.why", belongs_to), el("div.why", gist)));
}

async function redraw() {
  const task = search.value.trim();
  const rows = task ? ((await act("skills", { search: task })) ?? []) : latest.rows;
  if (task !== search.value.trim()) return;
  const none = task ? "No active skill shares a word with that." : "Skills that agents write for later runs appear here.";
  const more = !task && latest.total > rows.length && `${latest.total - rows.length} more: search, or run nemogate skills list`;
  panels.get("skills").body.replaceChildren(rows.length ? el("ol.rows", rows.map(item)) : empty(none), el("p.more", more));
}
search.oninput = redraw;

function draw(view) {
  latest = view;
  figure("skills", view.held, view.held === 1 ? "skill held" : "skills held", "warn");
  redraw();
}

panel({ name: "skills", title: "Skills", column: "side", tools: el("div.tools", search), draw });
