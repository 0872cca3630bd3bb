// The Store view: features, words, jobs, failed files and duplicates.
import { ask, byId, count, counted, element, say, span } from "./common.js";
import * as state from "./state.js";
import { fill, playLink } from "./tables.js";
import { KINDS } from "./words.js";

// In a larger store the search for duplicates takes long, and waits for its button.
const MAX_ROWS_UNASKED = 50_000;
const LISTED_PAIRS = 1000;

/** The store as it was last described. */
let latestStore = null;
/** What was last counted of it. */
let sizes = { revision: null, shots: 0, bytes: 0, features: [] };
let isMeasuring = false;
/** The latest search for duplicates: the `key` of what it looked at, and its `pairs` once it has ended well. */
const duplicates = { key: null, pairs: [], isRunning: false };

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

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)}\u00a0${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function columnInWords({ name, videos, shots }) {
  const holders = [videos && counted(videos, "video"), shots && counted(shots, "shot")];
  return `${name} (${holders.filter(Boolean).join(", ")})`;
}

/** Have the shots, bytes and columns follow the store. Counting them takes longer than all else. */
export async function drawSizes(store) {
  if (isMeasuring || sizes.revision === store.revision) return;
  isMeasuring = true;
  try {
    sizes = await ask("sizes");
    drawFeatures(latestStore);
    say(byId("store-columns"), sizes.columns.length ? `Columns: ${sizes.columns.map(columnInWords).join(", ")}` : "");
  } catch (error) {
    say(byId("store-columns"), error);
  }
  isMeasuring = false;
}

function drawFeatures(store) {
  const totals = [counted(store.videos, "video"), sizes.shots && counted(sizes.shots, "shot"), sizes.bytes && size(sizes.bytes)];
  say(byId("store-status"), `${store.name}: ${totals.filter(Boolean).join(", ")}`);
  const measured = (key, inWords) => (feature) => {
    const value = sizes.features.find(({ name }) => name === feature.name)?.[key];
    return value ? inWords(value) : "";
  };
  fill(
    "features",
    {
      Feature: (feature) => feature.name,
      Videos: (feature) => count(feature.videos),
      ...(sizes.shots && { Shots: measured("shots", count) }),
      Coverage: (feature) => `${Math.floor(100 * feature.coverage)}%`,
      Hours: (feature) => feature.hours.toFixed(2),
      Rows: (feature) => count(feature.rows),
      Dim: (feature) => feature.dim,
      ...(sizes.bytes && { Size: measured("bytes", size) }),
      "By text": (feature) => (feature.text ? "yes" : "no"),
      Index: (feature) => (feature.indexed ? "yes" : "no"),
    },
    store.features,
  );
  byId("store-words-title").hidden = byId("store-words").parentElement.hidden = !store.words.length;
  fill(
    "store-words",
    {
      Kind: (folder) => KINDS[folder.kind],
      Folder: (folder) => folder.name,
      Videos: (folder) => count(folder.videos),
      Coverage: (folder) => `${Math.floor(100 * folder.coverage)}%`,
      Hours: (folder) => folder.hours.toFixed(2),
      ...(sizes.bytes && { Size: measured("bytes", size) }),
    },
    store.words,
  );
}

export function drawStore(store) {
  latestStore = store;
  drawFeatures(store);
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
    const hasRows = latestStore?.features.some(({ videos }) => videos) ?? true;
    const pairs = !hasRows ? [] : await ask("duplicates", { model: state.current().model });
    duplicates.pairs = pairs.slice(0, LISTED_PAIRS);
    const cut = pairs.length > LISTED_PAIRS ? `, the ${count(LISTED_PAIRS)} most alike shown` : "";
    const none = hasRows || !latestStore.videos ? "No two videos share a stretch." : "Finding them needs a feature.";
    say(line, pairs.length ? `${counted(pairs.length, "pair")}${cut}` : none);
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

byId("find-duplicates").onclick = findDuplicates;
