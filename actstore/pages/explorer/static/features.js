// The features of a sparse autoencoder: a list that sorts, and one feature's examples and tokens beside it.
const FEATURE_HINT = "Click a feature to see its top examples and tokens, and to steer with it.";
const fillFeature = latestOnly();
let listedFeatures = {}; // the last list's request and answer, so that sorting does not compute it again

const percent = (share) => `${Number((100 * share).toPrecision(2))}%`;
const FEATURE_COLUMNS = {
  feature: { title: "Feature", of: (one) => one.feature },
  frequency: { title: "Active", of: (one) => one.frequency, shown: percent },
  lead: { title: "Over the other", of: (one) => one.frequency - one.against_frequency, shown: (share) => (share > 0 ? "+" : "") + percent(share) },
  largest: { title: "Largest", of: (one) => one.largest, shown: (value) => value.toPrecision(3) },
};

async function featuresView({ store, values, controls, body }) {
  const offered = namesOf(withRows(store)).filter((name) => saeHooks(store, name).length);
  const dataset = among(offered, values.dataset), against = among(["", ...offered], values.against);
  const { sample = "20000", where } = values;
  const asked = { dataset, against, sample, where };
  fill(controls, settings(dataset, form([
    menu("Dataset", "dataset", offered, dataset), menu("Compared with", "against", [["", "nothing"], ...offered], against),
    number("Rows to read", "sample", sample, { min: 1 }), filter(where),
  ], "List", (chosen) => go("features", chosen))));
  const key = link("features", asked);
  const list = listedFeatures.key === key && listedFeatures.store === store ? listedFeatures.list : await ask("features", asked, "Reading the features");
  if (!list) return;
  listedFeatures = { key, store, list };

  const columns = Object.keys(FEATURE_COLUMNS).filter((name) => against || name !== "lead");
  const state = { sort: among(columns, values.sort, against ? "lead" : "largest"), rising: Boolean(values.rising), feature: values.feature, count: +values.count || LISTED };
  const listing = h("div.features");
  const details = h("aside", { "aria-label": "The chosen feature" }, hint(FEATURE_HINT));
  const change = (changed, focused) => {
    remember("features", { ...asked, ...Object.assign(state, changed) });
    fill(listing, featureTable(list.features, columns, state, change));
    if (changed.feature != null) featureDetails(details, store, { dataset, sample, where, feature: changed.feature });
    if (focused) listing.querySelector(`[name="${focused}"]`).focus();
  };
  const summary = `${list.features.length.toLocaleString("en")} of ${counted(list.width, "feature")} are active in the ${counted(list.rows, "row")} that were read.`;
  fill(fresh(body), h("div.beside", null, h("div", null, h("p.note", null, summary), listing, commands(list)), details));
  change({ feature: state.feature });
}

// `change(state, focused)` changes the sorting, the chosen feature or the length, and names the button to focus then.
function featureTable(features, columns, { sort, rising, feature, count }, change) {
  const { of } = FEATURE_COLUMNS[sort];
  const sorted = features.toSorted((a, b) => (rising ? of(a) - of(b) : of(b) - of(a)));
  const heading = (name) => {
    const resort = () => change({ sort: name, rising: name === sort ? !rising : name === "feature" }, name);
    return h("th.number", { scope: "col", "aria-sort": name === sort && (rising ? "ascending" : "descending") }, button(FEATURE_COLUMNS[name].title, resort, { class: "link", name }));
  };
  const line = (one) => {
    const name = `feature-${one.feature}`;
    const cell = (column) => h("td.number", null, FEATURE_COLUMNS[column].shown?.(FEATURE_COLUMNS[column].of(one)) ?? button(`#${one.feature}`, null, { class: "link", name }));
    return h("tr", { onclick: () => change({ feature: one.feature }, name), "aria-current": String(one.feature) === String(feature) && "true" },
      columns.map(cell), h("td.example", { dir: "auto" }, passage(one.example)));
  };
  return [
    h("table", null, h("thead", null, h("tr", null, columns.map(heading), h("th.example", { scope: "col" }, "Top example"))), h("tbody", null, sorted.slice(0, count).map(line))),
    count < sorted.length && button("Show more", () => change({ count: count + LISTED }, `feature-${sorted[count].feature}`)),
  ];
}

function featureDetails(element, store, asked) {
  const { dataset, feature, where } = asked, shading = { by: "feature", index: feature };
  const href = ({ sequence, position }) => link("read", { dataset, sequence, position, ...shading });
  const steer = async (largest) => {
    const saved = await write("save-feature", { feature });
    if (!saved) return;
    sayDone(saved, `Saved the feature's direction as the vector ${saved.vector}. The coefficient is its largest value.`);
    await go("steer", { vector: saved.vector, coefficient: largest?.toPrecision(3) });
  };
  const content = (answer) => [
    h("nav", null, canSteer(store) && button("Steer with it", () => exclusively(() => steer(answer.examples[0]?.score)), { class: "link" }),
      linkTo("More examples", "top", { dataset, where, ...shading })),
    answer.tokens && tokenEnds(answer.tokens, "It promotes", "It suppresses"),
    h("h3", null, "Top examples"), answer.examples.length ? rankedList(answer.examples, href) : h("p.note", null, "It is active in none of the rows that were read."),
    commands(answer, undefined, true),
  ];
  const later = h("div");
  fill(element, h("nav", null, h("h3", null, `Feature ${feature}`), closeButton(element, FEATURE_HINT)), later);
  fillFeature(later, "feature", asked, content);
}
