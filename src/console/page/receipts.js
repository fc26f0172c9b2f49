const TONES = { succeeded: "good", refused: "bad", failed: "bad", stale: "warn", expired: "warn", compensated: "odd" };

async function save({ id, sig }) {
  const exported = await act("receipts", { sig });
  if (!exported) return;
  const href = URL.createObjectURL(new Blob([exported.line, "\n"], { type: "application/json" }));
  el("a", { href, download: `receipt-${id}.json` }).click();
  URL.revokeObjectURL(href);
}

function row(receipt) {
  const { outcome, subject, time, run, signed, policy, grant, verified } = receipt;
  const seal = signed ? el("span.seal", "✓ signature valid") : chip("bad", receipt.key_lost ? "UNCHECKED: KEY LOST" : "WRONG SIGNATURE");
  const summary = [
    el("div.meta", chip(TONES[outcome], outcome), el("span.why", run.slice(run.indexOf("-") + 1)), seal, clock(time)),
    el("div.subject", subject.replace(/^action /, "")),
  ];
  const more = facts([
    ["in the catalog", receipt.in_catalog ? "yes" : "no"],
    ["policy", policy && `${policy.decision} (${policy.rule})`],
    ["authorised by", grant ? `${grant.by}${grant.spent ? "" : ", not spent"}` : policy?.decision === "allow" ? "policy" : "nobody"],
    ["verified", verified === null ? "not checked" : verified ? "yes" : "no"],
    ["effect", receipt.effect],
    ["reason", receipt.reason],
    ["output", receipt.output],
    ["id", receipt.id],
  ]);
  return el("li.receipt", folding(receipt.prev, summary, more, el("button", { onclick: () => save(receipt) }, "Export")));
}

function draw(receipts, body) {
  body.replaceChildren(receipts.length ? el("ol.rows", receipts.map(row)) : empty("Each action leaves a signed receipt here."));
}

panel({ name: "receipts", title: "Receipts", column: "side", draw });
