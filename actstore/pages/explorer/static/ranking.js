// The rows that score highest, or that are most like one token.

// `like` is DATASET/SEQUENCE/POSITION. It names a token itself, so it means the same whatever is ranked.
function likenessTo(store, dataset, like) {
  const [name, sequence, position] = like?.split("/") ?? [];
  const [source] = membersOf(store, name);
  const hooks = source ? hooksOf(store, dataset, Object.values(source.places)) : [];
  return hooks.length ? [{ by: "like", label: "likeness to the token", hooks, asked: () => ({ like: [name, sequence, position || null] }) }] : [];
}

async function topView({ store, values, controls, body }) {
  const dataset = values.dataset ?? datasetFor(store, values.by);
  const { index = "0", top = "20", where, sample, cosine, lowest, like, shading } = values;
  const scorings = [...scoringsOf(store, dataset), ...likenessTo(store, dataset, like)];
  const scoring = scoringAmong(scorings, values.by);
  const hook = hookAmong(scoring.hooks, values.hook);
  const pools = poolOptions(membersOf(store, dataset)), pool = among(pools, values.pool);
  const offered = withRows(store).filter((one) => scoring.by !== "like" || likenessTo(store, one.dataset, like).length);
  fill(controls, settings(`${dataset}, by ${scoring.label}`, form([
    datasetMenus(store, dataset, offered), layerMenu(scoring.hooks, hook), pools.length > 1 && menu("Rank", "pool", pools, pool),
    scoringFields("By", scorings, scoring, index), number("Show", "top", top, { min: 1, max: 1000 }),
    number("Of a sample of", "sample", sample, { min: 1, required: false, placeholder: "all" }),
    tick("Cosine", "cosine", cosine), tick("Lowest", "lowest", lowest), filter(where),
  ], "Find", (chosen) => go("top", { ...chosen, like, shading }))));
  const found = await ask("top", { dataset, hook, top, where, pool, sample, cosine, lowest, ...scoring.asked(index) }, "Ranking");
  if (!found) return;

  const shaded = found.like ? Object.fromEntries(new URLSearchParams(shading)) : { by: scoring.by, index: scoring.number && index, cosine };
  const href = ({ dataset, sequence, position }) => link("read", { ...shaded, dataset, sequence, position, hook });
  fill(fresh(body),
    found.like && h("div.source", null, h("p.note", null, "Compared with ", h("a", { href: href(found.like) }, originOf(found.like))), h("p", { dir: "auto" }, passage(found.like))),
    rankedList(found.passages, href), notes(found), commands(found));
}
