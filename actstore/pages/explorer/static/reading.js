// The view for reading: one text, shaded at one layer and at all, with the chosen token's details beside it.
const TOKEN_HINT = "Click a token, or press ← and → in the text, to see what the model holds there.";
const siteOf = (hook) => hook.replace(/\d+/, "*");

async function readView({ store, values, controls, body }) {
  const dataset = values.dataset ?? datasetFor(store, values.by);
  const scorings = [...scoringsOf(store, dataset), { by: "none", label: "nothing", hooks: hooksOf(store, dataset), asked: () => ({}) }];
  const scoring = scoringAmong(scorings, values.by);
  const { sequence = "0", index = "0", cosine } = values;
  const shading = { by: scoring.by, index: scoring.number && index, cosine };
  let hook = hookAmong(scoring.hooks, values.hook);

  const submit = (chosen) => {
    const isSameText = chosen.dataset === dataset && chosen.sequence === sequence;
    go("read", { ...chosen, sequence: chosen.dataset === dataset ? chosen.sequence : 0, position: isSameText && current().values.position });
  };
  const fields = form([
    menu("Dataset", "dataset", namesOf(withRows(store)), dataset), number("Sequence", "sequence", sequence), layerMenu(scoring.hooks, hook),
    scoringFields("Shade by", scorings, scoring, index), !["none", "feature"].includes(scoring.by) && tick("Cosine", "cosine", cosine),
  ], "Read", submit);
  fill(controls, settings(`${dataset} ${sequence}, shaded by ${scoring.label}`, fields));
  const hooks = scoring.hooks.filter((other) => siteOf(other) === siteOf(hook));
  const read = await ask("read", { dataset, sequence, hooks, cosine, ...scoring.asked(index) }, "Reading");
  if (!read) return;

  const scale = h("div");
  const details = h("aside", { "aria-label": "The chosen token" });
  const choose = (row, layer = hook, scrolls = false) => {
    if (layer !== hook || !scale.firstChild) {
      shaded.paint((fields.hook.value = hook = layer));
      fill(scale, scaleOf(read.layers[hook], dataset, scoring.by === "feature"));
    }
    const position = read.rows[row]?.position;
    remember("read", { dataset, sequence, hook, ...shading, position });
    if (!read.rows[row]) return;
    const element = shaded.mark(row);
    const neighbours = link("top", { dataset, hook, by: "like", like: `${dataset}/${sequence}/${position ?? ""}`, cosine: true, shading: new URLSearchParams(given(shading)) });
    const { text, rows } = shaded.pieceOf(row);
    tokenDetails(details, { store, dataset, sequence, hook, read, row, neighbours, shared: rows.length > 1 ? text : null });
    if (scrolls) reveal(element);
  };
  const shaded = new ShadedText(read, (row, layer) => choose(row, layer, !layer && document.activeElement === shaded.text));
  shaded.text.onkeydown = (event) => {
    const [right, down] = ARROWS[event.key] ?? [];
    if (right == null || event.altKey || (down && shaded.chosen == null)) return;
    event.preventDefault();
    const row = Math.min(Math.max((shaded.chosen ?? -right) + right, 0), read.rows.length - 1);
    choose(row, shaded.hooks[shaded.hooks.indexOf(hook) + down] ?? hook, true);
  };
  const beside = (step, label, name) => +sequence + step >= 0 && +sequence + step < read.sequences
    && button(label, () => go("read", { dataset, hook, ...shading, sequence: +sequence + step }), { class: "link", name });

  fill(details, hint(TOKEN_HINT));
  fill(fresh(body), h("div.beside", null,
    h("div", null, h("nav", { "aria-label": "Sequences" }, beside(-1, "← Previous text", "previous"), beside(1, "Next text →", "next")),
      shaded.text, shaded.grid, scale, h("h3", null, "About this text"), facts(read.columns), notes(read), commands(read)),
    details));
  choose(read.rows.findIndex(({ position }) => String(position) === values.position), hook, true);
}

function scaleOf(layer, dataset, isFeature) {
  if (!layer) return "";
  const { centre, reach } = layer, shares = isFeature ? [0, 0.5, 1] : [-1, 0, 1];
  const rule = isFeature ? "which ends at the feature's largest value in a sample" : "with the dataset's mean score in the middle";
  return [
    scaleBar(shares.map(shade), distinct(shares.map((share) => centre + share * reach))),
    h("p.note", null, `At each layer, all texts of ${dataset} share one scale, ${rule}. Position 0 and massive rows are not scored.`),
  ];
}

const [fillLens, fillStrongest] = [latestOnly(), latestOnly()];
let readouts = {}; // those of the last token, which do not depend on the layer

// The logit lens at each layer, and the SAE's strongest features, where the store allows them.
function readoutsOf(store, dataset, sequence, position) {
  const key = JSON.stringify([dataset, sequence, position]);
  if (readouts.key === key && !readouts.element.querySelector("[aria-busy=true], .error")) return readouts.element;
  const [strongest, lens] = [h("div.strongest"), h("div.lens")], row = { dataset, sequence, position };
  const stream = membersOf(store, dataset)[0].stream_hooks;
  const hooks = stream.filter((hook) => siteOf(hook) === siteOf(hookAmong(stream)));
  const hasLens = canSteer(store) && hasTokenRows(store, dataset) && hooks.length > 0;
  const hasSae = saeHooks(store, dataset).length > 0;
  readouts = { key, element: h("div", null, hasSae && [h("h3", null, "Its strongest features"), strongest], hasLens && [h("h3", null, "The next token, by the logit lens"), lens]) };

  const feature = ({ feature, value }) => h("li", null, linkTo(`#${feature}`, "features", { dataset, feature }), " ", h("span.note", null, value.toPrecision(3)));
  const showStrongest = (answer) => [answer.features.length ? h("ul", null, answer.features.map(feature)) : h("p.note", null, "None is active here."), commands(answer, undefined, true)];
  const layer = ([hook, tokens]) => [h("dt", null, layerName(hook)), h("dd", null, tokens.map(([token, logit]) => tokenChip(token, logit)))];
  const showLens = (answer) => [h("dl", null, Object.entries(answer.layers).map(layer)), commands(answer, undefined, true)];
  if (hasLens) lens.ariaBusy = "true";
  (async () => { // one after the other, so that one worker serves both
    if (hasSae) await fillStrongest(strongest, "strongest", row, showStrongest);
    if (hasLens && readouts.key === key) await fillLens(lens, "lens", { ...row, hooks }, showLens);
  })();
  return readouts.element;
}

function tokenDetails(element, { store, dataset, sequence, hook, read, row, neighbours, shared }) {
  const { token, position, columns } = read.rows[row];
  fill(element,
    h("nav", null, h("h3", null, tokenChip(token)), h("a", { href: neighbours }, "Find its nearest neighbours"), closeButton(element, TOKEN_HINT)),
    facts({ "part of": shared, position, score: read.layers[hook]?.scores[row]?.toPrecision(4), ...columns }), readoutsOf(store, dataset, sequence, position));
}
