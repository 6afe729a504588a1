"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const isPartial = !data.isDataset && data.splits.some((split) => split.scanned < split.rows);
const filter = { split: null, label: null, doubtfulOnly: false };
// Roughly how large each kind of frame is, and how many labels it has room for.
const CARD = { width: 280, height: 210, labels: 6 };
const VIEWER = { width: 880, height: 700, labels: 200 };
const LABEL_HEIGHT = 14;
let matching = [];
let viewed = 0;

const number = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const percent = (share) => `${(100 * share).toFixed(2)}%`;
const nameOf = (label) => data.classes[label].name;
const tint = (label) => `--colour:${data.classes[label].colour};`;

// Children that are strings become text nodes, so nothing in the data is ever parsed as HTML.
function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}
const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
function show(id, ...children) {
  byId(id).replaceChildren();
  filled(byId(id), {}, children);
}

// Pictures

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

const wording = (mark) => nameOf(mark.label) + (mark.isCrowd ? " (crowd)" : "");

// A label sits above its box. If that place is taken it goes just inside, or is left out.
function labelsOf(picture, marks, frame) {
  const [width, height] = picture.size;
  const scale = Math.min(frame.width / width, frame.height / height);
  const placed = [];
  const labels = [];
  for (const mark of marks.filter((mark) => mark.anchor)) {
    if (labels.length === frame.labels) break;
    const [x, y] = mark.anchor;
    const length = 8 + 6.5 * wording(mark).length;
    const left = Math.min(x * scale, width * scale - length);
    const topAt = (lift) => Math.max(0, y * scale - lift);
    const isInTheWay = (other, top) =>
      Math.abs(other.top - top) < LABEL_HEIGHT - 1 && other.left < left + length && left < other.right;
    const lift = [LABEL_HEIGHT, 0].find((lift) => !placed.some((other) => isInTheWay(other, topAt(lift))));
    if (lift === undefined) continue;
    placed.push({ left, right: left + length, top: topAt(lift) });
    const place = `--x:${(x / width).toFixed(4)};--y:calc(${percent(y / height)} - ${lift}px)`;
    labels.push(html("span", { class: "labels clipped", style: tint(mark.label) + place }, wording(mark)));
  }
  return labels;
}

function sceneOf(picture, frame) {
  const [width, height] = picture.size;
  const isWanted = (mark) => filter.label === null || mark.label === filter.label;
  const marks = picture.marks.map((mark) => {
    const kinds = [mark.isCrowd && "crowd", mark.isDoubtful && "suspect", !isWanted(mark) && "dimmed"];
    const attributes = { class: ["mark", ...kinds.filter(Boolean)].join(" "), style: tint(mark.label) };
    return svg("g", attributes, svg("title", {}, `${wording(mark)}, id ${mark.id}`), shapesOf(mark));
  });
  const scene = html(
    "div",
    { class: "scene", style: `--shape:${width / height}` },
    picture.source && html("img", { src: picture.source, alt: "" }),
    svg("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none" }, marks),
    labelsOf(picture, picture.marks.filter(isWanted), frame),
  );
  return html("div", { class: "frame" }, scene);
}

const classesOf = (picture) => Object.entries(picture.classes).sort((a, b) => b[1] - a[1]);

function cardOf(picture, position) {
  const objects = classesOf(picture).map(([label, count]) => `${nameOf(label)} × ${count}`);
  const [problem] = picture.problems;
  const words = html(
    "div",
    { class: "words" },
    html("span", { class: "name clipped" }, picture.name),
    html("span", { class: "note" }, picture.split),
    html("span", { class: "note clipped" }, picture.captions[0] ?? (objects.join(", ") || "No objects")),
    problem && html("span", { class: "warning clipped" }, problem.join(": ")),
  );
  const attributes = { class: problem ? "card doubtful" : "card", click: () => view(position) };
  return html("button", attributes, sceneOf(picture, CARD), words);
}

