// The filters, and the cards of the pictures that pass them.

const cards = new Map();
let matching = [];

const folded = (text) => text.normalize("NFKC").toLowerCase().replaceAll("\\", "/");
const classesOf = (picture) => Object.entries(picture.classes).sort((a, b) => b[1] - a[1]);

// 2 for the whole name or the id, 1 for a part of the name, a class or a caption, and otherwise 0.
function fit(picture, query) {
  const name = folded(picture.name);
  const isWhole = `/${name}`.endsWith(`/${query}`) || query.endsWith(`/${name}`);
  if (isWhole || folded(picture.id) === query) return 2;
  const texts = [picture.name, ...Object.keys(picture.classes).map(nameOf), ...picture.captions];
  return Number(texts.some((text) => folded(text).includes(query)));
}

function filtered() {
  const passing = data.pictures.filter(
    (picture) =>
      (!state.split || picture.split === state.split) &&
      (!state.class || chosenLabel() in picture.classes) &&
      (!state.source || picture.sourceName === state.source) &&
      (!state.doubtful || picture.problems.length),
  );
  const query = folded(state.q.trim());
  return query ? [2, 1].flatMap((rank) => passing.filter((picture) => fit(picture, query) === rank)) : passing;
}

function cardOf(picture) {
  const objects = classesOf(picture).map(([label, count]) => `${nameOf(label)} × ${count}`);
  const [problem] = picture.problems;
  const scene = sceneOf(picture);
  // A long name gives up its middle: files differ at their ends.
  const letters = [...picture.name];
  const parts = [letters.slice(0, -10), letters.slice(-10)].map((part) => html("span", {}, part.join("")));
  const element = html(
    "button",
    { class: problem ? "card doubtful" : "card", click: () => go({ image: picture.key }, "viewer") },
    html("div", { class: "frame" }, scene.element, scene.labels),
    html("span", { class: "name", title: picture.name }, parts),
    html("span", { class: "note origin clipped" }, [picture.sourceName, picture.split].filter(Boolean).join(" · ")),
    problem
      ? html("span", { class: "line warning clipped" }, problem.join(": "))
      : html("span", { class: "line note clipped" }, objects.join(", ") || picture.captions[0] || "No objects"),
  );
  return { scene, element };
}

// All frames have one size. A card has room for a few labels, and leaves the rest to the viewer.
function layOutCards() {
  const { width, height } = byId("grid").querySelector(".frame")?.getBoundingClientRect() ?? {};
  const layout = `${width} ${state.class}`;
  for (const card of width ? matching.map((picture) => cards.get(picture)) : []) {
    if (card.layout === layout) continue;
    const { picture } = card.scene;
    const view = fitted(picture, width, height);
    const room = { size: 10, most: width < 220 ? 3 : 6 };
    place(card.scene, view);
    dim(card.scene, isOfChosenClass);
    label(card.scene, picture.marks.filter(isOfChosenClass), view, room);
    card.layout = layout;
  }
}

// How to get what the filters ask for, if it may lie outside the sample.
function adviceOf() {
  const query = state.q.trim();
  const isFound = query && matching.some((picture) => fit(picture, folded(query)) === 2);
  const column = /^(0|[1-9]\d*)$/.test(query) ? "image_id" : labelsByName.has(query) ? "category" : "file_name";
  const options = [
    query && whereOption(column, query),
    state.class && whereOption("category", state.class),
    state.source && whereOption("source_name", state.source),
  ].filter(Boolean);
  const isElsewhere = data.pictures.length < rowCount && options.length > 0 && !isFound;
  const sample = `This page has ${number(data.pictures.length)} of the ${counted(rowCount, "image")}.`;
  return [
    !matching.length && html("h2", {}, "No picture here matches"),
    isElsewhere && note(`${sample} To look among them all, run the preview again with`),
    isElsewhere && html("code", {}, options.join(" ")),
  ];
}

function showPictures() {
  matching = filtered();
  for (const picture of matching) if (!cards.has(picture)) cards.set(picture, cardOf(picture));
  const shown = data.pictures.length;
  const isFiltered = Object.keys(NO_FILTERS).some((key) => state[key]);
  const part = isFiltered ? `${number(matching.length)} of ` : "";
  const sample = shown < rowCount ? ` from ${counted(rowCount, "image")}` : "";
  const order = !isFiltered && data.pictures[0].problems.length ? "; doubtful first" : "";
  show("count", `${part}${counted(shown, "picture")}${sample}${order}.`);
  show("grid", matching.map((picture) => cards.get(picture).element));
  show("elsewhere", adviceOf());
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
  new ResizeObserver(layOutCards).observe(byId("grid"));
  onChange([...Object.keys(NO_FILTERS), "view"], () => {
    if (search.value !== state.q) search.value = state.q;
    byId("doubtful").setAttribute("aria-pressed", Boolean(state.doubtful));
    showPictures();
  });
}
