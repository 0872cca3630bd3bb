// The transcript beside the player, and the subtitles on its video.
import { address, ask, byId, clock, count, counted, element, say } from "./common.js";
import * as state from "./state.js";
import { KINDS, marked } from "./words.js";

// A browser lays out only the groups that are near the screen.
const LINES_IN_GROUP = 50;
const KEY_STEPS = { ArrowUp: -1, ArrowDown: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };
// A video's time after a seek can be a little short of what was asked for.
const ROUNDING_SECONDS = 0.002;
const LANGUAGE_NAMES = new Intl.DisplayNames("en", { type: "language" });

const [panel, list, chooser, status, follow, subtitles] = [
  "transcript",
  "lines",
  "track",
  "transcript-status",
  "follow",
  "subtitles",
].map(byId);
const video = byId("player").querySelector("video");

/** The open `video`: its `tracks`, its lines that are `matches` of the query, and what plays it. */
let open = null;
/** The `track` on screen: its `lines` and their `items`, the number of the `current` one, and its `requests`. */
let shown = null;
let tabStop = null;

/** Show a video's transcript, if it has one, until `signal` is aborted. */
export async function openTranscript(name, playback, signal) {
  const own = (open = { video: name, tracks: [], matches: [], playback, openedAt: playback.time });
  signal.addEventListener("abort", close);
  try {
    own.tracks = await ask("tracks", { video: name }, { signal });
    chooser.replaceChildren(...own.tracks.map((track) => new Option(labelOf(track), track.track)));
    panel.hidden = !own.tracks.length;
    drawTranscript();
    const [{ q, said, written, model, head, words } = {}] = state.request() ?? [];
    if (!own.tracks.length || !(q || said || written)) return;
    own.matches = await ask("marks", { video: name, q, said, written, model, head, words }, { signal });
    drawTranscript();
    markLines();
  } catch (error) {
    if (signal.aborted) return;
    panel.hidden = false;
    say(status, error);
  }
}

function close() {
  shown?.requests.abort();
  open = shown = null;
  panel.hidden = true;
  for (const part of [list, chooser, video]) part.replaceChildren();
}

function labelOf({ track, kind, languages }) {
  const names = languages.slice(0, 3).map(languageName).join(", ");
  const number = track.match(/\.(\d+)$/)?.[1];
  return `${KINDS[kind]}${names && `: ${names}`}${number ? ` (${number})` : ""}`;
}

function languageName(code) {
  try {
    return LANGUAGE_NAMES.of(code);
  } catch {
    return code; // a file can name anything as its language
  }
}

/** Show the track that the address names, or else that of the match at which the video opened, or else the first. */
export function drawTranscript() {
  if (!open?.tracks.length) return;
  const { tracks, matches, openedAt } = open;
  const named = tracks.find(({ track }) => track === state.current().track);
  const [nearest] = matches.toSorted((a, b) => Math.abs(a.start - openedAt) - Math.abs(b.start - openedAt));
  const matched = tracks.find(({ track }) => track === nearest?.track);
  const track = named ?? matched ?? tracks[0];
  if (track === shown?.track) return;
  shown?.requests.abort();
  const own = (shown = { track, lines: [], items: [], current: -1, requests: new AbortController() });
  const parameters = { video: open.video, track: track.track };
  chooser.value = track.track;
  for (const link of byId("transcript-files").querySelectorAll("a")) {
    link.href = address("api/transcript", { ...parameters, format: link.dataset.format });
  }
  list.replaceChildren();
  follow.hidden = true;
  say(status, "Loading…");
  // Text on screen is in the picture already.
  drawSubtitles([track, ...tracks].find(({ kind }) => kind !== "screen"));
  ask("transcript", parameters, { signal: own.requests.signal }).then(drawLines, (error) => say(status, error));
}

function drawSubtitles(track) {
  subtitles.parentElement.hidden = !track;
  video.replaceChildren();
  if (!track) return;
  const src = address("api/transcript", { video: open.video, track: track.track, format: "vtt" });
  video.append(element("track", { kind: "subtitles", label: labelOf(track), srclang: track.languages[0] ?? "", src }));
  switchSubtitles();
}

function switchSubtitles() {
  for (const track of video.textTracks) track.mode = subtitles.checked ? "showing" : "disabled";
}

function drawLines(lines) {
  const items = lines.map(({ start, text, language }) => {
    const words = element("span", { className: "words", dir: "auto", lang: language ?? "" }, text);
    const properties = { className: "line", role: "button", tabIndex: -1, onclick: pressLine };
    return element("div", properties, element("time", {}, `${clock(start)} `), words);
  });
  for (let first = 0; first < items.length; first += LINES_IN_GROUP) {
    list.append(element("div", {}, ...items.slice(first, first + LINES_IN_GROUP)));
  }
  Object.assign(shown, { lines, items });
  moveTabStop(items[0]);
  markLines();
  followPlayback();
}

