// The viewer: one picture, the list of its objects, and the way to its neighbours.

const viewer = byId("viewer");
// The list's button for each of the picture's marks.
let objectButtons = [];

const viewedPicture = () => picturesByKey.get(state.image);
const selectedMark = () => (state.object ? viewedPicture().marks[state.object] : null);
const select = (place) => amend({ object: place < 0 || String(place) === state.object ? "" : String(place) });
const detailsOf = (mark) => [mark.extent, mark.id && `id ${mark.id}`].filter(Boolean).join(" · ");

// What the arrows step through, and the one that the viewer is at: the problems, or else the cards.
function stops() {
  const picture = viewedPicture();
  const [own, current] = state.view === "problems" ? [links, linkTo(picture)] : [matching, picture];
  return own.includes(current) ? [own, own.indexOf(current)] : [[picture], 0];
}

function step(by) {
  const [own, at] = stops();
  const next = own.at((at + by) % own.length);
  if (next.button) follow(next, amend);
  else amend({ image: next.key, object: "" });
  showPosition();
}

function showPosition() {
  const [own, at] = stops();
  show("position", `${at + 1} of ${number(own.length)} · ${originOf(viewedPicture())}`);
  byId("previous").hidden = byId("next").hidden = own.length < 2;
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
  const rankOf = (mark) => (mark.isDoubtful ? -1 : ranks.get(mark.label) + (mark.isSame ? ranks.size : 0));
  const places = [...picture.marks.keys()].sort((a, b) => rankOf(picture.marks[a]) - rankOf(picture.marks[b]));
  const total = sum(Object.values(picture.classes));
  const problem = ([code, message]) => html("p", { class: "warning" }, html("strong", {}, code), " ", message);
  const changes = picture.details ?? (data.since ? ["The image was added."] : []);
  const cells = cellsOf(picture).toSpliced(2, 0, ["size", picture.pixels.join(" × ")]).map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]);
  objectButtons = picture.marks.map(objectButton);
  show(
    "facts",
    part("Problems", picture.problems.map(problem)),
    part(`Since ${data.since?.name}`, changes.map((text) => html("p", {}, text))),
    html("h3", {}, places.length ? counted(picture.isCut ? total : places.length, "object") : "No objects"),
    picture.isCut && note(`The first ${places.length} are drawn and listed.`),
    html("div", { id: "objects" }, places.map((place) => objectButtons[place])),
    part("Captions", picture.captions.map((caption) => html("p", {}, caption))),
    part("Image", [html("dl", {}, cells)]),
  );
  byId("facts").scrollTop = 0;
}

function showViewer() {
  const picture = viewedPicture();
  viewer.classList.toggle("changed", Boolean(picture.earlier));
  setStage(picture);
  show("name", picture.name);
  showPosition();
  showFacts(picture);
  // The heading has no `autofocus`, since Chromium logs a message if focus has moved before the page's first frame.
  const hasFocus = viewer.open && viewer.contains(document.activeElement);
  if (!viewer.open) viewer.showModal();
  if (!hasFocus) byId("name").focus();
}

// Focus goes to the last picture that was seen, and not to the first that was opened.
function hideViewer(picture) {
  viewer.close();
  const target = state.view === "problems" ? linkTo(picture)?.button : cards.get(picture)?.element;
  target?.closest("details")?.setAttribute("open", "");
  target?.focus({ preventScroll: true });
  target?.scrollIntoView({ block: "nearest" });
}

function showSelection() {
  objectButtons.forEach((button, place) => button.setAttribute("aria-pressed", String(place) === state.object));
  objectButtons[state.object]?.scrollIntoView({ block: "nearest" });
  light();
  bringIntoView(selectedMark());
}

// The arrows move a zoomed picture. Otherwise they step, or scroll what is beside the picture.
function actionOf({ key }) {
  const facts = byId("facts");
  const [across, down] = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[key] ?? [];
  const page = 0.9 * facts.clientHeight;
  const scroll = { PageUp: -page, PageDown: page, Home: -1e9, End: 1e9 }[key] ?? 40 * down;
  const button = { "+": "zoom-in", "=": "zoom-in", "-": "zoom-out", 0: "zoom-fit" }[key];
  if ((across || down) && stage.zoom > 1) return () => pan(across, down);
  if (across) return () => step(across);
  if (scroll) return () => facts.scrollBy(0, scroll);
  return button && (() => byId(button).click());
}

function wireViewer() {
  const onHover = (mark) => {
    for (const { marks, groups } of stage.scenes) groups.forEach((group, n) => group.classList.toggle("hovered", marks[n] === mark));
    readOut(stage.lit ?? mark);
  };
  const onTap = (mark) => {
    select(viewedPicture().marks.indexOf(mark));
    // An earlier object is not in the list, and can only be named.
    if (viewedPicture().earlier?.includes(mark)) readOut(mark);
  };
  wireStage({ onTap, onHover, onSwipe: step });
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
  document.addEventListener("keydown", (event) => {
    const action = viewer.open && !(event.altKey || event.ctrlKey || event.metaKey) && actionOf(event);
    if (!action) return;
    event.preventDefault();
    action();
  });
  onChange(["image"], (before) => {
    if (state.image) showViewer();
    else if (before.image) hideViewer(picturesByKey.get(before.image));
  });
  onChange(["image", "object"], () => state.image && showSelection());
}
