// Making a vector, and reading it through its nearest tokens.
const METHODS = [["mean", "difference of means"], ["whitened", "whitened difference"], ["pca", "first principal component"]];
const vectorMenu = (store, value) => menu("Vector", "vector", store.vectors.map((one) => one.vector), value);

function tokenEnds({ highest, lowest }, along, against) {
  const end = (title, pairs) => h("div", null, h("h3", null, title), pairs.map(([token, score]) => tokenChip(token, score)));
  return h("div.two", null, end(along, highest), end(against, lowest));
}

async function vectorsView({ store, values, controls, body }) {
  const making = store.datasets.some((one) => one.complete) && [h("h2", null, "Make a vector"), vectorForm(store, values)];
  fill(controls);
  if (values.dataset || !store.vectors.length) return fill(fresh(body), making || vectorTable(store));

  const chosen = vectorNamed(store, values.vector) ?? store.vectors[0];
  const { vector, origin, rows } = chosen, { cosine } = values;
  const hooks = store.has_model ? chosen.token_hooks : [], hook = hookAmong(hooks, values.hook);
  const result = h("div");
  fill(controls, form([vectorMenu(store, vector), hook && [layerMenu(hooks, hook), tick("Cosine", "cosine", cosine)]], "Show", (picked) => go("vectors", picked)));
  fill(fresh(body), h("p.note", null, `${vector} = ${origin}${rows && `, from ${rows} rows`}`), h("nav", null, waysFrom(store, chosen, hook)), result, making);
  if (!hook) return fill(result, h("p.note", null, store.has_model ? "It has no direction as wide as the embeddings, so no token lies near it." : NO_MODEL));
  const tokens = await ask("tokens", { vector, hook, cosine }, "Reading the embeddings");
  if (!tokens) return;
  fill(result, tokenEnds(tokens, "Tokens that point most along it", "Tokens that point most against it"),
    h("p.note", null, "By their input embeddings. ␣ is a space, and \\xe5 is one byte of a character."), notes(tokens), commands(tokens));
}

function vectorForm(store, values) {
  const names = namesOf(store.datasets.filter((one) => one.complete));
  const offered = (value) => [...new Set([...names, ...(value ? [value] : [])])];
  const counts = h("div.counts");
  const asked = () => {
    const { name, method, pool, ...rows } = valuesOf(element);
    return { name, method, pool, rows };
  };
  const element = form([
    h("div.fields.line", null, menu("Rows with the feature", "dataset", offered(values.dataset), values.dataset), filter(values.where, "where", "Their filter (SQL)")),
    h("div.fields.line", null, menu("Baseline", "baseline", [["", "none"], ...offered(values.baseline)], values.baseline), filter(values.baseline_where, "baseline_where", "Its filter (SQL)")),
    menu("Use", "pool", [], null), menu("Method", "method", METHODS), words("Name", "name", values.name, { required: true }),
  ], "Make vector", () => exclusively(() => makeVector(asked(), values.hook)), false);

  // A disabled field is not sent.
  let counting = new AbortController();
  const update = (pool, shouldCount = true) => {
    const [feature, baseline] = [element.elements.dataset, element.baseline].map((one) => membersOf(store, one.value));
    const lacksRows = (members) => !members.length || members.some((one) => one.keep === "stats");
    element.where.disabled = lacksRows(feature);
    element.baseline_where.disabled = lacksRows(baseline);
    element.baseline_where.placeholder = baseline.length ? "all rows" : "choose a baseline first";
    fill(element.pool, optionsOf(poolOptions([...feature, ...baseline]), pool));
    if (!shouldCount) return;
    counting.abort();
    counting = new AbortController();
    const { rows, pool: used } = asked();
    const sentence = (answer) => h("p.note", null, `It would be made from ${rowCounts(answer.counts, used)}.`);
    fillLater(counts, "count", { rows, pool: used }, sentence, AbortSignal.any([counting.signal, leaving.signal]));
  };
  element.onchange = ({ target }) => ["name", "method"].includes(target.name) || update(element.pool.value);
  update(values.pool, Boolean(values.dataset));
  return [h("p.about", null, "A vector is made at every stored layer, from rows that have a feature and a baseline that lacks it."), element, counts];
}

const rowCounts = (counts, pool) => counts.map((count) => counted(count, pool ? "text" : "row")).join(", against a baseline of ");

async function makeVector(asked, hook) {
  const trial = await prepare("try-vector", asked, "Reading the rows");
  if (!trial) return;
  const overwrite = trial.taken_by != null;
  if (overwrite && !(await confirmed([`The name ${asked.name} is taken by ${trial.taken_by}.`, "Replace that vector, or cancel and choose another name."], "Replace it"))) return;
  const made = await write("vector", { ...asked, overwrite });
  if (!made) return;
  sayDone(made, `Saved ${asked.name}, from ${rowCounts(made.counts, asked.pool)}.`);
  if (current().name === "vectors") await go("vectors", { vector: asked.name, hook });
}
