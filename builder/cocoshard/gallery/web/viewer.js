// The viewer: one picture, the list of its objects, and the way to its neighbours.

const viewer = byId("viewer");
// The list's button for each of the picture's marks.
let objectButtons = [];

const viewedPicture = () => picturesByKey.get(state.image);
const selectedMark = () => (state.object ? viewedPicture().marks[state.object] : null);
const select = (place) => amend({ object: place < 0 || String(place) === state.object ? "" : String(place) });
const detailsOf = (mark) => [mark.extent, `id ${mark.id}`].filter(Boolean).join(" · ");

// The pictures that the arrows step through.
function neighbours() {
  const own = state.view === "problems" ? picturesOfProblems : matching;
  return own.includes(viewedPicture()) ? own : [viewedPicture()];
}

function step(by) {
  const pictures = neighbours();
  amend({ image: pictures.at((pictures.indexOf(viewedPicture()) + by) % pictures.length).key, object: "" });
}

function readOut(mark) {
  const words = mark && [html("strong", {}, wording(mark)), " ", html("span", {}, detailsOf(mark))];
  show("readout", mark && [dot(mark.label), words]);
}

// Shows one mark alone: the one that is pointed at in the list, or else the selected one.
function light(mark = selectedMark()) {
  stage.lit = mark;
  drawStage();
  readOut(mark);
}

function objectButton(mark, place) {
  const attributes = {
    class: mark.isDoubtful ? "object doubtful" : "object",
    click: () => select(place),
    pointerenter: ({ pointerType }) => pointerType === "mouse" && light(mark),
    pointerleave: () => state.image && light(),
    focus: ({ target }) => target.matches(":focus-visible") && light(mark),
    blur: () => state.image && light(),
  };
  const words = [html("span", {}, wording(mark)), html("span", { class: "note" }, detailsOf(mark))];
  return html("button", attributes, dot(mark.label), words);
}

function showFacts(picture) {
  const part = (title, children) => children.length > 0 && [html("h3", {}, title), ...children];
  const ranks = new Map(classesOf(picture).map(([label], rank) => [Number(label), rank]));
  const rankOf = (mark) => (mark.isDoubtful ? -1 : ranks.get(mark.label));
  const places = [...picture.marks.keys()].sort((a, b) => rankOf(picture.marks[a]) - rankOf(picture.marks[b]));
  const total = sum(Object.values(picture.classes));
  const problem = ([code, message]) => html("p", { class: "warning" }, html("strong", {}, code), " ", message);
  const own = [["file_name", picture.name], ["image_id", picture.id], ["size", picture.pixels.join(" × ")]];
  const cells = [...own, ...picture.metadata].map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]);
  objectButtons = picture.marks.map(objectButton);
  show(
    "facts",
    part("Problems", picture.problems.map(problem)),
    html("h3", {}, places.length ? counted(picture.isCut ? total : places.length, "object") : "No objects"),
    picture.isCut && note(`The first ${places.length} are drawn and listed.`),
    html("div", { id: "objects" }, places.map((place) => objectButtons[place])),
    part("Captions", picture.captions.map((caption) => html("p", {}, caption))),
    part("Image", [html("dl", {}, cells)]),
  );
  byId("facts").scrollTop = 0;
}

function showViewer() {
  const [picture, pictures] = [viewedPicture(), neighbours()];
  const position = `${pictures.indexOf(picture) + 1} of ${number(pictures.length)}`;
  setStage(picture);
  show("name", picture.name);
  show("position", [position, picture.sourceName, picture.split].filter(Boolean).join(" · "));
  showFacts(picture);
  byId("previous").hidden = byId("next").hidden = pictures.length < 2;
  if (!viewer.open) viewer.showModal();
  if (!viewer.contains(document.activeElement)) byId("name").focus();
}

// Focus goes to the last picture that was seen, and not to the first that was opened.
function hideViewer(picture) {
  viewer.close();
  const target = state.view === "problems" ? linkTo(picture) : cards.get(picture)?.element;
  target?.focus({ preventScroll: true });
  target?.scrollIntoView({ block: "nearest" });
}

function showSelection() {
  objectButtons.forEach((button, place) => button.setAttribute("aria-pressed", String(place) === state.object));
  objectButtons[state.object]?.scrollIntoView({ block: "nearest" });
  light();
  bringIntoView(selectedMark());
}

function wireViewer() {
  const onHover = (place) => {
    const mark = stage.scene.picture.marks[place];
    stage.scene.groups.forEach((group, n) => group.classList.toggle("hovered", n === place));
    readOut(stage.lit ?? mark);
  };
  wireStage({ onTap: select, onHover, onSwipe: step });
  byId("previous").onclick = () => step(-1);
  byId("next").onclick = () => step(1);
  byId("close").onclick = leaveViewer;
  viewer.onclick = ({ target }) => target === viewer && leaveViewer();
  viewer.oncancel = (event) => {
    event.preventDefault();
    leaveViewer();
  };
  // A browser may close it without asking.
  viewer.onclose = () => state.image && !viewer.open && leaveViewer();
  const keys = { ArrowLeft: "previous", ArrowRight: "next", "+": "zoom-in", "=": "zoom-in", "-": "zoom-out", 0: "zoom-fit" };
  document.addEventListener("keydown", (event) => {
    if (!viewer.open || !keys[event.key] || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    byId(keys[event.key]).click();
  });
  onChange(["image"], (before) => {
    if (state.image) showViewer();
    else if (before.image) hideViewer(picturesByKey.get(before.image));
  });
  onChange(["image", "object"], () => state.image && showSelection());
}
