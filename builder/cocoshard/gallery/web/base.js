// The data, and making elements and words from it.

const byId = (id) => document.getElementById(id);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const data = JSON.parse(byId("data").textContent);

const formats = new Intl.NumberFormat("en");
const number = (value) => formats.format(value);
const counted = (count, noun) =>
  `${number(count)} ${noun}${count === 1 ? "" : /[sx]$/.test(noun) ? "es" : "s"}`;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const clamp = (value, least, most) => Math.max(least, Math.min(value, most));
const percent = (share) => `${(100 * share).toFixed(2)}%`;
const byName = new Intl.Collator("en", { numeric: true }).compare;

const classOf = (label) => data.classes[label] ?? data.earlierClasses[label];
const nameOf = (label) => classOf(label).name;
const tint = (label) => `--colour:${classOf(label).colour};`;
const labelsByName = new Map(Object.entries(data.classes).map(([label, { name }]) => [name, Number(label)]));
const sourceNames = new Set(data.census.map(([, source]) => source).filter(Boolean).sort(byName));
const rowCount = sum(data.splits.map((split) => split.rows));
const objectsIn = (split) => sum(Object.values(split.classes));
const classesOf = (picture) => Object.entries(picture.classes).sort((a, b) => b[1] - a[1]);
const cellsOf = (picture) => [["file_name", picture.name], ["image_id", picture.id], ...picture.metadata];
const originOf = (picture, between = " · ") => [picture.split, picture.sourceName].filter(Boolean).join(between);
const changeOf = (picture) => (data.since ? (picture.earlier ? "changed" : "added") : "");

// Marks those objects as `isSame` that both versions draw alike, unless all are.
function compareMarks(...sides) {
  const lookOf = ({ label, box, polygons, patch, joints, isCrowd }) =>
    JSON.stringify([label, box, polygons, patch, joints, isCrowd]);
  const free = new Map(sides[0].map((mark) => [lookOf(mark), []]));
  for (const mark of sides[0]) free.get(lookOf(mark)).push(mark);
  const same = sides[1].map((mark) => [mark, free.get(lookOf(mark))?.pop()]).filter(([, other]) => other).flat();
  if (same.length < sides.flat().length) for (const mark of same) mark.isSame = true;
}

// By what the URL calls them. A divided split can have one id twice.
const picturesByKey = new Map();
for (const picture of data.pictures) {
  picture.key = `${picture.split}/${picture.id}`;
  while (picturesByKey.has(picture.key)) picture.key += "~";
  picturesByKey.set(picture.key, picture);
  if (picture.earlier) compareMarks(picture.earlier, picture.marks);
}

function coverage(isWhole) {
  const scanned = isWhole ? rowCount : sum(data.splits.map((split) => split.scanned));
  const images = counted(rowCount, data.since ? "added or changed image" : "image");
  return scanned < rowCount ? `${number(scanned)} of ${images}` : rowCount > 1 ? `all ${images}` : images;
}

// Children that are strings become text nodes, so nothing in the data is ever parsed as HTML.
function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(2)) if (child) element.append(child);
  return element;
}
const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const note = (...children) => html("p", { class: "note" }, ...children);
const dot = (label) => html("i", { class: "dot", style: tint(label) });

function show(place, ...children) {
  const element = typeof place === "string" ? byId(place) : place;
  element.replaceChildren();
  filled(element, {}, children);
}

// Safe to paste into a shell, whatever a file or a class is called.
function whereOption(column, value) {
  const condition = `${column}=${value}`;
  const quoted = /^[\w@%+=:,./-]+$/.test(condition) ? condition : `'${condition.replaceAll("'", `'"'"'`)}'`;
  return `--where ${quoted}`;
}
