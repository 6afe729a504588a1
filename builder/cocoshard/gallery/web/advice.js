// What the filters and the search would find beyond the cards, and how to get it.

// Of the values that a search finds in one column, and of the lines that it gets of one kind.
const [MOST_VALUES, MOST_LINES] = [8, 3];

const imagesHave = (count) => `${counted(count, "image")} ${count === 1 ? "has" : "have"}`;
const onThisPage = (count) => `and this page has ${count ? number(count) : "none"}.`;
const line = (...children) => html("p", {}, ...children);
const canAsk = (column) => !data.notToAsk.includes(column);

// `isCounted` gets a split, a source and a kind of change. A label of null stands for any class.
const imagesWith = (label, isCounted = () => true) =>
  sum(data.census.filter((entry) => entry[3] === label && isCounted(...entry)).map((entry) => entry[4]));

// The options for a page of `count` images, which these conditions leave.
function wayTo(conditions, count, isAll = count <= data.mostPictures) {
  const options = [data.since?.option, data.curation, ...conditions, `--limit ${Math.min(count, data.mostPictures)}`];
  const aim = isAll ? (count > 1 ? "them all" : "it") : count > data.mostPictures ? "as many as a page holds" : "more";
  return [` To see ${aim}, run the preview again with `, html("code", {}, options.filter(Boolean).join(" "))];
}

function filterAdvice(shown) {
  if (state.doubtful) {
    const here = data.pictures.filter((picture) => picture.problems.length).length;
    // Half of a page is for the doubtful ones.
    const way = wayTo([], Math.min(rowCount, 2 * data.doubtful), false);
    return here < data.doubtful && line(`${imagesHave(data.doubtful)} a problem, ${onThisPage(here)}`, way);
  }
  const total = imagesWith(chosenLabel(), isChosen);
  if (total <= shown) return false;
  const wanted = { split: state.split, source_name: state.source, category: state.class };
  const asked = Object.fromEntries(Object.entries(wanted).filter(([column, value]) => value && canAsk(column)));
  const isAsked = (split, source) => split === (asked.split ?? split) && source === (asked.source_name ?? source);
  const count = imagesWith(asked.category ? chosenLabel() : null, isAsked);
  const where = [state.class && ` with ${state.class}`, state.source && ` from ${state.source}`, state.split && ` in ${state.split}`];
  const subject = counted(total, `${state.change} image`.trim()) + where.join("");
  const way = wayTo(Object.entries(asked).map((pair) => whereOption(...pair)), count);
  return line(`There ${total === 1 ? "is" : "are"} `, html("strong", {}, subject), `, ${onThisPage(shown)}`, way);
}

function hasValue(picture, column, value) {
  if (column === "category") return labelsByName.get(value) in picture.classes;
  return cellsOf(picture).some(([name, own]) => name === column && own === value);
}

// Each column that can be searched, with the folded text, the text and the count of each value.
let catalogue;
function catalogueOf() {
  const counts = new Map();
  for (const [, , , label, count] of data.census) counts.set(label, (counts.get(label) ?? 0) + count);
  const classes = [...labelsByName].map(([name, label]) => [name, counts.get(label) ?? 0]);
  const columns = [...data.values.filter(([, values]) => values), ["category", classes]];
  return columns.map(([column, values]) => [column, values.map((entry) => [folded(entry[0]), ...entry])]);
}

function searchAdvice(query) {
  const hitsOf = (isHit) =>
    (catalogue ??= catalogueOf())
      .map(([column, values]) => [column, values.filter(([text]) => isHit(text, column))])
      .filter(([, hits]) => hits.length);
  const whole = hitsOf((text, column) => (column === "file_name" ? isSameFile(text, query) : text === query));
  const hits = whole.length ? whole : hitsOf((text, column) => column !== "image_id" && text.includes(query));
  return hits.flatMap(([column, entries]) => {
    if (entries.length > MOST_VALUES && column !== "category") {
      const total = sum(entries.map((entry) => entry[2]));
      return total > found().length ? [line(`${imagesHave(total)} that in ${column}. Type more, to learn how to get them.`)] : [];
    }
    // An image can have several of the classes, and so each has a line of its own.
    return (column === "category" ? entries.slice(0, MOST_VALUES).map((entry) => [entry]) : [entries]).flatMap((own) => {
      const [names, count] = [own.map((entry) => entry[1]), sum(own.map((entry) => entry[2]))];
      const here = data.pictures.filter((picture) => names.some((name) => hasValue(picture, column, name))).length;
      const way = canAsk(column) ? wayTo(names.map((name) => whereOption(column, name)), count) : wayTo([], rowCount);
      const subject = html("strong", {}, names.join(" or "));
      return count > here ? [line(`${imagesHave(count)} the ${column} `, subject, `, ${onThisPage(here)}`, way)] : [];
    });
  });
}

// A problem may name only the label file, which has its image's name but for the ending.
function leftOutAdvice(query) {
  const stemOf = (path) => path.split("/").at(-1).replace(/\.\w{2,4}$/, "");
  const isAbout = ({ file, message }) =>
    [file, ...(message.match(/(?<=(?:^|[\s(])(['"])).*?(?=\1(?!\w))/g) ?? [])]
      .map(folded)
      .some((path) => stemOf(path) === stemOf(query) || (path !== folded(file) && path.includes(query)));
  return data.problems
    .filter((group) => group.leavesImageOut)
    .flatMap(({ code, examples }) => examples.filter(isAbout).map((problem) => ({ code, ...problem })))
    .slice(0, MOST_LINES)
    .map(({ code, file, message }) => line(html("strong", { class: "warning" }, code), ` ${file}: ${message}`));
}

function whyNothing() {
  const among = [data.since && `added or changed since ${data.since.name}`, data.curation && `left by ${data.curation}`];
  const scope = among.some(Boolean) ? `, among those ${among.filter(Boolean).join(" and ")}` : "";
  const unsearched = data.values.filter(([, values]) => !values).map(([column]) => column);
  if (data.pictures.length < rowCount && data.pictures.some((picture) => picture.captions.length)) unsearched.push("captions");
  const column = unsearched.find(canAsk);
  const way = column && column !== "captions" && html("code", {}, whereOption(column, state.q.trim()));
  if (!unsearched.length) return line(`No image has that name, id, class, caption or cell${scope}.`);
  return line(
    `No image was found${scope}. The search knows the ${unsearched.join(", ")} of this page's pictures only.`,
    way && [` If it is a whole ${column}, run the preview again with `, way],
  );
}

function adviceOf(matching) {
  const query = queryOf();
  const title = !matching.length && html("h2", {}, "No picture here matches");
  if (!query) return [title, filterAdvice(matching.length)];
  const hidden = found().length - matching.length;
  const showAll = () => go({ ...NO_FILTERS, q: state.q });
  const lines = [
    hidden > 0 &&
      line(
        `The filters hide ${counted(hidden, "picture")} that the search found. `,
        html("button", { class: "link", click: showAll }, hidden > 1 ? "Show them" : "Show it"),
      ),
    ...(data.pictures.length < rowCount ? searchAdvice(query).slice(0, MOST_LINES) : []),
    ...leftOutAdvice(query),
  ].filter(Boolean);
  return lines.length || matching.length ? lines : [title, whyNothing()];
}
