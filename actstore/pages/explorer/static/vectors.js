// Making a vector, reading it through its nearest tokens, and steering with it.
let made; // the answer that made the vector which is shown next

const vectorOf = (store, values) => store.vectors.find((one) => one.vector === values.vector) ?? store.vectors[0];
const vectorMenu = (store, value) => menu("Vector", "vector", store.vectors.map((one) => one.vector), value);

async function vectorsView({ store, values, controls, status, body }) {
  const making = [h("h2", null, "Make a vector"), vectorForm(store, values)];
  if (values.dataset || !store.vectors.length) return fill(body, making);

  const { hook_names: hooks, origin, vector: first } = vectorOf(store, values), { vector = first, cosine } = values, hook = hookAmong(hooks, values.hook);
  const result = h("div"), news = made;
  made = null;
  fill(controls, news && [h("p.done", { role: "status" }, news.notes), commands(news)],
    form([vectorMenu(store, vector), layerMenu(hooks, hook), tick("Cosine", "cosine", cosine)], "Show", (chosen) => go("vectors", chosen)));
  fill(body, result, making);
  const tokens = await ask("tokens", { vector, hook, cosine }, status, "Reading the embeddings");
  if (!tokens) return;
  const end = (title, pairs) => h("div", null, h("h3", null, title), pairs.map(([token, score]) => h("span.token", { title: score.toPrecision(4) }, token)));
  fill(result, h("p.note", null, `${vector} = ${origin}`),
    h("div.two", null, end("Tokens that point most along it", tokens.highest), end("Tokens that point most against it", tokens.lowest)),
    h("p.note", null, "By their input embeddings. ␣ is a space, and \\xe5 is one byte of a character."),
    h("nav", null, h("a", { href: link("top", { by: `vector:${vector}`, hook }) }, "See its top examples"), h("a", { href: link("steer", { vector, hook }) }, "Steer with it")),
    notes(tokens), commands(tokens));
}

function vectorForm(store, values) {
  const names = namesOf(store.datasets.filter((one) => one.complete)), status = h("div");
  const make = async (chosen) => {
    if (!(made = await ask("vector", chosen, status, "Making the vector"))) return;
    await refreshStore();
    go("vectors", { vector: chosen.name, hook: values.hook });
  };
  const METHODS = [["mean", "difference of means"], ["whitened", "whitened difference"], ["pca", "first principal component"]];
  return [h("p.about", null, "A vector is made at every stored layer, from rows that have a feature and a baseline that lacks it."), form([
    menu("Rows with the feature", "dataset", names, values.dataset), filter(values.where, "where", "Their filter (SQL)"),
    menu("Baseline", "baseline", [["", "none"], ...names], values.baseline), filter(values.baseline_where, "baseline_where", "Its filter (SQL)"),
    menu("Use", "pool", [["", "stored rows"], ["mean", "each text's mean"], ["last", "each text's last token"]], values.pool), menu("Method", "method", METHODS),
    words("Name", "name", values.name, { required: true }), tick("Replace a vector of that name (--overwrite)", "overwrite"),
  ], "Make vector", make, false), status];
}

async function steerView({ store, values, controls, status, body }) {
  if (!store.vectors.length) return fill(body, vectorTable(store));
  const { hook_names: hooks, vector: first } = vectorOf(store, values), hook = hookAmong(hooks, values.hook);
  const { vector = first, prompt, coefficient = "1", mode = "add", relative, max_new_tokens = "40", samples = "2", seed = "0" } = values;
  const settings = form([
    vectorMenu(store, vector), layerMenu(hooks, hook), menu("Mode", "mode", [["add", "add it"], ["ablate", "ablate it"]], mode),
    number("Coefficient", "coefficient", coefficient, { min: null, step: "any" }), tick("Relative to the rows' length", "relative", relative),
    number("New tokens", "max_new_tokens", max_new_tokens, { min: 1 }), number("Samples", "samples", samples, { min: 1 }), number("Seed", "seed", seed),
    words("Prompt", "prompt", prompt, { placeholder: "Yesterday I" }),
  ], "Generate", (chosen) => go("steer", chosen), false);
  settings.vector.onchange = () => fill(settings.hook, [...layerMenu(vectorOf(store, { vector: settings.vector.value }).hook_names,
    hookAmong(vectorOf(store, { vector: settings.vector.value }).hook_names, settings.hook.value)).lastChild.children]);
  fill(controls, settings);
  if (!prompt) return fill(body, h("p.note", null, "Type a prompt, and press Generate."));
  const said = await ask("steer", { vector, prompt, hook, coefficient, mode, relative, max_new_tokens, samples, seed }, status, "Loading the model");
  if (!said) return;
  const side = (title, text) => h("p.said", { dir: "auto" }, h("span.note", null, title), h("b", null, prompt), text);
  fill(body, h("div.two", null, said.pairs.map(({ plain, steered }) => [side("Unsteered", plain), side("Steered", steered)])), notes(said), commands(said));
}
