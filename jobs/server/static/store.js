// The Store view: features, jobs, failed files and duplicates.
import { address, ask, byId, count, counted, element, say, span } from "./common.js";
import * as state from "./state.js";

// In a larger store the search for duplicates takes long, and waits for its button.
const MAX_ROWS_UNASKED = 50_000;
const LISTED_PAIRS = 1000;

const drawnRows = new Map();
/** The store as it was last described. */
let latestStore = null;
/** The latest search for duplicates: the `key` of what it looked at, and its `pairs` once it has ended well. */
const duplicates = { key: null, pairs: [], isRunning: false };

/** Fill a table. `columns` has for each heading the function from an item to its cell. */
function fill(id, columns, items) {
  const table = byId(id);
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell ?? "")));
  const rows = [
    row("th", Object.keys(columns)),
    ...items.map((item) =>
      row(
        "td",
        Object.values(columns).map((cell) => cell(item)),
      ),
    ),
  ];
  const content = JSON.stringify(rows.map((each) => each.textContent));
  const selection = getSelection();
  const isBeingSelected = !selection.isCollapsed && selection.containsNode(table, true);
  if (content === drawnRows.get(id) || isBeingSelected) return;
  drawnRows.set(id, content);
  table.replaceChildren(...rows);
  table.hidden = !items.length;
}

/** A job's first report is written before it has looked at any file. */
const isStarting = (run) => run.status === "running" && !(run.to_extract || run.moved || run.unchanged || run.failed);

function whatJobDid({ status, to_extract, extracted, moved, unchanged }) {
  const parts = [
    to_extract && `${count(extracted)} of ${count(to_extract)} extracted`,
    moved && `${count(moved)} moved`,
    unchanged && `${count(unchanged)} already stored`,
  ];
  return parts.filter(Boolean).join(", ") || (status === "done" ? "nothing to do" : "");
}

/** Return a failed file's path below the source folder if its id tells where that is, and otherwise its name. */
function fileName({ id, source }) {
  // What follows names a member of an archive, or a frame folder's rate.
  const [file] = source.split("::");
  const idAt = Math.max(file.lastIndexOf(`/${id}.`), `${file}/`.lastIndexOf(`/${id}/`));
  return source.slice((idAt >= 0 ? idAt : file.lastIndexOf("/")) + 1);
}

export function drawStore(store) {
  say(byId("store-status"), `${store.name}: ${counted(store.videos, "video")}`);
  fill(
    "features",
    {
      Feature: (feature) => feature.name,
      Videos: (feature) => count(feature.videos),
      Coverage: (feature) => `${Math.floor(100 * feature.coverage)}%`,
      Hours: (feature) => feature.hours.toFixed(2),
      Rows: (feature) => count(feature.rows),
      Dim: (feature) => feature.dim,
      "By text": (feature) => (feature.text ? "yes" : "no"),
      Index: (feature) => (feature.indexed ? "yes" : "no"),
    },
    store.features,
  );
  fill(
    "runs",
    {
      Run: (run) => run.run,
      Status: (run) => (isStarting(run) ? "starting" : run.status),
      Features: (run) => run.features.join(", "),
      Videos: whatJobDid,
      Failed: (run) => count(run.failed),
      Speed: (run) => (run.speed ? `${run.speed.toFixed(1)}x real time` : ""),
      "Limited by": (run) => run.limit,
    },
    store.runs,
  );
  const cut = store.failures > store.failed.length ? `, the first ${count(store.failed.length)} shown` : "";
  say(byId("failed-title"), `Failed files (${count(store.failures)}${cut})`);
  fill("failed", { File: (failure) => element("span", { title: failure.source }, fileName(failure)), Cause: (failure) => failure.error }, store.failed);
}

const duplicatesKey = () => JSON.stringify([latestStore?.revision, state.current().model]);

/** Have the duplicates follow the store if looking is quick, and otherwise say when they are old. */
export function drawDuplicates(store) {
  latestStore = store;
  drawPairs();
  if (duplicates.isRunning || duplicates.key === duplicatesKey()) return;
  const line = byId("duplicates-status");
  if (store.features.every(({ rows }) => rows <= MAX_ROWS_UNASKED)) findDuplicates();
  else if (duplicates.key === null) say(line, "In this store, looking may take minutes.");
  else say(line, "This result is out of date: the store or the feature has changed since. Look again.");
}

async function findDuplicates() {
  if (duplicates.isRunning) return;
  const line = byId("duplicates-status");
  Object.assign(duplicates, { key: duplicatesKey(), isRunning: true });
  say(line, "Looking…");
  try {
    const pairs = latestStore?.videos === 0 ? [] : await ask("duplicates", { model: state.current().model });
    duplicates.pairs = pairs.slice(0, LISTED_PAIRS);
    const cut = pairs.length > LISTED_PAIRS ? `, the ${count(LISTED_PAIRS)} most alike shown` : "";
    say(line, pairs.length ? `${counted(pairs.length, "pair")}${cut}` : "No two videos share a stretch.");
  } catch (error) {
    duplicates.pairs = [];
    say(line, error);
  }
  duplicates.isRunning = false;
  drawPairs();
}

function drawPairs() {
  fill(
    "duplicates",
    {
      Video: (pair) => playLink(pair.video, pair.start),
      Stretch: (pair) => span(pair.start, pair.end),
      "Is also in": (pair) => playLink(pair.other, pair.other_start),
      At: (pair) => span(pair.other_start, pair.other_end),
      Score: (pair) => pair.score.toFixed(3),
    },
    duplicates.pairs,
  );
}

function playLink(video, start) {
  const playing = { play: video, at: String(start ?? 0) };
  const link = element("a", { href: address("./", { view: "store", ...playing }) }, video);
  link.onclick = (event) => {
    event.preventDefault();
    state.go(playing);
  };
  return link;
}

byId("find-duplicates").onclick = findDuplicates;
