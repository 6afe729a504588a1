// The filters, and the cards of the pictures that pass them.

const cards = new Map();
let matching = [];

function cardOf(picture) {
  const objects = classesOf(picture).map(([label, count]) => `${nameOf(label)} × ${count}`);
  const [problem] = picture.problems;
  const scenes = scenesOf(picture);
  const about = picture.details?.join("; ") ?? (objects.join(", ") || picture.captions[0] || "No objects");
  // A long name gives up its middle: files differ at their ends.
  const letters = [...picture.name];
  const parts = [letters.slice(0, -10), letters.slice(-10)].map((part) => html("span", {}, part.join("")));
  const element = html(
    "button",
    { class: `card ${changeOf(picture)} ${problem ? "doubtful" : ""}`, click: () => go({ image: picture.key }, "viewer") },
    html("div", { class: "frames" }, scenes.map((scene) => html("div", { class: "frame" }, scene.parts))),
    html("span", { class: "name", title: picture.name }, parts),
    html("span", { class: "note origin clipped", title: originOf(picture) }, originOf(picture)),
    (!problem || picture.details) && html("span", { class: "line note clipped", title: about }, about),
    problem && html("span", { class: "line warning clipped" }, problem.join(": ")),
  );
  return { scenes, element };
}

// All frames have one size. A card has room for a few labels, and leaves the rest to the viewer.
function layOutCards() {
  const { width, height } = byId("grid").querySelector(".frame")?.getBoundingClientRect() ?? {};
  const [layout, room] = [`${width} ${state.class}`, { size: 10, most: width < 220 ? 3 : 6 }];
  for (const card of width ? matching.map((picture) => cards.get(picture)) : []) {
    for (const scene of card.layout === layout ? [] : card.scenes) {
      const view = fitted(scene.picture, width, height);
      place(scene, view);
      dim(scene, standsOut);
      label(scene, scene.marks.filter((mark) => standsOut(mark) && (mark.isDoubtful || !mark.isSame)), view, room);
    }
    card.layout = layout;
  }
}

function showPictures() {
  matching = found().filter(passes);
  for (const picture of matching) if (!cards.has(picture)) cards.set(picture, cardOf(picture));
  const shown = data.pictures.length;
  const isFiltered = Object.keys(NO_FILTERS).some((key) => state[key]);
  const part = isFiltered ? `${number(matching.length)} of ` : "";
  const order = !isFiltered && data.pictures[0]?.problems.length ? "; doubtful first" : "";
  show("count", shown > 0 && `${part}${counted(shown, "picture")}${order}.`);
  show("grid", matching.map((picture) => cards.get(picture).element));
  show("elsewhere", shown ? adviceOf(matching) : html("h2", {}, `No image was added or changed since ${data.since.name}`));
  byId("elsewhere").classList.toggle("advice", !matching.length);
  byId("clear").hidden = !isFiltered;
  layOutCards();
}

// A list whose first choice is everything. `choices` are pairs of a value and its words.
function wireChoice(id, key, everything, choices) {
  const select = byId(id);
  show(select, [["", everything], ...choices].map(([value, words]) => html("option", { value }, words)));
  select.hidden = choices.length < 2;
  select.onchange = () => go({ [key]: select.value });
  onChange([key], () => {
    select.value = state[key];
    select.classList.toggle("chosen", Boolean(state[key]));
  });
}

const classChoices = () => [...labelsByName.keys()].sort(byName).map((name) => [name, name]);

function wireGrid() {
  const search = byId("search");
  wireChoice("split", "split", "All splits", data.splits.map(({ name }) => [name, name]));
  wireChoice("class", "class", "All classes", classChoices());
  wireChoice("source", "source", "All sources", [...sourceNames].map((name) => [name, name]));
  const changes = [...new Set(data.census.map(([, , change]) => change))].sort();
  wireChoice("change", "change", "All changes", changes.map((name) => [name, `Only ${name}`]));
  search.oninput = () => go({ q: search.value }, "typing");
  search.onkeydown = ({ key, isComposing }) => {
    // This also puts a phone's keyboard away.
    if (key === "Enter" && !isComposing) byId("pictures").focus({ preventScroll: true });
  };
  byId("doubtful").hidden = !IS_VALID.doubtful("1");
  byId("doubtful").onclick = () => go({ doubtful: state.doubtful ? "" : "1" });
  byId("clear").onclick = () => {
    go(NO_FILTERS);
    byId("pictures").focus({ preventScroll: true });
  };
  byId("grid").classList.toggle("few", data.pictures.length <= 4);
  byId("grid").classList.toggle("pairs", Boolean(data.since));
  byId("grid").classList.toggle("sources", sourceNames.size > 0);
  new ResizeObserver(layOutCards).observe(byId("grid"));
  onChange([...Object.keys(NO_FILTERS), "view"], () => {
    if (search.value !== state.q) search.value = state.q;
    byId("doubtful").setAttribute("aria-pressed", Boolean(state.doubtful));
    showPictures();
  });
}
