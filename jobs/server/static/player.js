// Plays the file itself where the browser can, and otherwise one converted clip after another.
import { address, ask, askJson, byId, clock, say } from "./common.js";

const dialog = byId("player");
const video = dialog.querySelector("video");
const [strip, position, status] = ["strip", "position", "player-status"].map(byId);
let playing = null;

export const currentTime = () => playing.offset + video.currentTime;

export async function play(id, time, query) {
  stop();
  const own = (playing = { id, offset: 0, wanted: time, requests: new AbortController() });
  const options = { signal: own.requests.signal };
  byId("player-title").textContent = id;
  strip.hidden = true;
  if (!dialog.open) dialog.showModal();
  say(status, "Loading…");
  try {
    Object.assign(own, await askJson("playback", { video: id }, options));
    position.max = own.duration;
    if (own.direct) video.src = `${address("api/video", { video: id })}#t=${time}`;
    else convert(time);
  } catch (error) {
    say(status, error);
  }
  if (query) askJson("timeline", { video: id, ...query }, options).then((rows) => draw(rows, own), () => {});
}

export function stop() {
  playing?.requests.abort();
  playing = null;
  URL.revokeObjectURL(video.src);
  video.removeAttribute("src");
  video.load();
}

async function convert(time) {
  const own = playing;
  Object.assign(own, { direct: false, wanted: time });
  say(status, "Converting…");
  try {
    const clip = await (await ask("clip", { video: own.id, start: time }, { signal: own.requests.signal })).blob();
    if (own.wanted !== time) return;
    URL.revokeObjectURL(video.src);
    own.offset = time;
    video.src = URL.createObjectURL(clip);
  } catch (error) {
    if (error.status === 503) setTimeout(() => playing === own && own.wanted === time && convert(time), 1000);
    else say(status, error);
  }
}

function seek(time) {
  const within = time - playing.offset;
  if (playing.direct || (within >= 0 && within < video.duration)) video.currentTime = within;
  else convert(Math.max(0, Math.min(time, playing.duration - 0.5)));
}

function draw(rows, own) {
  const duration = own.duration ?? rows.end.at(-1);
  const [low, high] = rows.score.reduce(([a, b], score) => [Math.min(a, score), Math.max(b, score)], [1, -1]);
  strip.hidden = false;
  strip.width = 2 * strip.clientWidth;
  const canvas = strip.getContext("2d");
  canvas.fillStyle = getComputedStyle(strip).color;
  rows.score.forEach((score, row) => {
    const share = 0.08 + (0.92 * (score - low)) / (high - low || 1);
    const [left, right] = [rows.start[row], rows.end[row]].map((time) => (time / duration) * strip.width);
    canvas.globalAlpha = 0.3 + 0.7 * share;
    canvas.fillRect(left, strip.height * (1 - share), Math.max(1, right - left - 1), strip.height * share);
  });
}

video.addEventListener("loadedmetadata", () => {
  // A browser that knows only the sound's codec plays that alone, and reports no error.
  if (!video.videoWidth && playing.direct) return convert(playing.wanted);
  say(status, "");
  video.play().catch(() => {});
});
video.addEventListener("error", () => {
  if (playing?.direct) convert(Math.max(playing.wanted, video.currentTime));
  else if (playing) say(status, new Error("This browser cannot play H.264."));
});
video.addEventListener("ended", () => {
  const next = playing.offset + playing.clip_seconds;
  if (!playing.direct && next < playing.duration - 0.1) convert(next);
});
video.addEventListener("timeupdate", () => {
  if (!playing?.duration) return;
  if (!position.matches(":active")) position.value = currentTime();
  byId("clock").textContent = `${clock(currentTime())} of ${clock(playing.duration)}`;
});
position.addEventListener("change", () => seek(position.valueAsNumber));
strip.addEventListener("click", (event) => seek((event.offsetX / strip.clientWidth) * playing.duration));
dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());
