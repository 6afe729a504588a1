// The problems, each with the way to its picture.

// Of a problem that has many pictures, such as an undeclared class.
const MOST_LINKS = 6;
// A list with more problems than this starts with its groups closed.
const MOST_OPEN = 30;

// Each picture's links, in the order of the list.
const problemLinks = new Map();
let picturesOfProblems = [];
let followedLink = null;

function linkTo(picture) {
  const links = problemLinks.get(picture) ?? [];
  const link = links.includes(followedLink) ? followedLink : links[0];
  if (link) link.closest("details").open = true;
  return link;
}

function pictureLink([place, object = ""]) {
  const picture = data.pictures[place];
  const click = () => {
    followedLink = link;
    go({ image: picture.key, object: String(object) }, "viewer");
  };
  const thumbnail = picture.source ? html("img", { src: picture.source, alt: "" }) : html("i", {});
  const origin = [picture.sourceName, picture.split].filter(Boolean).join(" · ");
  const words = html("span", {}, html("span", { class: "link" }, picture.name), note(origin));
  const link = html("button", { class: "picture-link", click }, thumbnail, words);
  problemLinks.set(picture, [...(problemLinks.get(picture) ?? []), link]);
  return link;
}

function classLink(name, ...words) {
  const click = () => {
    go({ ...NO_FILTERS, view: "", class: name });
    byId("pictures").focus({ preventScroll: true });
  };
  return html("button", { class: "link", click }, words);
}

function waysTo(problem) {
  const { pictures, image } = problem;
  const hasClass = data.pictures.some((picture) => labelsByName.get(problem.class) in picture.classes);
  if (pictures.length || hasClass) {
    const isAll = pictures.length > 0 && pictures.length <= MOST_LINKS;
    const more = hasClass && !isAll && classLink(problem.class, `Pictures with ${problem.class}`);
    return [...pictures.slice(0, MOST_LINKS).map(pictureLink), more];
  }
  const option = image ? whereOption("file_name", image) : problem.class && whereOption("category", problem.class);
  const subject = image ? [html("strong", {}, image), " is"] : "Its pictures are";
  return option ? [note(subject, " not on this page. Run the preview again with ", html("code", {}, option))] : [];
}

function groupOf({ code, count, leavesImageOut, examples }, isOpen) {
  const items = examples.map((problem) =>
    html(
      "li",
      {},
      html("div", {}, html("p", {}, problem.message), note(problem.file)),
      html("div", { class: "ways" }, leavesImageOut ? note("Left out, so it has no picture.") : waysTo(problem)),
    ),
  );
  const more = count > items.length && html("li", { class: "note" }, `And ${number(count - items.length)} more.`);
  const summary = html("summary", {}, code, html("span", { class: "badge" }, number(count)));
  return html("details", isOpen ? { class: "panel", open: "" } : { class: "panel" }, summary, html("ul", {}, items, more));
}

function showProblems() {
  const total = sum(data.problems.map((problem) => problem.count));
  const isOpen = total <= MOST_OPEN || data.problems.length === 1;
  const caveat = !data.isAllCounted
    ? `Boxes and image files were checked in ${coverage(false)}. `
    : data.pictures.length < rowCount && "Only the pictures on this page were decoded. ";
  show("problem-count", total > 0 && number(total));
  show(
    "problems",
    html(
      "div",
      { class: total ? "lead" : "advice" },
      html("h2", {}, total ? counted(total, "problem") : "No problems found"),
      note(total ? "Records that were left out or doubted." : "No record was left out or doubted."),
      caveat && note(caveat, html("code", {}, "cocoshard check --decode"), " does them all."),
    ),
    data.problems.map((group) => groupOf(group, isOpen)),
  );
  picturesOfProblems = [...problemLinks.keys()];
}
