import { byId, say } from "./common.js";

const count = (number) => number.toLocaleString("en");

function fill(id, columns, items) {
  const table = byId(id);
  table.replaceChildren();
  const headings = Object.keys(columns).map((text) => Object.assign(document.createElement("th"), { textContent: text }));
  table.insertRow().append(...headings);
  for (const item of items) {
    const row = table.insertRow();
    for (const cell of Object.values(columns)) row.insertCell().textContent = cell(item) ?? "";
  }
}

export function showStore(store) {
  say(byId("store-status"), `${store.name}: ${count(store.videos)} videos`);
  fill("features", {
    Feature: (f) => f.name,
    Videos: (f) => count(f.videos),
    Coverage: (f) => `${Math.floor(100 * f.coverage)}%`,
    Hours: (f) => f.hours.toFixed(2),
    Rows: (f) => count(f.rows),
    Dim: (f) => f.dim,
    "By text": (f) => (f.text ? "yes" : "no"),
    Index: (f) => (f.indexed ? "yes" : "no"),
  }, store.features);
  fill("runs", {
    Run: (r) => r.run,
    Status: (r) => r.status,
    Features: (r) => r.features.join(", "),
    Videos: (r) => `${count(r.extracted)} of ${count(r.to_extract)}`,
    Failed: (r) => count(r.failed),
    Speed: (r) => r.speed && `${r.speed.toFixed(1)}x real time`,
    "Limited by": (r) => r.limit,
  }, store.runs);
  const cut = store.failures > store.failed.length ? `, the first ${count(store.failed.length)} shown` : "";
  byId("failed-title").textContent = `Failed files (${count(store.failures)}${cut})`;
  fill("failed", { File: (f) => f.source, Cause: (f) => f.error }, store.failed);
}