function showPictures() {
  matching = data.pictures.filter(
    (picture) =>
      (filter.split === null || picture.split === filter.split) &&
      (filter.label === null || filter.label in picture.classes) &&
      (!filter.doubtfulOnly || picture.problems.length),
  );
  const all = data.pictures.length;
  const rows = sum(data.splits.map((split) => split.rows));
  const sample = all < rows ? `a sample of ${number(all)} from ${counted(rows, "image")}` : counted(all, "image");
  const order = matching.some((picture) => picture.problems.length) ? ", the doubtful ones first" : "";
  show("count", `Showing ${number(matching.length)} of ${sample}${order}.`);
  show("grid", matching.map(cardOf));
}

function view(position) {
  viewed = (position + matching.length) % matching.length;
  const picture = matching[viewed];
  const part = (title, children) => (children.length ? [html("h3", {}, title), ...children] : []);
  const chips = classesOf(picture).map(([label, count]) =>
    html("span", { class: "chip" }, html("i", { class: "dot", style: tint(label) }), `${nameOf(label)} × ${count}`),
  );
  const cut = picture.isCut ? [html("p", { class: "note" }, `The first ${picture.marks.length} are drawn.`)] : [];
  const table = picture.metadata.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]);
  show("stage", sceneOf(picture, VIEWER));
  show("position", `${viewed + 1} of ${matching.length}`);
  show(
    "facts",
    html("h2", {}, picture.name),
    html("p", { class: "note" }, `${picture.split} · id ${picture.id} · ${picture.pixels.join(" × ")}`),
    part("Problems", picture.problems.map((problem) => html("p", { class: "warning" }, problem.join(": ")))),
    part("Objects", [...chips, ...cut]),
    part("Captions", picture.captions.map((caption) => html("p", {}, caption))),
    part("Metadata", table.length ? [html("dl", {}, table)] : []),
  );
  if (!byId("viewer").open) byId("viewer").showModal();
}

// Charts

const chosenSplits = () => data.splits.filter((s) => filter.split === null || s.name === filter.split);
const totalOf = (label, splits) => sum(splits.map((split) => split.classes[label] ?? 0));

function coverage(splits, isWhole) {
  const rows = sum(splits.map((split) => split.rows));
  const scanned = isWhole ? rows : sum(splits.map((split) => split.scanned));
  return `${scanned < rows ? `${number(scanned)} of` : "all"} ${counted(rows, "image")}`;
}

function showBalance() {
  const splits = chosenSplits();
  const counts = Object.keys(data.classes).map((label) => [Number(label), totalOf(label, splits)]);
  counts.sort((a, b) => b[1] - a[1]);
  const bars = counts.map(([label, count]) =>
    html(
      "button",
      {
        class: "bar",
        title: nameOf(label),
        "data-label": label,
        click: () => choose({ label: label === filter.label ? null : label }),
      },
      html("span", { class: "clipped" }, nameOf(label)),
      html("i", { style: `${tint(label)}--share:${count ? `max(2px,${percent(count / counts[0][1])})` : 0}` }),
      html("span", { class: "note" }, number(count)),
    ),
  );
  const unused = data.declaredClasses - counts.length;
  const rest = unused ? ` Declared but not seen: ${number(unused)}.` : "";
  show("balance-note", `Objects in ${coverage(splits, data.isDataset)}.${rest}`);
  show("balance", bars);
}

function showSizes() {
  const splits = chosenSplits();
  const starts = [0, ...data.sizeEdges];
  const counts = starts.map(() => 0);
  for (const [label, bin, count] of splits.flatMap((split) => split.sizes)) {
    if (filter.label === null || label === filter.label) counts[bin] += count;
  }
  const kindOf = (bin) => (starts[bin] < 32 ? "small" : starts[bin] < 96 ? "medium" : "large");
  const columns = counts.map((count, bin) =>
    html(
      "div",
      { class: "column", title: `${number(count)} from ${starts[bin]} to ${starts[bin + 1] ?? "more"} pixels` },
      html("i", { class: kindOf(bin), style: `--share:${percent(count / Math.max(1, ...counts))}` }),
      html("span", {}, String(starts[bin])),
    ),
  );
  const shares = ["small", "medium", "large"].map((kind) => {
    const share = sum(counts.filter((_, bin) => kindOf(bin) === kind)) / Math.max(1, sum(counts));
    return html("span", {}, html("i", { class: `dot ${kind}` }), `${kind} ${Math.round(100 * share)}%`);
  });
  const what = filter.label === null ? "" : ` of ${nameOf(filter.label)}`;
  const boxes = `${number(sum(counts))} ${sum(counts) === 1 ? "box" : "boxes"}${what}`;
  show("sizes-note", `√(width × height) in pixels, for ${boxes} in ${coverage(splits, false)}.`);
  show("sizes", columns);
  show("size-shares", shares);
}

