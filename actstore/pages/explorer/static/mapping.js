// The map view: its settings, and the requests that fill the map.
const UNITS = [["mean", "a text's mean"], ["last", "a text's last token"], ["token", "a token"]];
const shownMap = new PointMap({});
let drawn = {}; // the last map's request and points, so that a new colour does not compute it again
const colorsSeen = new Map(); // for each column, the colour that each value has had

function mapSettings(store, values) {
  const dataset = values.dataset ?? withRows(store)[0].dataset;
  const members = membersOf(store, dataset), [{ pooling }] = members;
  const hooks = hooksOf(store, dataset), hook = hookAmong(hooks, values.hook);
  const units = pooling === "pooled" ? [["mean", "a stored row"]] : UNITS.filter(([unit]) => !pooling || unit === pooling);
  const unit = among(units, values.unit);
  const asked = { dataset, hook, unit, where: values.where, method: among(["pca", "tsne"], values.method), sample: values.sample ?? "2000" };

  const columns = new Set([...members.flatMap((one) => [...one.columns, ...(unit === "mean" ? [] : one.token_columns)]), "document", "dataset"]);
  const vectors = store.vectors.filter(({ places }) => places.includes(members[0].places[hook]));
  const colors = [...[...columns].map((name) => [`column:${name}`, name]), ...vectors.map(({ vector }) => [`vector:${vector}`, `score along ${vector}`])];
  const color = among(colors, values.color, `column:${(members.length === 1 && members[0].columns[0]) || "dataset"}`);
  const fields = [
    datasetMenus(store, dataset), layerMenu(hooks, hook), menu("Each point is", "unit", units, unit),
    menu("Method", "method", [["pca", "PCA"], ["tsne", "t-SNE"]], asked.method), menu("Colour by", "color", colors, color),
    number("Points", "sample", asked.sample, { min: 5, max: 1000000 }), filter(asked.where),
  ];
  return { asked, color, fields };
}

function stateFromUrl({ view, region, pin, search, only }) {
  const numbers = (text) => (text ? text.split("_").map(Number) : null);
  const state = { view: numbers(view), region: numbers(region), pin: numbers(pin)?.[0], search };
  try {
    return { ...state, only: [...JSON.parse(only)] };
  } catch {
    return state;
  }
}

function stateInUrl({ view, region, pin, search, only }) {
  return { view: view?.map((n) => Number(n.toPrecision(10))).join("_"), region: region?.join("_"), pin, search, only: only?.length > 0 && JSON.stringify(only) };
}

// A new label changes the order of a column's values, and with it the colours that the server gives them.
function withColorsKept(coloring) {
  if (!coloring.classes) return coloring;
  const seen = colorsSeen.get(coloring.name) ?? new Map();
  const free = new Set(coloring.colors);
  const used = new Set();
  const take = (color) => {
    if (!color || used.has(color)) return null;
    used.add(color);
    free.delete(color);
    return color;
  };
  const kept = coloring.classes.map((value) => take(seen.get(value)));
  const colors = kept.map((color, i) => color ?? take(coloring.colors[i]) ?? take(free.values().next().value) ?? coloring.colors[i]);
  coloring.classes.forEach((value, i) => seen.set(value, colors[i]));
  colorsSeen.set(coloring.name, seen);
  return { ...coloring, colors };
}

async function mapView({ store, values, controls, body }) {
  const { asked, color, fields } = mapSettings(store, values);
  const key = link("map", asked);
  const redraw = (chosen) => {
    const { view, region, pin, search, only } = stateInUrl(shownMap.state);
    const hasSamePoints = link("map", mapSettings(store, chosen).asked) === drawn.key;
    go("map", { ...chosen, ...(hasSamePoints && { view, region, pin }), search, only: chosen.color === color && only });
  };
  fill(controls, settings(`${asked.dataset}, ${layerName(asked.hook)}`, form(fields, "Draw", redraw)));

  const [kind, name] = color.split(/:(.*)/s);
  const isKept = drawn.key === key;
  let points = isKept ? drawn.points : await ask("map", asked, "Mapping");
  const coloring = points && (await ask("colors", { ...asked, [kind]: name }, "Colouring"));
  if (!coloring) return;
  let state = stateFromUrl(values);
  if (coloring.digest !== points.digest) { // as when the filter reads a column that has just been labelled
    if (!(points = await ask("map", asked, "Mapping"))) return;
    if (coloring.digest !== points.digest) return sayError(new Error("The dataset is being changed. Press Draw again."));
    state = { search: state.search };
  }
  drawn = { key, points };

  const { dataset, hook, unit, where, sample } = asked;
  const pointAt = (i) => [points.datasets[points.members[i]], points.sequences[i], points.positions?.[i] ?? null];
  shownMap.describe = async (indices, whole) => {
    const { passages } = await request("texts", { dataset, unit, where, points: indices.map(pointAt), whole });
    const reading = ({ dataset, sequence, position }) => link("read", { dataset, sequence, position, hook, by: kind === "vector" && color });
    return passages.map((one) => ({ ...one, href: reading(one) }));
  };
  shownMap.search = async (words) => (await ask("search", { dataset, hook, unit, where, sample, digest: points.digest, words }, "Searching"))?.indices;
  shownMap.onchange = (changed) => remember("map", { ...asked, color, ...stateInUrl(changed) });
  fill(shownMap.actions, labelForm(store, asked, () => shownMap.selected.map(pointAt)));
  fill(shownMap.more, notes(points, coloring), commands(coloring));
  if (!body.contains(shownMap.element)) fill(body, shownMap.element);
  fresh(body);
  await shownMap.draw(points, withColorsKept(coloring), state);
}
