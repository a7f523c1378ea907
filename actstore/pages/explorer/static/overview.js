// The first screen: what the store holds.
function overviewView({ store, body }) {
  const size = (bytes) => (bytes == null ? "" : bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)}\u00a0MB` : `${(bytes / 1e9).toFixed(1)}\u00a0GB`);
  const KEPT = { all: "every token", last: "last tokens", mean: "means", stats: "statistics only" };
  const columns = (one) => [one.columns.join(", ") || "none of its own", one.token_columns.length > 0 && h("div.note", null, `Of tokens: ${one.token_columns.join(", ")}`)];
  const ways = (one) => (withRows(store).includes(one)
    ? [["map", "Map"], ["read", "Read"]].map(([view, label]) => h("a", { href: link(view, { dataset: one.dataset }), "aria-label": `${label} ${one.dataset}` }, label))
    : h("span.note", null, one.complete ? "no rows" : "incomplete"));
  fill(body,
    h("p.about", null, "Activations of ", h("strong", null, store.model), ` in ${store.store}. A row is one stored activation, and a hook is the place in the model where it was taken.`),
    h("h2", null, "Datasets"),
    store.datasets.length
      ? table(["Dataset", "Sequences", "Rows", "Kept", "Hooks", "Columns", "Size", "Open"], store.datasets.map((one) =>
        [h("strong", null, one.dataset), one.sequences, one.rows, KEPT[one.keep] ?? one.keep, one.hooks, columns(one), size(one.bytes), ways(one)]))
      : h("p", null, "The store has no datasets. Make one with `actstore extract`."),
    h("h2", null, "Vectors"), vectorTable(store), notes({ notes: store.notes.filter((note) => !note.startsWith("The store has no vectors")) }), commands(store));
}

function vectorTable({ vectors }) {
  if (!vectors.length) return h("p", null, "There are none yet. Select points on the map, or ", h("a", { href: link("vectors") }, "make one from a filter"), ".");
  const ways = (vector) => [["vectors", { vector }, "Tokens"], ["top", { by: `vector:${vector}` }, "Top examples"], ["steer", { vector }, "Steer"]]
    .map(([view, values, label]) => [h("a", { href: link(view, values), "aria-label": `${label}: ${vector}` }, label), " "]);
  return table(["Vector", "Made from", "Hooks", "Open"], vectors.map((one) => [h("strong", null, one.vector), one.origin, one.hooks, ways(one.vector)]));
}
