// The map, and the label that its selected points can be saved as.
const UNITS = [["mean", "a text's mean"], ["last", "a text's last token"], ["token", "a token"]];
let drawn = {}; // the last map's request, points and widget, so that a new colour does not compute it again

async function mapView({ store, values, controls, status, body }) {
  const dataset = values.dataset ?? withRows(store)[0].dataset, members = membersOf(store, dataset), hooks = hooksOf(store, dataset);
  const units = UNITS.filter(([unit]) => !["last", "mean"].includes(members[0]?.keep) || unit === members[0].keep);
  const asked = {
    dataset, hook: hookAmong(hooks, values.hook), where: values.where, method: values.method ?? "pca", sample: values.sample ?? "2000",
    unit: units.some(([unit]) => unit === values.unit) ? values.unit : units[0][0],
  };
  const columns = [...new Set(members.flatMap((one) => [...one.columns, ...(asked.unit === "mean" ? [] : one.token_columns)])), "document", "dataset"];
  const colors = [...columns.map((name) => [`column:${name}`, name]), ...store.vectors.map(({ vector }) => [`vector:${vector}`, `score along ${vector}`])];
  const usual = members.length > 1 ? "dataset" : members[0]?.columns[0] ?? "dataset";
  const color = colors.some(([one]) => one === values.color) ? values.color : `column:${usual}`;
  const key = link("map", asked), numbers = (text) => (text ? text.split("_").map(Number) : null);
  let state = { view: numbers(values.view), region: numbers(values.region), pin: numbers(values.pin)?.[0] };
  const inUrl = () => ({ view: state.view?.map((n) => Number(n.toPrecision(8))).join("_"), region: state.region?.join("_"), pin: state.pin });

  fill(controls, form([
    datasetMenus(store, dataset), layerMenu(hooks, asked.hook), menu("Each point is", "unit", units, asked.unit),
    menu("Method", "method", [["pca", "PCA"], ["tsne", "t-SNE"]], asked.method), menu("Colour by", "color", colors, color),
    number("Points", "sample", asked.sample, { min: 5 }), filter(asked.where),
  ], "Draw", (chosen) => go("map", { ...chosen, ...(link("map", { ...asked, ...chosen, color: null }) === key ? inUrl() : {}) })));

  if (drawn.key !== key) {
    const points = await ask("map", asked, status, "Mapping");
    if (!points) return;
    if (drawn.map) Plotly.purge(drawn.map.plot);
    drawn = { key, points, map: new PointMap({}) };
  }
  const { points, map } = drawn, kind = color.slice(0, color.indexOf(":"));
  const coloring = await ask("colors", { ...asked, [kind]: color.slice(kind.length + 1) }, status, "Colouring");
  if (!coloring) return;
  if (coloring.digest !== points.digest) {
    drawn.key = null;
    return fill(status, h("p.error", { role: "alert" }, "The dataset has changed since the map was made. Press Draw again."));
  }

  const pointAt = (i) => [points.datasets[points.members[i]], points.sequences[i], points.positions?.[i] ?? null];
  map.describe = async (indices, whole) => {
    const { passages } = await request("texts", { dataset, unit: asked.unit, where: asked.where, points: indices.map(pointAt), whole });
    return passages.map((one) => ({
      ...one, origin: originOf(one),
      href: link("read", { dataset: one.dataset, sequence: one.sequence, position: one.position, hook: asked.hook, by: kind === "vector" && color }),
    }));
  };
  map.onchange = (changed) => {
    state = changed;
    history.replaceState(null, "", link("map", { ...asked, color, ...inUrl() }));
  };
  fill(map.actions, labelForm(asked, () => map.selected.map(pointAt)));
  fill(body, map.element, notes(points, coloring), commands(coloring));
  await map.draw(points, coloring, state);
}

function labelForm({ dataset, where, unit, hook }, selected) {
  const status = h("div");
  const save = async ({ column, value, overwrite }) => {
    const points = selected(), saved = await ask("label", { points, column, value, overwrite }, status, "Saving");
    if (!saved) return;
    await refreshStore();
    if (where) drawn.key = null; // its filter may read that column
    const within = (test) => (where ? `(${where}) AND ${test}` : test);
    const vector = { name: value.replace(/\W+/g, "-"), dataset, where: within(saved.labelled), baseline: dataset, baseline_where: within(saved.rest), pool: unit !== "token" && unit, hook };
    const colored = () => go("map", { ...current().values, color: `column:${column}`, region: null });
    const files = Object.entries(saved.files).map(([name, content]) => h("a", { href: URL.createObjectURL(new Blob([content])), download: name }, name));
    fill(status, h("p.done", { role: "status" }, `Labelled ${counted(points.length, "point")}. `,
      h("a", { href: link("vectors", vector) }, "Make a vector from them"), " or ", button("colour the map by this label", colored, { class: "link" }), "."),
      commands(saved, ["The same from a terminal, with ", files.flatMap((file) => [", ", file]).slice(1)]));
  };
  return [form([
    words("Save the selected points in the column", "column", "cluster", { required: true }),
    words("with the label", "value", null, { required: true, placeholder: "such as dragons" }), tick("Write into an existing column", "overwrite"),
  ], "Save label", save, false), status];
}
