// The dialog that plays a video, with its transcript, its score over time and its matching moments.
import { card, fadeMarks, marks, shareAt } from "./cards.js";
import { address, ask, byId, counted, say } from "./common.js";
import { searchLike } from "./form.js";
import { Playback } from "./playback.js";
import * as state from "./state.js";
import { drawTranscript, openTranscript } from "./transcript.js";

const dialog = byId("player");
const video = dialog.querySelector("video");
const [strip, scores, playhead, status] = ["strip", "scores", "playhead", "player-status"].map(byId);

/** What the dialog shows: its `key`, its `requests`, and once they are known its `playback` and `duration`. */
let open = null;
let wasPressedOnBackdrop = false;

export function drawPlayer() {
  const { play, at, version } = state.current();
  const key = JSON.stringify([play, at, version]);
  if (key === open?.key) return drawTranscript();
  open?.requests.abort();
  open = play ? { key, requests: new AbortController() } : null;
  if (!open) return dialog.close();
  byId("player-title").textContent = play;
  strip.hidden = byId("moments-title").hidden = true;
  byId("matches").hidden = !state.request();
  for (const list of ["moments", "strip-marks"]) byId(list).replaceChildren();
  video.removeAttribute("poster");
  byId("player-like").hidden = false;
  say(status, "Loading…");
  if (!dialog.open) dialog.showModal();
  load(open, { video: play, version }, Number(at)).catch((error) => say(status, error));
}

async function load(own, asked, time) {
  const { signal } = own.requests;
  const { duration, version, direct, picture } = await ask("playback", asked, { signal }).catch((error) => {
    // The words are in the store, and can be read while the file is out of reach.
    if (error.status === 400) openTranscript(asked.video, { time, playFrom() {} }, signal);
    throw error;
  });
  const file = { video: asked.video, version };
  own.duration = duration;
  own.playback = new Playback(video, file, Math.min(time, duration), signal, (error) => say(status, error));
  openTranscript(file.video, own.playback, signal);
  video.classList.toggle("sound", !picture);
  byId("player-like").hidden = !picture;
  if (!picture) video.poster = address("api/thumbnail", file);
  if (direct) own.playback.playFile(picture);
  else own.playback.stream();
  drawPlayhead();
  if (state.request()) await loadMatches(own, file).catch((error) => drawMomentsTitle(error));
}

async function loadMatches({ duration, playback, requests: { signal } }, file) {
  const [query, body] = state.request();
  const parameters = { ...query, video: file.video };
  const [found] = await ask("moments", parameters, { body, signal });
  // Rows that were made from other content say nothing about this one.
  if (!found?.moments.length || found.version !== file.version) return;
  const asked = [(query.q || query.like || body) && parameters, query.then && { ...parameters, q: query.then }];
  const parts = found.scored ? asked.filter(Boolean) : [];
  const timelines = await Promise.all(parts.map((part) => ask("timeline", part, { body, signal })));
  const playMoment = ({ opens_at }) => {
    playback.playFrom(opens_at);
    video.scrollIntoView({ block: "nearest" });
  };
  strip.hidden = false;
  scores.hidden = !timelines.length;
  drawScores(timelines, duration);
  byId("strip-marks").replaceChildren(...marks(found.moments, 0, duration, playMoment));
  fadeMarks(byId("strip-marks"), found.moments);
  drawMomentsTitle(counted(found.moments.length, "matching moment"));
  byId("moments").replaceChildren(...found.moments.map((moment) => card(moment, playMoment)));
}

function drawMomentsTitle(message) {
  if (message.name === "AbortError") return;
  byId("moments-title").hidden = false;
  say(byId("moments-title"), message);
}

/** Draw each row's score as a bar. The parts of a sequence lie one below the other. */
function drawScores(timelines, duration) {
  scores.width = 2 * scores.clientWidth;
  const context = scores.getContext("2d");
  const height = scores.height / timelines.length;
  context.fillStyle = getComputedStyle(scores).color;
  timelines.forEach((rows, lane) => {
    const [low, high] = rows.score.reduce(([a, b], score) => [Math.min(a, score), Math.max(b, score)], [1, -1]);
    rows.score.forEach((score, row) => {
      const share = 0.08 + (0.92 * (score - low)) / (high - low || 1);
      const [left, right] = [rows.start[row], rows.end[row]].map((time) => (time / duration) * scores.width);
      context.globalAlpha = 0.3 + 0.7 * share;
      context.fillRect(left, height * (lane + 1 - share), Math.max(1, right - left - 1), height * share);
    });
  });
}

function drawPlayhead() {
  // The strip ends with the picture, which the sound can outlast.
  if (open?.playback) playhead.style.left = `${100 * Math.min(1, open.playback.time / open.duration)}%`;
}

function isOnBackdrop({ target, clientX, clientY }) {
  const { left, right, top, bottom } = dialog.getBoundingClientRect();
  return target === dialog && (clientX < left || clientX > right || clientY < top || clientY > bottom);
}

video.ontimeupdate = video.onseeking = drawPlayhead;
video.oncanplay = video.onseeked = () => say(status, "");
video.onwaiting = () => status.classList.contains("error") || say(status, "Loading…");
strip.onclick = (event) => {
  if (event.target.matches(".mark")) return;
  open.playback.seek(shareAt(event) * open.duration);
  drawPlayhead();
};
byId("player-like").onclick = () => searchLike(state.current().play, open.playback?.time ?? Number(state.current().at));
// The press counts too, since a drag along the video's controls can end outside.
// They are listeners, since an `onclick` that returns false would cancel every click in the dialog.
dialog.addEventListener("pointerdown", (event) => (wasPressedOnBackdrop = isOnBackdrop(event)));
dialog.addEventListener("click", (event) => wasPressedOnBackdrop && isOnBackdrop(event) && dialog.close());
dialog.onclose = () => {
  if (dialog.open || !state.current().play) return;
  // Going back leaves no second entry for the same results.
  if (state.entry().opensPlayer) history.back();
  else state.go(state.NOT_PLAYING, { replace: true });
};
