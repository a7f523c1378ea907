// The first screen: what the store holds, with a picture of each dataset and the values of its columns.
const KEPT = { all: "a row for each token", last: "last tokens only", mean: "means only", stats: "statistics only, and no rows" };
const sizeOf = (bytes) => (bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)}\u00a0MB` : `${(bytes / 1e9).toFixed(1)}\u00a0GB`);
const glances = new WeakMap(); // each dataset's filled card, for as long as the overview that listed it stands

async function overviewView({ store, body }) {
  const cards = store.datasets.map((one) => glances.get(one) ?? datasetCard(store, one));
  fill(fresh(body),
    h("p.about", null, "Activations of ", h("strong", null, store.model), ` in ${store.store}. A row is one stored activation, and a hook is the place in the model where it was taken.`),
    h("h2", null, "Datasets"), cards.length ? h("div.cards", null, cards) : h("p", null, "The store has no datasets. Make one with `actstore extract`."),
    h("h2", null, "Vectors"), vectorTable(store), notes(store), commands(store));
  const { signal } = leaving;
  for (const [i, one] of store.datasets.entries()) {
    if (glances.has(one) || !withRows(store).includes(one)) continue;
    const hook = hookAmong(one.hook_names);
    await fillLater(cards[i].lastChild, "glance", { dataset: one.dataset, hook }, (glance) => glanceAt(one.dataset, hook, glance), signal);
    if (signal.aborted) return;
    glances.set(one, cards[i]);
  }
}

function datasetCard(store, one) {
  const { dataset, sequences, rows, keep, hooks, bytes } = one;
  const ways = [["map", "Map"], ["read", "Read"], ["top", "Top examples"]]
    .map(([view, label]) => linkTo(label, view, { dataset }, { "aria-label": `${label}: ${dataset}` }));
  const about = rows == null ? [] : [counted(sequences, "text"), counted(rows, "row"), KEPT[keep] ?? "a row for each text", sizeOf(bytes)];
  return h("section.card", { "aria-label": dataset },
    h("nav", null, h("h3", null, dataset), withRows(store).includes(one) ? ways : !one.complete && h("span.note", null, "incomplete")),
    h("p.note", null, [...about, hooks].join(" · ")), h("div.glance"));
}

function glanceAt(dataset, hook, { columns, picture }) {
  const shown = columns.map((column) => columnSummary(dataset, column));
  return [picture && thumbnail(dataset, hook, picture), h("div.columns", null, shown.length ? shown : h("p.note", null, "It has no columns of its own. Labels that you save on the map will show here."))];
}

function thumbnail(dataset, hook, { points, coloring, unit }) {
  const canvas = h("canvas");
  const dots = new Dots(canvas, points, coloring);
  new ResizeObserver(() => dots.paint(rangeOf(points))).observe(canvas);
  const caption = `PCA at ${layerName(hook)}${coloring.name === "dataset" ? "" : `, by ${coloring.name}`}`;
  return linkTo([canvas, h("span.note", null, caption)], "map", { dataset, hook, unit, color: `column:${coloring.name}` }, { class: "thumbnail" });
}

function columnSummary(dataset, { name, unit, sampled, missing, total, distinct: kinds, commonest, histogram, low, high, is_annotated, is_original }) {
  const mapped = { dataset, unit: unit === "token" && unit, color: `column:${name}` };
  const line = (label, count) => h("li", { style: `--share: ${(100 * count) / total}%` }, label, h("span.note", null, count.toLocaleString("en")));
  const value = (one, count) => line(linkTo(classLabel(one), "map", { ...mapped, only: JSON.stringify([one]) }, { dir: "auto" }), count);
  const removal = is_original
    ? ["Restore", `Give ${name} the values back that came with the texts? Every correction of it in ${dataset} is lost.`, `${name} has its first values again.`]
    : ["Remove", `Remove the column ${name} from ${dataset}, with all its labels?`, `Removed the column ${name} from ${dataset}.`];
  const scope = sampled ? `in ${counted(sampled, `random ${unit}`)}` : unit === "token" && "of tokens";
  return h("div.column", null,
    h("div", null, linkTo(h("strong", null, name), "map", mapped), " ", scope && h("span.note", null, scope), " ",
      is_annotated && removalButton(removal[0], name, removal[1], "drop", { dataset, column: name }, removal[2])),
    histogram && [
      h("div.histogram", null, histogram.map((count) => h("i", { title: count, style: `height: ${(100 * count) / Math.max(...histogram)}%` }))),
      h("div.scale", null, distinct([low, high]).map((end) => h("span", null, end))),
    ],
    h("ul", null, commonest?.map(([one, count]) => value(one, count)), missing > 0 && line(h("span.note", null, "no value"), missing)),
    kinds > commonest?.length && h("span.note", null, `and ${counted(kinds - commonest.length, "more value")}`));
}

// The views that can do something with a vector.
function waysFrom(store, { vector, token_hooks }, hook) {
  const by = `vector:${vector}`;
  const canScore = withRows(store).some(({ dataset }) => scoringsOf(store, dataset).some((one) => one.by === by));
  const way = (label, view, values) => linkTo(label, view, { ...values, hook }, { "aria-label": `${label}: ${vector}` });
  return [
    store.has_model && token_hooks.length > 0 && current().name !== "vectors" && way("Tokens", "vectors", { vector }),
    canScore && [way("Read", "read", { by }), way("Top examples", "top", { by })],
    canSteer(store) && way("Steer", "steer", { vector }),
    removalButton("Remove", vector, `Remove the vector ${vector}? This cannot be undone.`, "remove-vector", { name: vector }, `Removed the vector ${vector}.`),
  ];
}

function vectorTable(store) {
  if (!store.vectors.length) return h("p", null, "There are no vectors yet. Select points on the map, or ", linkTo("make one from a filter", "vectors"), ".");
  return table(["Vector", "Made from", "Rows", "Hooks", "Open"],
    store.vectors.map((one) => [h("strong", null, one.vector), one.origin, one.rows, one.hooks, h("nav", null, waysFrom(store, one))]));
}
