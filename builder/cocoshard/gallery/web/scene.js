// A picture with its shapes and labels, for a card and for the viewer.

const wording = (mark) => nameOf(mark.label) + (mark.isCrowd ? " (crowd)" : "");
const pen = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
const LABEL_FONT = "system-ui, sans-serif";
// A class is named again only on a box of this many times the label's area, or a crowd would
// vanish under its labels. Zooming in brings the others.
const ROOM_TO_REPEAT = 3;

function shapesOf(mark) {
  const shapes = (mark.polygons ?? []).map((points) => svg("polygon", { class: "masks", points }));
  if (mark.patch) {
    const [x, y, width, height, href] = mark.patch;
    shapes.push(svg("image", { class: "masks", x, y, width, height, href }));
  }
  if (mark.box) {
    // A path, because a rect of no size is not drawn.
    const [left, top, right, bottom] = mark.box;
    shapes.push(svg("path", { class: "boxes", d: `M${left},${top}H${right}V${bottom}H${left}Z` }));
  }
  if (mark.bones) {
    const d = mark.bones.map(([from, to]) => `M${from}L${to}`).join("");
    shapes.push(svg("path", { class: "keypoints bone", d }));
  }
  if (mark.joints) {
    const d = mark.joints.map((point) => `M${point}h.01`).join("");
    shapes.push(svg("path", { class: "keypoints joint rim", d }));
    shapes.push(svg("path", { class: "keypoints joint", d }));
  }
  return shapes;
}

// Its `groups` are in the order of its marks. `side` says which version of a changed picture it is.
function sceneOf(picture, marks = picture.marks, side = "") {
  const [width, height] = picture.size;
  const groups = marks.map((mark) => {
    const kinds = ["mark", mark.isCrowd && "crowd", mark.isDoubtful && "suspect", side && (mark.isSame ? "same" : "other")];
    return svg("g", { class: kinds.filter(Boolean).join(" "), style: tint(mark.label) }, shapesOf(mark));
  });
  const why = picture.isDamaged ? "Does not decode" : "Too large to show";
  const element = html(
    "div",
    { class: "scene" },
    picture.source && html("img", { src: picture.source, alt: "" }),
    svg("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none" }, groups),
    !picture.source && html("span", { class: "absent" }, why),
  );
  const labels = html("div", { class: "names", "aria-hidden": true });
  const parts = [element, labels, side && html("span", { class: "side" }, side)];
  return { picture, marks, element, groups, labels, parts };
}

// The last is the picture as it is now.
const scenesOf = (picture) =>
  picture.earlier ? [sceneOf(picture, picture.earlier, "Before"), sceneOf(picture, picture.marks, "Now")] : [sceneOf(picture)];

// A view is a frame's width and height, and the picture's scale and top left corner within it.
function fitted(picture, width, height) {
  const scale = Math.min(width / picture.size[0], height / picture.size[1]);
  const [left, top] = [width - picture.size[0] * scale, height - picture.size[1] * scale];
  return { width, height, scale, left: left / 2, top: top / 2 };
}

function place(scene, { scale, left, top }) {
  const [width, height] = scene.picture.size.map((side) => side * scale);
  scene.element.style.cssText = `left:${left}px;top:${top}px;width:${width}px;height:${height}px`;
}

// A mark's left, top, right and bottom in its frame.
const inView = (mark, view) =>
  (mark.box ?? [...mark.anchor, ...mark.anchor]).map((at, n) => at * view.scale + (n % 2 ? view.top : view.left));

// Doubtful marks and those that changed, then the largest of each class, then the others.
function inLabelOrder(marks) {
  const largest = new Map(marks.toReversed().map((mark) => [mark.label, mark]));
  const rank = (mark) => (mark.isDoubtful ? 0 : (mark.isSame ? 3 : 1) + (largest.get(mark.label) !== mark));
  return marks.filter((mark) => mark.anchor).sort((a, b) => rank(a) - rank(b));
}

// Each label takes the first free place around its box, or is left out.
function label(scene, marks, view, { size, most = Infinity }) {
  const font = `600 ${size}px/${size + 4}px ${LABEL_FONT}`;
  const [height, taken, labels, named] = [size + 4, [], [], new Set()];
  pen.font = font;
  for (const mark of inLabelOrder(marks)) {
    const [left, top, right, bottom] = inView(mark, view);
    if (labels.length === most) break;
    if (right < 0 || bottom < 0 || left > view.width || top > view.height) continue;
    const width = Math.min(Math.ceil(pen.measureText(wording(mark)).width) + 9, 0.7 * view.width);
    const hasRoom = (right - left) * (bottom - top) >= ROOM_TO_REPEAT * width * height;
    if (named.has(mark.label) && !hasRoom) continue;
    const x = clamp(mark.box ? left : left - width / 2, 0, view.width - width);
    const y = (mark.box ? [top - height - (mark.isDoubtful ? 3 : 0), top, bottom] : [top - height / 2, top + height])
      .map((y) => clamp(y, 0, view.height - height))
      .find((y) => !taken.some((t) => Math.abs(t.y - y) < height && t.x < x + width && x < t.x + t.width));
    if (y === undefined) continue;
    taken.push({ x, y, width });
    named.add(mark.label);
    const style = `${tint(mark.label)}left:${x}px;top:${y}px;width:${width}px`;
    labels.push(html("span", { class: mark.isSame ? "labels clipped same" : "labels clipped", style }, wording(mark)));
  }
  scene.labels.style.font = font;
  show(scene.labels, labels);
}

function dim(scene, isWanted) {
  scene.marks.forEach((mark, n) => scene.groups[n].classList.toggle("dimmed", !isWanted(mark)));
}

const isOfChosenClass = (mark) => !state.class || mark.label === chosenLabel();
// The chosen class fades the others only where its control is in sight, and never a doubtful one.
const standsOut = (mark) => Boolean(state.view || mark.isDoubtful) || isOfChosenClass(mark);

function wireLayers() {
  const marks = data.pictures.flatMap((picture) => [...picture.marks, ...(picture.earlier ?? [])]);
  const used = Object.keys(LAYERS).filter((layer) => marks.some((m) => LAYERS[layer].some((key) => key in m)));
  const toggle = (layer) => amend({ hide: used.filter((own) => isHidden(own) !== (own === layer)).join(" ") });
  const switchOf = (layer) =>
    html("button", { class: "switch", "data-layer": layer, click: () => toggle(layer) }, layer);
  for (const group of all(".layers")) show(group, used.map(switchOf));
  document.body.style.setProperty("--mask-opacity", data.maskOpacity);
  onChange(["hide"], () => {
    for (const layer of used) document.body.classList.toggle(`no-${layer}`, isHidden(layer));
    for (const button of all("[data-layer]")) button.setAttribute("aria-pressed", !isHidden(button.dataset.layer));
  });
}
