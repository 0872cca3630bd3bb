// The Store view's lists: what arrived, what is missing, and what was removed.
import { ask, byId, clock, count, counted, element, say } from "./common.js";
import * as state from "./state.js";
import { fill, playLink } from "./tables.js";

const LINES_A_PAGE = 10;
const CELL_CHARACTERS = 120;

/** Return a time in UTC, which is also the zone of the runs' names and of what is typed as `since`. */
const when = (time) =>
  element("time", { dateTime: time }, element("span", {}, time.slice(0, 10)), " ", element("span", {}, time.slice(11, 16)));

const lines = (parts) => element("div", {}, ...parts.map((part) => element("div", {}, ...[part].flat())));

function cellsOf(metadata) {
  const cut = (text) => (text.length > CELL_CHARACTERS ? element("span", { title: text }, `${text.slice(0, CELL_CHARACTERS)}…`) : text);
  return lines(Object.entries(metadata).map(([name, text]) => [element("span", { className: "column" }, name), " ", cut(text)]));
}

/** A table that the server gives a page at a time, with its status line and its two buttons. */
class PagedList {
  #request = null;
  #answer = null;

  /** `summary` gives the text that follows the numbers of the lines, or stands alone if there are none. */
  constructor({ id, route, columns, summary, parameters = () => ({}) }) {
    Object.assign(this, { id, route, columns, summary, parameters, offset: 0, hasFailed: false });
    [...byId(`${id}-pages`).children].forEach((button, isForward) => {
      // A button that is disabled for real would lose the keyboard's focus on the last page.
      button.onclick = () => button.ariaDisabled === "true" || this.show(this.#answer.offset + (isForward ? 1 : -1) * LINES_A_PAGE);
    });
  }

  /** Fetch and draw a page. Returns the answer, or nothing if it failed or another has been asked for since. */
  async show(offset = this.offset, parameters = this.parameters()) {
    this.#request?.abort();
    const { signal } = (this.#request = new AbortController());
    this.offset = Math.max(0, offset);
    try {
      const answer = await ask(this.route, { offset: this.offset, limit: LINES_A_PAGE, ...parameters }, { signal });
      // The list has shrunk under this page.
      if (this.offset && this.offset >= answer.total) return await this.show(LINES_A_PAGE * Math.floor((answer.total - 1) / LINES_A_PAGE));
      const range = answer.total > LINES_A_PAGE ? `${count(this.offset + 1)} to ${count(Math.min(answer.total, this.offset + LINES_A_PAGE))} of ` : "";
      this.#draw(answer, range + this.summary(answer));
      return answer;
    } catch (error) {
      if (!signal.aborted) this.#draw({ offset: 0, total: 0, items: [] }, error);
    }
  }

  #draw(answer, message) {
    this.#answer = answer;
    this.hasFailed = message instanceof Error;
    fill(this.id, this.columns, answer.items);
    say(byId(`${this.id}-status`), message);
    const pages = byId(`${this.id}-pages`);
    pages.hidden = answer.total <= LINES_A_PAGE;
    pages.firstChild.ariaDisabled = String(!answer.offset);
    pages.lastChild.ariaDisabled = String(answer.offset + LINES_A_PAGE >= answer.total);
  }
}

const arrived = new PagedList({
  id: "arrived",
  route: "videos",
  parameters: () => ({ since: state.current().since }),
  columns: {
    Video: (video) => playLink(video.id, 0),
    "Arrived, UTC": (video) => video.added && when(video.added),
    Duration: (video) => (video.duration === null ? "" : clock(video.duration)),
    Features: (video) => lines(video.features),
    Columns: (video) => cellsOf(video.metadata),
  },
  summary({ total }) {
    const { since } = state.current();
    if (!total) return since ? `Nothing is new or changed since ${since}.` : "No videos yet.";
    return counted(total, "video") + (since ? ` new or changed since ${since}` : "");
  },
});

const removed = new PagedList({
  id: "removed",
  route: "removed",
  parameters: () => ({ since: state.current().since }),
  columns: {
    Id: (removal) => removal.id,
    What: ({ video, scope }) => (scope === "store" ? "the video" : scope === "shot" ? `a shot of ${video}` : `its rows in ${scope}`),
    "Removed, UTC": (removal) => removal.removed && when(removal.removed),
  },
  summary({ total }) {
    const since = state.current().since ? ` since ${state.current().since}` : "";
    return total ? counted(total, "removal") + since : `Nothing was removed${since}.`;
  },
});

const missing = new PagedList({
  id: "missing",
  route: "missing",
  parameters: () => ({ kept: true }),
  columns: {
    Video: (file) => file.id,
    "Its file": (file) => (file.gone ? "is gone" : `is out of reach, in ${file.folder}`),
  },
  summary: ({ total, gone, checked }) =>
    `${total ? `${counted(total, "video")}: ${count(gone)} gone, ${count(total - gone)} out of reach` : "No file is missing"}, at ${checked.slice(11, 16)} UTC.`,
});

let isChecking = false;

byId("check-files").onclick = async () => {
  if (isChecking) return;
  isChecking = true;
  say(byId("missing-status"), "Checking…");
  const answer = await missing.show(0, {});
  isChecking = false;
  const note = ({ folder, videos, cause }) =>
    `${folder}, with ${counted(videos, "video")}, ${cause ? `cannot be read (${cause})` : "may be on a disk that is not mounted"}. Its files are not taken for deleted.`;
  byId("unreachable").replaceChildren(...(answer?.unreachable ?? []).map((place) => element("p", { className: "note" }, note(place))));
};

byId("since-form").onsubmit = (event) => {
  event.preventDefault();
  state.go({ since: byId("since").value.trim() });
};

/** What the lists of arrivals and removals were last fetched for. */
const drawn = { revision: null, since: null, runs: null };

/** Have the lists follow the address and, if it is given, the store as it was just described. */
export function drawLists(store) {
  const { since } = state.current();
  const revision = store?.revision ?? drawn.revision;
  const isOtherList = since !== drawn.since;
  if (isOtherList) byId("since").value = since;
  for (const list of [arrived, removed]) {
    if (isOtherList) list.show(0);
    else if (revision !== drawn.revision || list.hasFailed) list.show();
  }
  const runs = store?.runs.map(({ run }) => run) ?? drawn.runs;
  if (String(runs) !== String(drawn.runs)) byId("run-names").replaceChildren(...runs.map((value) => element("option", { value })));
  Object.assign(drawn, { revision, since, runs });
}
