// The grid of hits, best first. It is the server's latest answer, and the downloads hold exactly these.
import { card, fadeMarks, marks, offerClip, shareAt } from "./cards.js";
import { ask, byId, count, counted, save, say } from "./common.js";
import { checkTests, showFeaturesUsed, suggestColumns } from "./form.js";
import * as state from "./state.js";

const VIDEOS_AT_ONCE = 12;
const LOAD_AHEAD_PIXELS = 600;
const [grid, status, more, end] = ["results", "status", "more", "end"].map(byId);

/** The search on screen: its `key`, `hits` and their `cards`, `videos` with their moments, and its `requests`. */
let shown = null;

const pageSize = () => Number(state.current().top) || state.PAGE_SIZE;
const keyOf = ({ video, shot, start }) => JSON.stringify([video, shot, state.showsMoments(state.current()) && start]);
// Batches of other sizes give scores that differ in their last digits.
const looksOf = (hit) => JSON.stringify({ ...hit, score: hit.score.toFixed(3) });
const play = ({ video, opens_at, version }) => state.go({ play: video, at: String(opens_at), version });

/** Show the results of the present state, unless they are on screen and need not be searched `again`. */
export async function drawResults(again) {
  if (again || shown?.key !== state.searchKey() || shown.hasFailed) {
    shown?.requests.abort();
    shown = { key: state.searchKey(), hits: [], cards: new Map(), videos: new Map(), requests: new AbortController() };
    grid.replaceChildren();
    more.hidden = byId("downloads").hidden = true;
    for (const line of ["end", "late-finds", "search-notes", "marks-status"]) say(byId(line), "");
    shown.firstLoad = state.request() ? load(state.entry().loaded ?? pageSize(), status) : drawWithoutQuery();
  }
  await shown.firstLoad;
}

async function drawWithoutQuery() {
  const { image } = state.current();
  const lacksImage = `This address is of a search by the image ${image}, which it cannot hold. Choose it again.`;
  say(status, image && new Error(lacksImage));
  const refusal = await checkTests(shown.requests.signal);
  if (refusal) say(status, refusal);
}

/** Ask for the best `top` hits, and show them. Progress and errors go to `line`. */
async function load(top, line) {
  const search = shown;
  const [parameters, body] = state.request();
  const options = { body, signal: search.requests.signal };
  const began = performance.now();
  search.isLoading = true;
  say(line, "Searching…");
  try {
    const answer = await ask("results", { ...parameters, show: state.current().show, top }, options);
    state.remember({ loaded: top });
    search.milliseconds ??= Math.round(performance.now() - began);
    showFeaturesUsed(answer);
    drawHits(answer);
    markMoments(search, parameters, options);
  } catch (error) {
    search.hasFailed = !search.hits.length;
    const refusal = options.signal.aborted ? null : await checkTests(options.signal);
    if (!options.signal.aborted) say(line, refusal ?? error);
  }
  search.isLoading = false;
}

/**
 * Make the grid show these hits, keeping the cards that it has.
 * A deeper search with an index, or a newer store, can have hits that belong among those that were read. They say so.
 */
function drawCards(hits) {
  const before = new Map(shown.hits.map((hit) => [keyOf(hit), hit]));
  const lastKnown = hits.findLastIndex((hit) => before.has(keyOf(hit)));
  const cards = hits.map((hit, rank) => {
    const old = before.get(keyOf(hit));
    if (old && looksOf(old) === looksOf(hit)) return shown.cards.get(keyOf(hit));
    if (old && old.version !== hit.version) shown.videos.delete(hit.video);
    const item = card(hit, play);
    item.querySelector(".late").hidden = Boolean(old) || rank > lastKnown;
    return item;
  });
  const kept = new Set(cards);
  for (const item of shown.cards.values()) if (!kept.has(item)) item.remove();
  // Cards that stay in the document keep the focus, and the browser scrolls so that they keep their place.
  let next = grid.firstElementChild;
  for (const item of cards) {
    if (item === next) next = next.nextElementSibling;
    else grid.insertBefore(item, next);
  }
  Object.assign(shown, { hits, cards: new Map(hits.map((hit, rank) => [keyOf(hit), cards[rank]])) });
  const late = grid.querySelectorAll(".late:not([hidden])").length;
  say(byId("late-finds"), late ? `Looking further put ${counted(late, "better hit")} above, marked “Found later”.` : "");
}

