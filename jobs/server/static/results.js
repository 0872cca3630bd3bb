// The grid of hits. More are only ever added at its end, and the downloads hold exactly these.
import { card, marks, offerClip } from "./cards.js";
import { ask, byId, count, counted, save, say } from "./common.js";
import { showFeaturesUsed, suggestColumns } from "./form.js";
import * as state from "./state.js";

const VIDEOS_AT_ONCE = 12;
const FAINTEST_MARK = 0.15;
const LOAD_AHEAD_PIXELS = 600;
const [grid, status, more, end] = ["results", "status", "more", "end"].map(byId);

/** The search on screen: its `key`, `hits`, `videos` with their moments, and its `requests`. */
let shown = null;

const pageSize = () => Number(state.current().top) || state.PAGE_SIZE;
const keyOf = ({ video, shot, start }) => JSON.stringify([video, shot, state.showsMoments(state.current()) && start]);
const play = ({ video, opens_at, version }) => state.go({ play: video, at: String(opens_at), version });

/** Show the results of the present state, unless they are on screen and need not be searched `again`. */
export async function drawResults(again) {
  if (again || shown?.key !== state.searchKey() || shown.hasFailed) {
    shown?.requests.abort();
    shown = { key: state.searchKey(), hits: [], videos: new Map(), requests: new AbortController() };
    grid.replaceChildren();
    more.hidden = byId("downloads").hidden = true;
    say(end, "");
    say(byId("search-notes"), "");
    if (state.request()) shown.firstLoad = load(state.entry().loaded ?? pageSize(), status);
    else say(status, whyNoQuery());
  }
  await shown.firstLoad;
}

function whyNoQuery() {
  const { image } = state.current();
  return (
    image && new Error(`This address is of a search by the image ${image}, which it cannot hold. Choose it again.`)
  );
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
    say(line, error);
  }
  search.isLoading = false;
}

function drawHits({ hits: found, more: hasMore, notes }) {
  const [now, { hits }] = [state.current(), shown];
  // A deeper search with an index can find better hits, which must not land above where the visitor has read.
  const known = new Set(hits.map(keyOf));
  const added = found.filter((hit) => !known.has(keyOf(hit))).slice(0, state.MAX_HITS - hits.length);
  hits.push(...added);
  grid.append(...added.map((hit) => card(hit, play)));

  const number = counted(hits.length, state.showsMoments(now) ? "moment" : "hit");
  const advice = !hits.length && now.where.length ? ". Remove a filter to see more" : "";
  say(status, `${hasMore ? "The best " : ""}${number} for ${queryInWords(now)}, in ${shown.milliseconds} ms${advice}`);
  say(byId("search-notes"), notes.join(" "));
  more.hidden = !hasMore || hits.length >= state.MAX_HITS;
  const atLimit = `The page shows ${count(state.MAX_HITS)} hits at most. Narrow the search to see others.`;
  say(end, !hits.length || !more.hidden ? "" : hasMore ? atLimit : "There are no more.");
  byId("downloads").hidden = !hits.length;
  const trecProblem = state.showsMoments(now) ? "A TREC run holds videos and shots, and no moments." : "";
  Object.assign(byId("download-trec"), { disabled: Boolean(trecProblem), title: trecProblem });
  suggestColumns(hits);
}

function queryInWords({ q, then, like, image }) {
  if (q) return then ? `“${q}”, then “${then}”` : `“${q}”`;
  return like ? `more like ${like}` : image;
}

/** Fetch the matching moments of the videos on screen, a few at a time, and mark them on their cards. */
async function markMoments(search, parameters, options) {
  const unknown = [...new Set(search.hits.map((hit) => hit.video))].filter((video) => !search.videos.has(video));
  for (const video of unknown) search.videos.set(video, null);
  drawMoments(search);
  for (let first = 0; first < unknown.length; first += VIDEOS_AT_ONCE) {
    const video = unknown.slice(first, first + VIDEOS_AT_ONCE);
    // The cards stand without them, and the player tells what is wrong.
    const answers = await ask("moments", { ...parameters, video }, options).catch(() => []);
    for (const answer of answers) search.videos.set(answer.video, answer);
    drawMoments(search);
  }
}

function drawMoments(search) {
  if (search !== shown) return;
  const bestScoreOf = (video) => Math.max(0, ...(video?.moments ?? []).map(({ score }) => score));
  const best = bestScoreOf(search.videos.get(search.hits[0]?.video));
  search.hits.forEach((hit, rank) => {
    const [item, video] = [grid.children[rank], search.videos.get(hit.video)];
    const strip = item.querySelector(".marks");
    if (strip.firstChild || !video?.moments.length || video.version !== hit.version) return;
    strip.append(...marks(video.moments, video.start, video.end, play));
    // Every video has a best moment, so the marks fade as that falls behind the first video's.
    if (best) strip.style.setProperty("--strength", Math.max(FAINTEST_MARK, (bestScoreOf(video) / best) ** 2));
    const textContent = counted(video.moments.length, "moment");
    Object.assign(item.querySelector(".count"), { textContent, onclick: () => play(hit) });
    // A video's hit spans only its best row, so its clip is of the moment around that.
    const around = video.moments.find(({ start, end }) => start <= hit.start && hit.end <= end);
    if (around && !hit.shot && !state.showsMoments(state.current())) offerClip(item, around);
  });
}

function loadMore() {
  if (!more.hidden && !shown.isLoading) return load(Math.min(shown.hits.length + pageSize(), state.MAX_HITS), end);
}

async function download(format, name) {
  try {
    save(await ask("download", { format }, { as: "blob", body: JSON.stringify(shown.hits) }), name);
  } catch (error) {
    say(status, error);
  }
}

byId("download-csv").onclick = () => download("csv", "results.csv");
byId("download-trec").onclick = () => download("trec", "run.txt");
more.onclick = async () => {
  const firstNew = shown.hits.length;
  await loadMore();
  grid.children[firstNew]?.querySelector(".picture").focus();
};
addEventListener("scroll", () => {
  const isNear = more.offsetParent && more.getBoundingClientRect().top < innerHeight + LOAD_AHEAD_PIXELS;
  // After an error only the button tries again, or every scroll would.
  if (isNear && !end.classList.contains("error")) loadMore();
});
