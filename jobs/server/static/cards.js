// The card of a hit or of a moment, and the marks of moments on a strip.
import { address, ask, byId, clock, element, REFRESH_MILLISECONDS, save, say, span } from "./common.js";
import { filterBy, searchLike } from "./form.js";
import { passageButton } from "./words.js";

// The server's limit. Of a longer span, a short clip around the card's picture is saved.
const MAX_CLIP_SECONDS = 600;
const SHORT_CLIP_SECONDS = 20;
// Most moments that show what a text says reach this; see docs/results.md.
const FAIR_SCORE = 0.1;
const FAINTEST_MARK = 0.15;
const MAX_PASSAGES = 3;

/** Shows the button that unfolds a card's metadata, wherever that has more lines than fit. */
const metadataSizes = new ResizeObserver((entries) => {
  const hidesLines = (list) => list.scrollHeight > list.clientHeight;
  const needs = entries.map(({ target }) => [target, hidesLines(target) || target.classList.contains("whole")]);
  for (const [list, needsButton] of needs) list.nextElementSibling.hidden = !needsButton;
});

/** Return a card. `play` is called with the hit when its picture is pressed. */
export function card(hit, play) {
  const item = byId("card").content.firstElementChild.cloneNode(true);
  const part = (name) => item.querySelector(`.${name}`);
  const name = hit.shots ? `${hit.shots[0]} to ${hit.shots.at(-1)}` : (hit.shot ?? hit.video);
  part("name").textContent = part("name").title = name;
  part("span").textContent = span(hit.start, hit.end);
  part("score").textContent = hit.score.toFixed(3);
  part("picture").append(thumbnail(hit));
  part("picture").ariaLabel = `Play ${name} from ${clock(hit.opens_at)}`;
  part("picture").onclick = () => play(hit);
  part("like").onclick = () => searchLike(hit.video, hit.shown_at);
  part("like").hidden = !hit.has_rows;
  const playFrom = (opens_at) => play({ ...hit, opens_at });
  part("passages").append(...(hit.passages ?? []).slice(0, MAX_PASSAGES).map((each) => passageButton(each, playFrom)));
  offerClip(item, hit);
  part("metadata").append(...(hit.cells ?? []).map(metadataLine));
  part("unfold").onclick = toggleMetadata;
  if (hit.metadata) metadataSizes.observe(part("metadata"));
  return item;
}

/** Have a card's button download a hit, or the `moment` that it lies in, and name the span that it will save. */
export function offerClip(item, hit, moment = hit) {
  const button = item.querySelector(".clip");
  let { start, end } = moment;
  // The matched words may take less than a second, so the clip has all of their sentence.
  for (const passage of moment.passages ?? []) {
    if (passage.kind !== "screen") [start, end] = [Math.min(start, passage.start), Math.max(end, passage.end)];
  }
  if (end - start > MAX_CLIP_SECONDS) {
    start = Math.max(start, Math.min(hit.shown_at - SHORT_CLIP_SECONDS / 2, end - SHORT_CLIP_SECONDS));
    end = start + SHORT_CLIP_SECONDS;
  }
  button.disabled = hit.start === null || !hit.version;
  button.title = button.disabled ? "Its file or its times are unknown." : `Download ${span(start, end)} as an MP4`;
  button.dataset.label = start === hit.start && end === hit.end ? "Clip" : `Clip ${span(start, end)}`;
  if (!button.ariaBusy) button.textContent = button.dataset.label;
  button.onclick = () => downloadClip(item, hit, start, end);
}

/** Return how far along its width, from 0 to 1, the element that handles a click was pressed. */
export function shareAt({ currentTarget, clientX }) {
  const { left, width } = currentTarget.getBoundingClientRect();
  return Math.min(1, Math.max(0, (clientX - left) / width));
}

/** Every video has a best moment, so its marks fade as that falls behind the `rivals`, or below a fair score. */
export function fadeMarks(strip, moments, rivals = []) {
  const bestOf = (some) => Math.max(0, ...some.map(({ score }) => score));
  const strength = (bestOf(moments) / Math.max(bestOf(rivals), FAIR_SCORE)) ** 2;
  strip.style.setProperty("--strength", Math.min(1, Math.max(FAINTEST_MARK, strength)));
}

/** Return a mark for each moment, placed on a strip that runs from `start` to `end`. */
export function marks(moments, start, end, play) {
  const percent = (seconds) => `${(100 * seconds) / (end - start || 1)}%`;
  return moments.map((moment) => {
    const title = `Moment ${span(moment.start, moment.end)}`;
    // By keyboard they are reached as cards in the player.
    const mark = element("button", { className: "mark", title, tabIndex: -1, onclick: () => play(moment) });
    Object.assign(mark.style, { left: percent(moment.start - start), width: percent(moment.end - moment.start) });
    return mark;
  });
}

function thumbnail({ video, version, shown_at }) {
  const parameters = { video, version, time: shown_at };
  const picture = element("img", { alt: "", loading: "lazy", src: address("api/thumbnail", parameters) });
  // An image does not tell why it failed, so the server is asked.
  picture.onerror = async () => {
    const cause = await ask("thumbnail", parameters, { as: "blob" }).then(
      () => "search again",
      ({ message }) => message,
    );
    picture.replaceWith(element("span", {}, `No picture: ${cause}`));
  };
  return picture;
}

async function downloadClip(item, hit, start, end) {
  const [button, problem] = [".clip", ".problem"].map((name) => item.querySelector(name));
  const { video, version } = hit;
  if (button.ariaBusy) return;
  Object.assign(button, { ariaBusy: "true", textContent: "Cutting…" });
  say(problem, "");
  try {
    const clip = await ask("clip", { video, version, start, end }, { as: "blob" });
    save(clip, `${video.slice(-50)}_${start.toFixed(1)}-${end.toFixed(1)}.mp4`);
  } catch (error) {
    const fault = await faultOfFile(hit);
    say(problem, error);
    if (fault) clearOnceMended(item, hit, fault);
  }
  Object.assign(button, { ariaBusy: null, textContent: button.dataset.label });
}

/** Return why the server cannot read a hit's file, or nothing if it can. */
const faultOfFile = ({ video, version }) =>
  ask("playback", { video, version }).then(
    () => "",
    ({ message }) => message,
  );

/** Take a card's error away, and fetch its picture again, when its file no longer has that `fault`. */
async function clearOnceMended(item, hit, fault) {
  const problem = item.querySelector(".problem");
  const message = problem.firstChild;
  while (message.isConnected) {
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
    if (document.hidden || (await faultOfFile(hit)) === fault || !message.isConnected) continue;
    say(problem, "");
    item.querySelector(".picture span")?.replaceWith(thumbnail(hit));
  }
}

function metadataLine({ column, values }) {
  const shown = values.map(({ text, test }) =>
    test
      ? element("button", { title: `Show only ${test}`, onclick: () => filterBy(test) }, text)
      : element("span", {}, text),
  );
  return element("div", {}, element("dt", {}, column), element("dd", {}, ...shown));
}

function toggleMetadata({ target: button }) {
  const isWhole = button.previousElementSibling.classList.toggle("whole");
  Object.assign(button, { ariaExpanded: String(isWhole), textContent: isWhole ? "Show less" : "Show all" });
}
