// What the menus offer: only what works together, going by the store's overview.
const membersOf = (store, union) => (union ?? "").split("+").flatMap((name) => store.datasets.filter((one) => one.dataset === name));
const withRows = (store) => store.datasets.filter((one) => one.complete && one.keep !== "stats" && one.hook_names.length);
const namesOf = (datasets) => datasets.map((one) => one.dataset);
const vectorNamed = (store, name) => store.vectors.find((one) => one.vector === name);

const layerName = (hook) => hook.replace(/^blocks\.(\d+)\.(?:hook_)?(.*)/, "$2 $1");
const layerOptions = (hooks) => hooks.map((hook) => [hook, layerName(hook)]);
const layerMenu = (hooks, value) => menu("Layer", "hook", layerOptions(hooks), value);

// The hook that was asked for or, if these lack it, the block's output in the middle.
function hookAmong(hooks, asked) {
  const outputs = hooks.filter((hook) => hook.endsWith("resid_post"));
  const likely = outputs.length ? outputs : hooks;
  return among(hooks, asked, likely[likely.length >> 1]);
}

// The hooks that all the datasets of a union have. If `places` are given, only those at one of them.
function hooksOf(store, union, places) {
  const [first, ...others] = membersOf(store, union);
  const lists = [...others.map((one) => Object.values(one.places)), ...(places ? [places] : [])];
  return first.hook_names.filter((hook) => lists.every((list) => list.includes(first.places[hook])));
}

// A menu of the datasets, and one of those that can join the chosen ones in a union.
function datasetMenus(store, value, offered = withRows(store)) {
  const members = membersOf(store, value);
  const canJoin = (one) => one.pooling === members[0].pooling && !members.includes(one) && hooksOf(store, `${value}+${one.dataset}`).length;
  const others = namesOf(offered.filter(canJoin));
  const first = menu("Dataset", "dataset", [...new Set([...namesOf(offered), value])], value);
  const together = menu("Together with", "together", [["", "nothing more"], ...others]);
  together.onchange = ({ target }) => {
    first.lastChild.append(new Option("", `${value}+${target.value}`, true, true));
    target.value = "";
  };
  return [first, others.length > 0 && together];
}

// The ways to make one row of each text, where the datasets have a row for each token.
function poolOptions(datasets) {
  const works = (pool) => datasets.every((one) => one.keep !== "stats" && [null, pool].includes(one.pooling)) && datasets.some((one) => !one.pooling);
  return [["", "stored rows"], ...[["mean", "each text's mean"], ["last", "each text's last token"]].filter(([pool]) => works(pool))];
}

// An SAE and a lens read single tokens.
const hasTokenRows = (store, dataset) => membersOf(store, dataset).every((one) => one.pooling !== "mean");
const saeHooks = (store, dataset) => (store.sae && hasTokenRows(store, dataset) ? hooksOf(store, dataset, [store.sae.place]) : []);

// The ways to score a dataset's rows. Each has its value in the URL, its label and the hooks at which it works, and
// `asked(index)` gives its part of a request. A way with a `number` takes an index.
function scoringsOf(store, dataset) {
  const ofVectors = store.vectors.map(({ vector, places }) => (
    { by: `vector:${vector}`, label: `the vector ${vector}`, hooks: hooksOf(store, dataset, places), asked: () => ({ vector }) }));
  const neuron = { by: "neuron", label: "one neuron", number: "Neuron", hooks: hooksOf(store, dataset), asked: (index) => ({ neuron: index }) };
  const feature = { by: "feature", label: "a feature", number: "Feature", hooks: saeHooks(store, dataset), asked: (index) => ({ neuron: index, is_feature: true }) };
  return [...ofVectors, feature, neuron].filter((one) => one.hooks.length);
}

const scoringAmong = (scorings, by) => scorings.find((one) => one.by === by) ?? scorings[0];

function scoringFields(label, scorings, chosen, index) {
  return [menu(label, "by", scorings.map((one) => [one.by, one.label]), chosen.by), chosen.number && number(chosen.number, "index", index)];
}

// The first dataset whose rows can be scored in this way, or else the first of all.
function datasetFor(store, by) {
  const names = namesOf(withRows(store));
  return names.find((name) => scoringsOf(store, name).some((one) => one.by === by)) ?? names[0];
}
