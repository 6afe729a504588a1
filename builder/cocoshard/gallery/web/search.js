// Which pictures pass the filters and the search.

const folded = (text) => text.normalize("NFKC").toLowerCase().replaceAll("\\", "/");
const queryOf = () => folded(state.q.trim());
const foldersIn = (path) => folded(path).split("/").slice(0, -1);
const foldersOf = (picture) => foldersIn(`${originOf(picture, "/")}/${picture.path}`);
const knownFolders = new Set([
  ...data.pictures.flatMap(foldersOf),
  ...[...data.splits.map((split) => split.name), ...sourceNames].map(folded),
]);

// Either may have more folders before it than the other.
const isSameFile = (name, query) => `/${name}`.endsWith(`/${query}`) || query.endsWith(`/${name}`);

// Whether a pasted path leads to another split's or source's file of that name.
function leadsElsewhere(query, picture) {
  const folders = foldersIn(query);
  const known = folders.slice(folders.findLastIndex((folder) => !knownFolders.has(folder)) + 1);
  return known.some((folder) => !foldersOf(picture).includes(folder));
}

// 2 for the whole name or the id, 1 for a part of any text of the picture's, and otherwise 0.
function fit(picture, query) {
  const names = [picture.name, picture.path].map(folded);
  if (names.some((name) => isSameFile(name, query)) && !leadsElsewhere(query, picture)) return 2;
  if (folded(picture.id) === query) return 2;
  const cells = picture.metadata.map(([, value]) => value);
  const texts = [Object.keys(picture.classes).map(nameOf), picture.captions, cells, picture.details ?? []];
  const hasPart = names[0].includes(query) || (query.includes("/") && names[1].includes(query));
  return Number(hasPart || texts.flat().some((text) => folded(text).includes(query)));
}

function found() {
  const query = queryOf();
  if (!query) return data.pictures;
  return [2, 1].flatMap((rank) => data.pictures.filter((picture) => fit(picture, query) === rank));
}

const isChosen = (split, source, change) =>
  (!state.split || split === state.split) &&
  (!state.source || source === state.source) &&
  (!state.change || change === state.change);

const passes = (picture) =>
  isChosen(picture.split, picture.sourceName, changeOf(picture)) &&
  (!state.class || chosenLabel() in picture.classes) &&
  (!state.doubtful || picture.problems.length > 0);
