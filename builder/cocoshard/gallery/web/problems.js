// The problems, each with the way to its picture.

// Of a problem that has many pictures, such as an undeclared class.
const MOST_LINKS = 6;
// A list with more problems than this starts with its groups closed.
const MOST_OPEN = 30;
const MOST_LISTED = 100;

// Each is a button, with the picture and the object that it opens. They are in the list's order.
const links = [];
let followedLink = null;

// The link that the viewer is at. After a reload, only the URL tells.
function linkTo(picture) {
  const own = links.filter((link) => link.picture === picture);
  return own.includes(followedLink) ? followedLink : (own.find((link) => link.object === state.object) ?? own[0]);
}

function follow(link, move) {
  followedLink = link;
  move({ image: link.picture.key, object: link.object }, "viewer");
}

function pictureLink([place, object = ""]) {
  const picture = data.pictures[place];
  const thumbnail = picture.source ? html("img", { src: picture.source, alt: "" }) : html("i", {});
  const words = html("span", {}, html("span", { class: "link" }, picture.name), note(originOf(picture)));
  const button = html("button", { class: "picture-link", click: () => follow(link, go) }, thumbnail, words);
  const link = { button, picture, object: String(object) };
  links.push(link);
  return button;
}

function classLink(name, ...words) {
  const click = () => {
    go({ ...NO_FILTERS, view: "", class: name });
    byId("pictures").focus({ preventScroll: true });
  };
  return html("button", { class: "link", click }, words);
}

function waysTo(problem) {
  const { pictures, images } = problem;
  const hasClass = data.pictures.some((picture) => labelsByName.get(problem.class) in picture.classes);
  const isAll = pictures.length > 0 && pictures.length <= MOST_LINKS;
  const names = [...new Set(images)];
  const options = names.map((name) => whereOption("file_name", name));
  if (problem.class && !hasClass && !names.length) options.push(whereOption("category", problem.class));
  const subject = images.length === 1 ? [html("strong", {}, names), " is not"] : `Its pictures are not${pictures.length ? " all" : ""}`;
  const again = ` on this page. Run the preview again${data.since ? " without --since, and" : ""} with `;
  return [
    ...pictures.slice(0, MOST_LINKS).map(pictureLink),
    hasClass && !isAll && classLink(problem.class, `Pictures with ${problem.class}`),
    options.length > 0 && note(subject, again, html("code", {}, options.join(" "))),
  ];
}

function groupOf({ code, count, leavesImageOut, examples }, isOpen) {
  const items = examples.slice(0, MOST_LISTED).map((problem) =>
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
  const caveats = [
    !data.isAllChecked && `Boxes and image files were checked in ${coverage(false)}.`,
    !data.areAllCompared && "Not every image was compared with those of other splits, so there may be leaks.",
    (data.splits.length > 1 || data.since) && "Resized or re-encoded copies in two splits were not looked for.",
    data.pictures.length < rowCount && "Only the pictures on this page were decoded.",
  ].filter(Boolean);
  const isWhole = data.isAllChecked && data.areAllCompared;
  show("problem-count", total > 0 && number(total));
  show(
    "problems",
    html(
      "div",
      { class: total ? "lead" : "advice" },
      html("h2", {}, total ? counted(total, "problem") : isWhole ? "No problems found" : "No problems in what was checked"),
      data.since && note(`Those of the images that were added or changed since ${data.since.name}.`),
      caveats.length > 0 && note(caveats.join(" "), " ", html("code", {}, "cocoshard check --decode"), " checks everything."),
    ),
    data.problems.map((group) => groupOf(group, isOpen)),
  );
}
