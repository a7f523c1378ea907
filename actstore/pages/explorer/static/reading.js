// A text with its tokens shaded, and the rows that score highest.
const defaultScore = (store, otherwise) => (store.vectors.length ? `vector:${store.vectors[0].vector}` : otherwise);
const shade = (share) => `rgba(${share < 0 ? "0, 114, 178" : "230, 120, 0"}, ${0.62 * Math.abs(share)})`;
const facts = (pairs) => h("dl", null, Object.entries(pairs).map(([name, value]) => value != null && [h("dt", null, name), h("dd", { dir: "auto" }, value)]));

async function readView({ store, values, controls, status, body }) {
  const dataset = values.dataset ?? withRows(store)[0].dataset, hooks = hooksOf(store, dataset), hook = hookAmong(hooks, values.hook);
  const { sequence = "0", by = defaultScore(store, "none"), index = "0", cosine } = values, settings = { dataset, sequence, hook, by, index, cosine };
  fill(controls, form([
    menu("Dataset", "dataset", namesOf(withRows(store)), dataset), number("Sequence", "sequence", sequence), layerMenu(hooks, hook),
    menu("Shade by", "by", [...scoreOptions(store), ["none", "nothing"]], by), by === "neuron" && number("Neuron", "index", index),
    by !== "none" && tick("Cosine", "cosine", cosine),
  ], "Read", (chosen) => go("read", chosen.dataset !== dataset ? { ...chosen, sequence: 0 } : { ...chosen, position: chosen.sequence === sequence && current().values.position })));
  const text = await ask("read", { dataset, sequence, hook, cosine, ...scoreValues(settings) }, status, "Reading");
  if (!text) return;

  const rows = text.pieces.filter((piece) => "row" in piece), details = h("div", { "aria-live": "polite" });
  const largest = rows.reduce((most, { score }) => Math.max(most, Math.abs(score ?? 0)), 0);
  let chosen;
  const choose = (row) => {
    if (!row) return;
    chosen?.element.removeAttribute("aria-current");
    (chosen = row).element.setAttribute("aria-current", "true");
    row.element.scrollIntoView({ block: "nearest" });
    history.replaceState(null, "", link("read", { ...settings, position: row.position }));
    fill(details, facts({ token: h("span.token", null, row.token), position: row.position, score: row.score?.toPrecision(4), ...row.columns }),
      h("a", { href: link("top", { dataset, hook, by: "like", index: row.row, cosine: true }) }, "Find its nearest neighbours"));
  };
  const spans = text.pieces.map((piece) => !("row" in piece) ? piece.text : (piece.element = h(piece.text ? "span.row" : "span.row.outside", {
    style: piece.score && `background: ${shade(piece.score / largest)}`, onclick: () => choose(piece),
    title: piece.score == null ? piece.token : `${piece.token}  ${piece.score.toPrecision(4)}`,
  }, piece.text ? piece.text.replaceAll("\n", "↵\n") : piece.is_in_text ? "·" : piece.token)));
  const onkeydown = (event) => {
    const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (step && !event.altKey) choose(rows[chosen ? rows.indexOf(chosen) + step : 0]);
  };
  const beside = (step, label) => +sequence + step >= 0 && +sequence + step < text.sequences && h("a", { href: link("read", { ...settings, sequence: +sequence + step }) }, label);
  fill(details, h("p.note", null, "Click a token, or press ← and → in the text, to see its score and find its neighbours."));
  fill(body, h("div.two.uneven", null,
    h("div", null, h("p.shaded", { tabindex: 0, dir: "auto", onkeydown }, spans), h("nav", { "aria-label": "Sequences" }, beside(-1, "← Previous text"), beside(1, "Next text →"))),
    h("aside", null, largest > 0 && [h("div.scale", null, h("div", { style: `background: linear-gradient(to right, ${shade(-1)}, ${shade(0)}, ${shade(1)})` }),
      distinct([-largest, 0, largest]).map((end) => h("span", null, end))), h("p.note", null, "The scale is this text's own. Position 0 is not scored.")],
    details, h("h3", null, "About this text"), facts(text.columns))),
  notes(text), commands(text));
  choose(rows.find((row) => String(row.position) === values.position));
}

async function topView({ store, values, controls, status, body }) {
  const dataset = values.dataset ?? withRows(store)[0].dataset, hooks = hooksOf(store, dataset), hook = hookAmong(hooks, values.hook);
  const { by = defaultScore(store, "neuron"), index = "0", top = "20", where, pool, sample, cosine, lowest } = values;
  fill(controls, form([
    datasetMenus(store, dataset), layerMenu(hooks, hook), menu("Rank", "pool", [["", "stored rows"], ["mean", "texts, by their means"], ["last", "texts, by last tokens"]], pool),
    menu("By", "by", [...scoreOptions(store), ["like", pool ? "likeness to a sequence" : "likeness to a row"]], by),
    !by.startsWith("vector:") && number(by === "neuron" ? "Neuron" : pool ? "Sequence" : "Row", "index", index),
    number("Show", "top", top, { min: 1 }), number("Of a sample of", "sample", sample, { min: 1, required: false, placeholder: "all" }),
    filter(where), tick("Cosine", "cosine", cosine), tick("Lowest", "lowest", lowest),
  ], "Find", (chosen) => go("top", chosen)));
  const found = await ask("top", { dataset, hook, top, where, pool, sample, cosine, lowest, ...scoreValues({ by, index }) }, status, "Ranking");
  if (!found) return;
  const href = ({ dataset, sequence, position }) => link("read", { dataset, sequence, position, hook, ...(by === "like" ? {} : { by, index, cosine }) });
  fill(body, h("ol.passages", null, found.passages.map((one) => h("li", null,
    h("strong.score", null, one.score.toPrecision(4)), " ", h("a.note", { href: href(one) }, originOf(one)), h("p", { dir: "auto" }, passage(one))))),
  notes(found), commands(found));
}