function showProblems() {
  const caveat = ` Pictures and boxes were checked in ${coverage(data.splits, false)}; cocoshard check does them all.`;
  const found = data.problems.length ? "Records that were left out or doubted." : "None found.";
  show("problems-note", found + (isPartial ? caveat : ""));
  const groups = data.problems.map(({ code, count, examples }) => {
    const items = examples.map(([file, message]) => html("li", {}, message, html("p", { class: "note" }, file)));
    const more = count > items.length && html("li", { class: "note" }, `and ${number(count - items.length)} more`);
    return html("details", {}, html("summary", {}, code, html("span", {}, number(count))), html("ul", {}, items, more));
  });
  show("problems", groups);
}

// Controls

function choose(change) {
  Object.assign(filter, change);
  if ("split" in change) showBalance();
  [null, ...data.splits.map((split) => split.name)].forEach((name, position) => {
    byId("splits").children[position].setAttribute("aria-pressed", name === filter.split);
  });
  for (const bar of byId("balance").children) {
    bar.setAttribute("aria-pressed", Number(bar.dataset.label) === filter.label);
  }
  byId("class").value = filter.label ?? "";
  showPictures();
  showSizes();
}

function showHeader() {
  const totals = {
    images: sum(data.splits.map((split) => split.rows)),
    [data.hasSegments ? "objects and segments" : "objects"]: sum(data.splits.flatMap((split) => Object.values(split.classes))),
    classes: data.declaredClasses,
    problems: sum(data.problems.map((problem) => problem.count)),
  };
  const figures = Object.entries(totals).map(([name, total]) => {
    const more = isPartial && !["images", "classes"].includes(name) ? "+" : "";
    return html("div", {}, html("dt", {}, name), html("dd", {}, number(total) + more));
  });
  document.title = `${data.title} · preview`;
  show("kind", data.isDataset ? "Dataset preview" : "COCO source preview");
  show("title", data.title);
  show("totals", figures);
}

function showFilters() {
  const splitButton = (split, text, rows) =>
    html("button", { click: () => choose({ split }) }, text, rows && html("span", { class: "note" }, number(rows)));
  show("splits", splitButton(null, "All splits"), data.splits.map((s) => splitButton(s.name, s.name, s.rows)));

  const labels = Object.keys(data.classes).sort((a, b) => nameOf(a).localeCompare(nameOf(b)));
  const options = labels.map((label) => html("option", { value: label }, nameOf(label)));
  show("class", html("option", { value: "" }, "All classes"), options);
  byId("class").onchange = ({ target }) => choose({ label: target.value ? Number(target.value) : null });

  byId("doubtful-only").hidden = !data.pictures.some((picture) => picture.problems.length);
  byId("doubtful-only").onchange = ({ target }) => choose({ doubtfulOnly: target.checked });

  const marks = data.pictures.flatMap((picture) => picture.marks);
  const layers = { Boxes: ["box"], Masks: ["polygons", "patch"], Keypoints: ["joints"], Labels: ["anchor"] };
  const toggles = Object.entries(layers).map(([name, keys]) => {
    const change = ({ target }) => document.body.classList.toggle(`no-${name.toLowerCase()}`, !target.checked);
    const isUsed = marks.some((mark) => keys.some((key) => key in mark));
    return isUsed && html("label", { class: "toggle" }, html("input", { type: "checkbox", checked: "", change }), name);
  });
  show("layers", toggles);
}

function wireViewer() {
  const viewer = byId("viewer");
  byId("previous").onclick = () => view(viewed - 1);
  byId("next").onclick = () => view(viewed + 1);
  byId("close").onclick = () => viewer.close();
  viewer.onclick = ({ target }) => {
    if (target === viewer) viewer.close();
  };
  document.onkeydown = ({ key }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (step && viewer.open) view(viewed + step);
  };
}

document.body.style.setProperty("--mask-opacity", data.maskOpacity);
showHeader();
showFilters();
showProblems();
wireViewer();
choose({ split: null });