function drawHits({ hits, more: hasMore, notes }) {
  const now = state.current();
  drawCards(hits);
  const number = counted(hits.length, state.showsMoments(now) ? "moment" : "hit");
  const advice = !hits.length && now.where.length ? ". Remove a filter to see more" : "";
  say(status, `${hasMore ? "The best " : ""}${number} ${queryInWords(now)}, in ${shown.milliseconds} ms${advice}`);
  say(byId("search-notes"), notes.join(" "));
  more.hidden = !hasMore || hits.length >= state.MAX_HITS;
  const atLimit = `The page shows ${count(state.MAX_HITS)} hits at most. Narrow the search to see others.`;
  say(end, !hits.length || !more.hidden ? "" : hasMore ? atLimit : "There are no more.");
  byId("downloads").hidden = !hits.length;
  const trecProblem = state.showsMoments(now) ? "A TREC run holds videos and shots, and no moments." : "";
  Object.assign(byId("download-trec"), { disabled: Boolean(trecProblem), title: trecProblem });
  suggestColumns(hits);
}

function queryInWords({ q, then, like, image, said, written }) {
  const picture = q ? `“${q}”` : like ? `more like ${like}` : image;
  const words = [said && `“${said}” is said`, written && `“${written}” is written`].filter(Boolean).join(" and ");
  const first = [picture && `for ${picture}`, words && `where ${words}`].filter(Boolean).join(" ");
  return then ? `${first}, then “${then}”` : first;
}

/** Fetch the matching moments of the videos on screen, a few at a time, and mark them on their cards. */
async function markMoments(search, parameters, options) {
  const unknown = [...new Set(search.hits.map((hit) => hit.video))].filter((video) => !search.videos.has(video));
  for (const video of unknown) search.videos.set(video, null);
  drawMoments(search);
  say(byId("marks-status"), "");
  for (let first = 0; first < unknown.length; first += VIDEOS_AT_ONCE) {
    const video = unknown.slice(first, first + VIDEOS_AT_ONCE);
    try {
      const answers = await ask("moments", { ...parameters, video }, options);
      for (const answer of answers) search.videos.set(answer.video, answer);
    } catch (error) {
      if (options.signal.aborted) return;
      // So that they are asked for again with the next hits.
      for (const name of video) search.videos.delete(name);
      say(byId("marks-status"), new Error(`Some cards lack the marks of their matching moments: ${error.message}`));
    }
    drawMoments(search);
  }
}

function drawMoments(search) {
  if (search !== shown) return;
  const firstMoments = search.videos.get(search.hits[0]?.video)?.moments;
  search.hits.forEach((hit, rank) => {
    const [item, video] = [grid.children[rank], search.videos.get(hit.video)];
    const strip = item.querySelector(".marks");
    if (!video?.moments.length || video.version !== hit.version) return;
    fadeMarks(strip, video.moments, firstMoments);
    if (strip.firstChild) return;
    strip.append(...marks(video.moments, video.start, video.end, play));
    strip.onclick = (event) => {
      const seconds = video.start + shareAt(event) * (video.end - video.start);
      if (event.target === strip) play({ ...hit, opens_at: seconds.toFixed(2) });
    };
    const textContent = counted(video.moments.length, "moment");
    Object.assign(item.querySelector(".count"), { textContent, onclick: () => play(hit) });
    // A video's hit spans only its best row, so its clip is of the moment around that.
    const around = video.moments.find(({ start, end }) => start <= hit.start && hit.end <= end);
    if (around && !hit.shot && !state.showsMoments(state.current())) offerClip(item, hit, around);
  });
}

function loadMore() {
  if (!more.hidden && !shown.isLoading) return load(Math.min(shown.hits.length + pageSize(), state.MAX_HITS), end);
}

async function download(format, name) {
  try {
    const body = JSON.stringify(shown.hits.map(({ cells, ...hit }) => hit));
    save(await ask("download", { format }, { as: "blob", body }), name);
  } catch (error) {
    say(status, error);
  }
}

byId("download-csv").onclick = () => download("csv", "results.csv");
byId("download-trec").onclick = () => download("trec", "run.txt");
more.onclick = async () => {
  const last = grid.lastElementChild;
  await loadMore();
  last.nextElementSibling?.querySelector(".picture").focus();
};
addEventListener("scroll", () => {
  const isNear = more.offsetParent && more.getBoundingClientRect().top < innerHeight + LOAD_AHEAD_PIXELS;
  // After an error only the button tries again, or every scroll would.
  if (isNear && !end.classList.contains("error")) loadMore();
});
