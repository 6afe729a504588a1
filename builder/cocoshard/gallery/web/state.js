// What the page shows, kept in the URL's fragment. Controls only change it, and are drawn from it.

const LAYERS = { boxes: ["box"], masks: ["polygons", "patch"], keypoints: ["joints"], labels: ["anchor"] };
// Each value is text, and empty by default. Anyone can write a URL, so one that fails is dropped.
const IS_VALID = {
  view: (value) => ["problems", "charts"].includes(value),
  q: () => true,
  split: (value) => data.splits.some((split) => split.name === value),
  class: (value) => labelsByName.has(value),
  source: (value) => sourceNames.has(value),
  change: (value) => Boolean(data.since) && ["changed", "added"].includes(value),
  doubtful: (value) => value === "1" && data.pictures.some((picture) => picture.problems.length),
  hide: (value) => value.split(" ").every((layer) => Object.hasOwn(LAYERS, layer)),
  order: (value) => ["rarest", "name"].includes(value),
  image: (value) => picturesByKey.has(value),
  object: (value, { image }) => /^\d+$/.test(value) && Number(value) < picturesByKey.get(image)?.marks.length,
};
const NO_FILTERS = { q: "", split: "", class: "", source: "", change: "", doubtful: "" };

let state = {};
const listeners = [];
// Changes to the history that wait for a step back to finish.
let waiting = null;

// `listener` gets the state before, whenever one of the keys has changed.
const onChange = (keys, listener) => listeners.push({ keys, listener });
const isHidden = (layer) => state.hide.split(" ").includes(layer);
const chosenLabel = () => labelsByName.get(state.class) ?? null;

function become(wanted) {
  const before = state;
  state = {};
  for (const [key, isValid] of Object.entries(IS_VALID)) {
    state[key] = wanted[key] && isValid(wanted[key], state) ? wanted[key] : "";
  }
  for (const { keys, listener } of listeners) {
    if (keys.some((key) => before[key] !== state[key])) listener(before);
  }
}

const fragmentOf = (values) =>
  `#${new URLSearchParams(Object.entries(values).filter(([, value]) => value))}`.replaceAll("%2F", "/");

// An entry remembers what made it, so that typing a word or a visit to the viewer is one step.
function record(values, step, isNew) {
  if (waiting) return waiting.push(() => record(values, step, isNew));
  const url = fragmentOf(values);
  try {
    if (!isNew || (step === "typing" && history.state === step)) {
      history.replaceState(history.state, "", url);
    } else if (url !== (location.hash || "#")) {
      // Back from the viewer leads to the last picture seen, and not to where the page was.
      history.scrollRestoration = step === "viewer" ? "manual" : "auto";
      history.pushState(step, "", url);
    }
  } catch {
    // A sandboxed frame has no history, and Safari limits its rate. The page works without.
  }
}

// Before the page changes, so that the browser remembers how far the last entry was scrolled.
function go(change, step = null) {
  record({ ...state, ...change }, step, true);
  become({ ...state, ...change });
}

// The same, with no new entry for Back.
function amend(change) {
  record({ ...state, ...change }, null, false);
  become({ ...state, ...change });
}

function leaveViewer() {
  if (!waiting && history.state === "viewer") {
    waiting = [];
    history.back();
  }
  amend({ image: "", object: "" });
}

function followUrl() {
  const changes = waiting;
  waiting = null;
  if (changes) changes.forEach((change) => change());
  else become(Object.fromEntries(new URLSearchParams(location.hash.slice(1))));
}
