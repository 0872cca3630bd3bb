// Getting a video into the player: the file itself where the browser can play it, and otherwise an HLS stream.
// Either way the element holds the whole video on its own clock.
import { address, ask } from "./common.js";

// A piece is converted when it is asked for, which can take long in a file that has to be read from its start.
const PATIENT = {
  default: {
    maxTimeToFirstByteMs: 600_000,
    maxLoadTimeMs: 600_000,
    timeoutRetry: null,
    errorRetry: { maxNumRetry: 2, retryDelayMs: 500, maxRetryDelayMs: 2000 },
  },
};
const HLS_SETTINGS = {
  enableWorker: false,
  backBufferLength: 120,
  fragLoadPolicy: PATIENT,
  manifestLoadPolicy: PATIENT,
};
const NO_STREAMS = "This video must be converted, and this browser cannot play the stream. Try Chrome, Edge or Safari.";

/** Plays one `file`, which is a video's id and version, in a video element until `signal` is aborted. */
export class Playback {
  #hls = null;
  #isDirect = false;
  #hasPicture = true;
  #hasFailed = false;
  /** Where to begin, also if the source has to be changed on the way. */
  startTime = 0;

  constructor(video, file, startTime, signal, onError) {
    Object.assign(this, { video, file, startTime, signal, onError });
    video.addEventListener("loadedmetadata", () => this.#begin(), { signal });
    video.addEventListener("error", () => (this.#isDirect ? this.stream() : this.#fail()), { signal });
    video.addEventListener("timeupdate", () => (this.startTime = this.time), { signal });
    for (const name of ["seeking", "play"]) video.addEventListener(name, () => this.#resume(), { signal });
    signal.addEventListener("abort", () => this.#unload());
  }

  get time() {
    return this.video.readyState ? this.video.currentTime : this.startTime;
  }

  seek(time) {
    this.startTime = time;
    if (this.video.readyState) this.video.currentTime = time;
    else this.#hls?.startLoad(time);
  }

  playFrom(time) {
    this.seek(time);
    this.video.play().catch(() => {});
  }

  playFile(hasPicture) {
    this.#hasPicture = hasPicture;
    this.#isDirect = true;
    this.video.src = address("api/video", this.file);
  }

  async stream() {
    this.#isDirect = false;
    this.#unload();
    const playlist = address("api/stream.m3u8", this.file);
    const library = await import("./hls.js").catch(() => null);
    if (this.signal.aborted) return;
    if (library?.default.isSupported()) {
      const Hls = library.default;
      this.#hls = new Hls({ ...HLS_SETTINGS, startPosition: this.startTime });
      this.#hls.on(Hls.Events.ERROR, (_, { fatal, frag }) => fatal && this.#fail(frag?.sn));
      this.#hls.loadSource(playlist);
      this.#hls.attachMedia(this.video);
    } else if (this.video.canPlayType("application/vnd.apple.mpegurl")) this.video.src = playlist;
    else this.onError(new Error(NO_STREAMS));
  }

  #begin() {
    // A browser that knows only the sound's codec plays that alone, and reports no error.
    if (this.#isDirect && this.#hasPicture && !this.video.videoWidth) return this.stream();
    this.video.currentTime = this.startTime;
    // It is refused where the visitor has not yet touched the page. The controls are there for that.
    this.video.play().catch(() => {});
  }

  /** A player does not pass on what the server said, so the server is asked for the piece that failed. */
  async #fail(number = 0) {
    this.#hasFailed = true;
    const asking = ask("piece.ts", { ...this.file, number }, { as: "blob", signal: this.signal });
    this.onError(
      await asking.then(
        () => new Error("The video could not be played. Open it again."),
        (error) => error,
      ),
    );
  }

  /** After a failure hls.js loads nothing more until it is told to. */
  #resume() {
    if (this.#hasFailed) this.#hls?.startLoad(this.time);
    this.#hasFailed = false;
  }

  #unload() {
    this.#hls?.destroy();
    this.#hls = null;
    this.video.removeAttribute("src");
    this.video.load();
  }
}
