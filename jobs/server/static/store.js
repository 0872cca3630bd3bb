// The Store view: features, jobs, failed files and duplicates.
import { address, ask, byId, count, counted, element, say, span } from "./common.js";
import * as state from "./state.js";

// In a larger store the search for duplicates takes long, and waits for its button.
const MAX_ROWS_UNASKED = 50_000;
const LISTED_PAIRS = 1000;

const drawnRows = new Map();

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

function whatJobDid({ to_extract, extracted, moved, unchanged }) {
  const parts = [
    to_extract && `${count(extracted)} of ${count(to_extract)} extracted`,
    moved && `${count(moved)} moved`,
    unchanged && `${count(unchanged)} already stored`,
  ];
  return parts.filter(Boolean).join(", ") || "nothing to do";
}

/** Return a failed file's id with its extension, which is its path below the source folder. */
const fileName = ({ id, source }) =>
  source.includes(`/${id}.`) ? source.slice(source.lastIndexOf(`/${id}.`) + 1) : id;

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
      Status: (run) => run.status,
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
  fill("failed", { File: fileName, Cause: (failure) => failure.error }, store.failed);
}

/** List the duplicates if that is quick. */
export function offerDuplicates({ features, videos }) {
  if (videos && features.every(({ rows }) => rows <= MAX_ROWS_UNASKED)) findDuplicates();
  else if (videos && !drawnRows.has("duplicates"))
    say(byId("duplicates-status"), "In this store, looking may take minutes.");
}

async function findDuplicates() {
  const line = byId("duplicates-status");
  say(line, "Looking…");
  try {
    const pairs = await ask("duplicates", { model: state.current().model });
    fill(
      "duplicates",
      {
        Video: (pair) => playLink(pair.video, pair.start),
        Stretch: (pair) => span(pair.start, pair.end),
        "Is also in": (pair) => playLink(pair.other, pair.other_start),
        At: (pair) => span(pair.other_start, pair.other_end),
        Score: (pair) => pair.score.toFixed(3),
      },
      pairs.slice(0, LISTED_PAIRS),
    );
    const cut = pairs.length > LISTED_PAIRS ? `, the ${count(LISTED_PAIRS)} most alike shown` : "";
    say(line, pairs.length ? `${counted(pairs.length, "pair")}${cut}` : "No two videos share a stretch.");
  } catch (error) {
    say(line, error);
  }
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
