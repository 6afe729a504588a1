// The splits side by side: their totals, their classes and their boxes' sizes.

// More classes than this are slow to draw, so they wait for a click.
const MOST_CLASSES = 500;
const SIZE_KINDS = ["small", "medium", "large"];

const countsOf = (label) => data.splits.map((split) => split.classes[label] ?? 0);

function tableOf(corner, columns, rows) {
  const head = html("tr", {}, [corner, ...columns].map((name) => html("th", { scope: "col" }, name)));
  return html("table", {}, html("thead", {}, head), html("tbody", {}, rows));
}

function showSplits() {
  const rows = data.splits.map((split) => {
    const counts = [split.rows, objectsIn(split), Object.keys(split.classes).length];
    const cells = counts.map((count) => html("td", {}, number(count)));
    return html("tr", {}, html("th", { scope: "row" }, split.name), cells);
  });
  show("splits", tableOf("Split", ["Images", "Objects", "Classes"], rows));
}

// A bar is the class's share of its split, so that a small split can be compared with a large one.
function showBalance(most = MOST_CLASSES) {
  const totals = data.splits.map(objectsIn);
  const shareOf = (count, split) => count / (totals[split] || 1);
  const classes = Object.keys(data.classes).map((label) => ({ label, counts: countsOf(label) }));
  const widest = classes.reduce((found, { counts }) => Math.max(found, ...counts.map(shareOf)), 0);
  const longest = classes.reduce((found, { counts }) => Math.max(found, ...counts), 0);
  const rarest = (a, b) => sum(a.counts) - sum(b.counts);
  const orders = { "": (a, b) => rarest(b, a), rarest, name: (a, b) => byName(nameOf(a.label), nameOf(b.label)) };
  const cell = (count, split) => {
    const share = shareOf(count, split);
    const bar = html("i", { style: `--share:${count ? `max(2px,${percent(share / widest)})` : 0}` });
    const isLacking = !count && totals[split] && !data.since;
    const attributes = { class: isLacking ? "none" : "", title: `${percent(share)} of the split` };
    return html("td", attributes, html("div", { class: "bar" }, html("span", {}, number(count)), html("div", {}, bar)));
  };
  const rows = classes.sort(orders[state.order]).slice(0, most).map(({ label, counts }) => {
    const name = html("th", { scope: "row" }, classLink(nameOf(label), dot(label), nameOf(label)));
    return html("tr", { style: tint(label) }, name, counts.map(cell));
  });
  const showAll = () => {
    showBalance(Infinity);
    all("#balance tbody button")[most].focus();
  };
  const counting = data.hasSegments ? "Objects, or else segments," : "Objects";
  const bars = data.splits.length > 1 ? " A bar is the class's share of its split." : "";
  show("balance-note", `${counting} in ${coverage(true)}.${bars}`);
  show(
    "balance",
    rows.length > 0 && tableOf("Class", data.splits.map((split) => split.name), rows),
    classes.length > most && html("button", { class: "link", click: showAll }, `Show all ${number(classes.length)}`),
  );
  byId("balance").style.setProperty("--digits", number(longest).length);
  byId("order").value = state.order;
  byId("order").hidden = classes.length < 2;
}

function showEmptyClasses(most = MOST_CLASSES) {
  const { length } = data.emptyClasses;
  const where = data.since ? " in those images" : "";
  const title = `The label map also has ${counted(length, "class")} with no object${where}`;
  const names = data.emptyClasses.toSorted(byName).slice(0, most);
  const showAll = () => showEmptyClasses(Infinity);
  show(
    "empty-classes",
    length > 0 && [html("h3", {}, title), html("ul", {}, names.map((name) => html("li", {}, name)))],
    length > most && html("button", { class: "link", click: showAll }, `Show all ${number(length)}`),
  );
}

function histogramOf(split) {
  const starts = [0, ...data.sizeEdges];
  const counts = starts.map(() => 0);
  for (const [label, bin, count] of split.sizes) if (isOfChosenClass({ label })) counts[bin] += count;
  const kindOf = (bin) => SIZE_KINDS[starts[bin] < 32 ? 0 : starts[bin] < 96 ? 1 : 2];
  const columns = counts.map((count, bin) =>
    html(
      "div",
      { class: "column", title: `${number(count)} from ${starts[bin]} to ${starts[bin + 1] ?? "more"} pixels` },
      html("i", { class: kindOf(bin), style: `--share:${percent(count / Math.max(1, ...counts))}` }),
      html("span", {}, starts[bin] < 1000 ? String(starts[bin]) : `${Math.round(starts[bin] / 1024)}k`),
    ),
  );
  const shares = SIZE_KINDS.map((kind) => {
    const share = sum(counts.filter((_, bin) => kindOf(bin) === kind)) / sum(counts);
    return html("span", {}, html("i", { class: `dot ${kind}` }), `${kind} ${Math.round(100 * share)}%`);
  });
  return html(
    "figure",
    {},
    html("figcaption", {}, html("strong", {}, split.name), " ", html("span", { class: "note" }, counted(sum(counts), "box"))),
    sum(counts) > 0 && [html("div", { class: "columns" }, columns), html("div", { class: "shares" }, shares)],
  );
}

function wireCharts() {
  wireChoice("sizes-class", "class", "All classes", classChoices());
  byId("order").onchange = ({ target }) => go({ order: target.value });
  show("sizes-note", `√(width × height) in pixels, in ${coverage(false)}.`);
  // Drawn only when they are looked at: a label map can have 50,000 names.
  const whenShown = (keys, draw) => onChange(["view", ...keys], () => state.view === "charts" && draw());
  whenShown([], showSplits);
  whenShown([], showEmptyClasses);
  whenShown(["order"], showBalance);
  whenShown(["class"], () => show("sizes", data.splits.map(histogramOf)));
}
