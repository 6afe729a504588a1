// The header and the three parts of the page. This script comes last, and starts the others.

const sectionOf = (view) => byId(view || "pictures");

function showHeader() {
  const problems = sum(data.problems.map((problem) => problem.count));
  const counts = data.since
    ? ["added", "changed", "removed"].map((change) => [data.since.changes[change], change, change, ""])
    : [
        [rowCount, "image", "images", ""],
        [sum(data.splits.map(objectsIn)), "object", data.hasSegments ? "objects and segments" : "objects", ""],
        // Those that have an object, as on the dataset's card. The charts name the others.
        [Object.keys(data.classes).length, "class", "classes", ""],
      ];
  const totals = [...counts, [problems, "problem", "problems", data.isAllChecked ? "" : "+"]];
  const figures = totals.map(([total, one, several, sign]) =>
    html("div", {}, html("dt", {}, total === 1 ? one : several), html("dd", {}, number(total) + sign)),
  );
  document.title = `${data.title} · preview`;
  show("kind", data.since ? `Changes since ${data.since.name}` : data.isDataset ? "Dataset preview" : "Source preview");
  show("title", data.title);
  show("totals", figures);
  show("since", data.since && `${data.since.summary}.`);
  show("curation", data.curation && [data.since ? "The page has only the images left by " : "All that is shown and counted is after ", html("code", {}, data.curation)]);
}

// To just under the bar, if the page is scrolled past that.
function scrollToStart() {
  scrollTo(0, Math.min(scrollY, document.querySelector("header").offsetHeight));
}

function wireViews() {
  for (const link of all("[data-view]")) {
    link.onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      go({ view: link.dataset.view });
      scrollToStart();
      if (link.closest("#skips")) sectionOf(state.view).focus({ preventScroll: true });
    };
  }
  onChange(["view"], () => {
    for (const tab of all("#tabs a")) {
      const isCurrent = tab.dataset.view === state.view;
      tab.setAttribute("aria-current", isCurrent && "page");
      sectionOf(tab.dataset.view).hidden = !isCurrent;
    }
    byId("filters").hidden = Boolean(state.view);
  });
  onChange([...Object.keys(NO_FILTERS), "view"], (before) => {
    const isSameChart = state.view === "charts" && before.view === "charts";
    if ("view" in before && !isSameChart) scrollToStart();
  });
}

// In this order: a part is shown before it is measured, and cards are made before one gets focus.
showHeader();
showProblems();
wireViews();
wireLayers();
wireGrid();
wireCharts();
wireViewer();
addEventListener("popstate", followUrl);
followUrl();