function markLines() {
  if (!shown?.lines.length) return;
  const keyOf = ({ start, text }) => `${start} ${text}`;
  const matches = open.matches.filter(({ track }) => track === shown.track.track);
  const marksByKey = new Map(matches.map((match) => [keyOf(match), match.marks]));
  shown.lines.forEach((line, number) => {
    const marks = marksByKey.get(keyOf(line));
    if (!marks) return;
    shown.items[number].ariaDescription = "Matches";
    shown.items[number].lastChild.replaceChildren(...marked(line.text, marks));
  });
  say(status, `${counted(shown.lines.length, "line")}${matches.length ? `, ${count(matches.length)} matching` : ""}`);
}

/** Highlight the line that began last, and keep it in view unless the visitor has scrolled away from it. */
function followPlayback() {
  if (!shown?.lines.length) return;
  const { lines, items, current } = shown;
  const time = open.playback.time + ROUNDING_SECONDS;
  const latest = lines.findLastIndex(({ start }) => start <= time);
  // Of lines that begin together, the one that was pressed stays.
  if (latest === current || lines[latest]?.start === lines[current]?.start) return;
  makeCurrent(latest);
  if (follow.hidden && !isInView(items[Math.max(0, latest)])) scrollToCurrent();
}

function makeCurrent(number) {
  if (shown.current >= 0) shown.items[shown.current].ariaCurrent = null;
  shown.current = number;
  if (number < 0) return;
  shown.items[number].ariaCurrent = "time";
  if (!list.contains(document.activeElement)) moveTabStop(shown.items[number]);
}

const currentItem = () => shown.items[Math.max(0, shown.current)];

function isInView(item, share = 1) {
  const [box, { top, bottom, height }] = [list, item].map((each) => each.getBoundingClientRect());
  return Math.min(bottom, box.bottom) - Math.max(top, box.top) >= Math.max(1, share * Math.min(height, box.height) - 1);
}

/** Lay out the groups around a line. Until then their heights are guesses, and the line would move when they are not. */
function layOutAround({ parentElement: group }) {
  for (const near of [group.previousSibling, group, group.nextSibling]) near?.classList.add("laid-out");
}

/** Scroll the list alone: `scrollIntoView` would move the video off a phone's screen. */
function scrollToCurrent() {
  layOutAround(currentItem());
  list.scrollTop += currentItem().getBoundingClientRect().top - list.getBoundingClientRect().top - list.clientHeight / 5;
  follow.hidden = true;
}

/** Only one line takes the Tab key, and the arrows lead to the others. */
function moveTabStop(item) {
  if (tabStop) tabStop.tabIndex = -1;
  tabStop = item;
  if (item) item.tabIndex = 0;
}

function pressLine({ currentTarget: item }) {
  // A drag that selects words to copy ends in a click too.
  if (!getSelection().isCollapsed && getSelection().containsNode(item, true)) return;
  const number = shown.items.indexOf(item);
  makeCurrent(number);
  moveTabStop(item);
  follow.hidden = true;
  open.playback.playFrom(shown.lines[number].start);
}

list.onkeydown = (event) => {
  const number = shown.items.indexOf(event.target);
  if (number < 0 || event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.key === "Enter" || event.key === " ") pressLine({ currentTarget: event.target });
  else if (event.key in KEY_STEPS) {
    const next = shown.items[Math.max(0, Math.min(shown.items.length - 1, number + KEY_STEPS[event.key]))];
    layOutAround(next);
    moveTabStop(next);
    next.focus();
  } else return;
  event.preventDefault();
};
// Whatever scrolls the current line out of view ends the following, and bringing it back resumes it.
list.onscroll = () => {
  if (shown?.lines.length) follow.hidden = isInView(currentItem(), 0);
};
follow.onclick = () => {
  scrollToCurrent();
  currentItem().focus({ preventScroll: true });
};
chooser.onchange = () => state.go({ track: chooser.value }, { replace: true });
subtitles.onchange = switchSubtitles;
// The video's own menu switches them too.
video.textTracks.onchange = () => {
  if (video.textTracks.length) subtitles.checked = video.textTracks[0].mode === "showing";
};
video.addEventListener("timeupdate", followPlayback);
video.addEventListener("seeking", () => {
  // Whoever seeks wants to read there.
  if (!shown?.lines.length) return;
  followPlayback();
  if (!isInView(currentItem())) scrollToCurrent();
});
