// A sandbox decides when its requests come and go, so it must not be able to move one under the pointer:
// new cards go last and cannot be clicked at first, and none is removed while the pointer is over the list.
const SHOWN_FOR_A_SANDBOX = 3;
const ARMED_AFTER_MS = 600;
const cards = new Map();
const [list, rest] = [el("div.cards"), el("p.more")];
const nothing = empty("Nothing is waiting. A request that needs you appears here, and in this tab's title.");

function sweep() {
  if (list.matches(":hover")) return;
  for (const [id, card] of cards) {
    if (card.classList.contains("gone")) {
      card.remove();
      cards.delete(id);
    }
  }
  nothing.hidden = cards.size > 0;
}
list.onpointerleave = sweep;

/** One long request must not push the others out of sight. */
function clipped(value) {
  const whole = typeof value === "string" ? value : JSON.stringify(value);
  const start = whole.split("\n", 10).join("\n").slice(0, 800);
  if (start === whole) return whole;
  const onclick = () => shown.replaceChildren(whole);
  const shown = el("span", start, "\n", el("button", { onclick }, `Show ${whole.length - start.length} more characters`));
  return shown;
}

function card(waiting) {
  const buttons = el("fieldset", { disabled: true });
  const button = (style, label, reply) => {
    const onclick = async () => {
      buttons.disabled = true;
      const done = await act("queue", { id: waiting.id, reply });
      if (done) buttons.replaceChildren(el("span.answered", reply.approve ? "Approved" : "Denied"));
      buttons.disabled = false;
    };
    return el(`button.${style}`, { onclick }, label);
  };
  buttons.append(button("primary", waiting.host ? "Allow once" : "Approve", { approve: "once" }));
  if (waiting.host) {
    buttons.append(button("", "For this run", { approve: "run" }), button("", "Always", { approve: "always" }));
  }
  buttons.append(button("danger", "Deny", { deny: null }));
  setTimeout(() => (buttons.disabled = false), ARMED_AFTER_MS);
  const tainted = waiting.tainted && chip("odd", "tainted");
  return el(
    "article.request",
    el("div.meta", el("b", waiting.sandbox), chip("plain", waiting.layer), tainted, el("code", waiting.id), span(waiting.times_out_at, "denied in")),
    el("h3", waiting.subject),
    el("p.reason", waiting.reason),
    facts([["tainted", waiting.tainted], ...Object.entries(waiting.details).map(([name, value]) => [name, clipped(value)])]),
    buttons,
  );
}

function draw(queue, body) {
  if (!list.isConnected) body.replaceChildren(nothing, list, rest);
  for (const [id, shown] of cards) shown.classList.toggle("gone", !queue.some((waiting) => waiting.id === id));
  const counts = new Map();
  for (const waiting of queue) {
    counts.set(waiting.sandbox, (counts.get(waiting.sandbox) ?? 0) + 1);
    if (counts.get(waiting.sandbox) <= SHOWN_FOR_A_SANDBOX && !cards.has(waiting.id)) {
      cards.set(waiting.id, list.appendChild(card(waiting)));
    }
  }
  const crowded = [...counts].filter(([, count]) => count > SHOWN_FOR_A_SANDBOX);
  rest.textContent = crowded.map(([name, count]) => `${count - SHOWN_FOR_A_SANDBOX} more from ${name} will follow.`).join(" ");
  sweep();
  figure("queue", queue.length, "waiting", "warn");
  callForAttention(queue.length);
}

panel({ name: "queue", title: "Waiting for you", column: "wide", draw });
