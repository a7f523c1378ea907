// Saving the map's selected points as a label, taking a label off them, and undoing either.
let lastColumn = "cluster";

function labelForm(store, asked, selected) {
  const members = membersOf(store, asked.dataset);
  const columns = asked.unit === "token" ? [] : members.flatMap((one) => one.columns);
  const save = (column, value) => exclusively(() => saveLabel(asked, selected(), column, value));
  const element = form([
    words("Label", "value", null, { required: true, placeholder: "such as dragons" }),
    words("In the column", "column", lastColumn, { required: true, list: "columns" }),
    h("datalist", { id: "columns" }, optionsOf([...new Set(columns)])),
  ], "Save label", ({ column, value }) => save(column, value), false);
  element.append(button("Take labels off", () => element.column.reportValidity() && save(element.column.value, null)));
  return element;
}

// Whether to go on, and whether other rows are to lose the label. Nothing is asked if nothing would be lost or mixed.
async function labelChoice({ column, replaced, others }, count, value, noun) {
  if (!replaced && !others) return {};
  const sentences = [
    replaced > 0 && `This ${value == null ? "removes" : "replaces"} ${counted(replaced, "value")} in the column ${column}.`,
    others > 0 && `${counted(others, `other ${noun}`)} already ${others === 1 ? "has" : "have"} the label ${value}.`,
  ];
  const alone = `Label only these ${count.toLocaleString("en")}`;
  const choices = others ? [`Add to them`, alone] : [value == null ? "Take them off" : "Replace them"];
  const choice = await confirmed(sentences, ...choices);
  return choice && { alone: choice === alone };
}

async function saveLabel({ dataset, where, unit, hook }, points, column, value) {
  const noun = unit === "token" ? "token" : "text";
  const labelling = { dataset, points, column, value };
  const effect = await prepare("label-effect", labelling, "Counting");
  const choice = effect && (await labelChoice(effect, points.length, value, noun));
  const saved = choice && (await write("label", { ...labelling, ...choice, where }));
  if (!saved) return;
  lastColumn = saved.column;

  const showColumn = () => current().name === "map" ? { ...current().values, color: `column:${saved.column}`, region: null, search: null, only: null } : current().values;
  const undo = async () => {
    const undone = await write("undo", saved.undo);
    if (!undone) return;
    sayDone(undone, `Undone: ${saved.column} is as it was.`);
    await render();
  };
  const vector = {
    name: value?.replace(/[^\w]+/g, "-").replace(/^-|-$/g, ""), hook, pool: unit !== "token" && unit,
    dataset, where: saved.labelled, baseline: dataset, baseline_where: saved.rest,
  };
  const outcome = value == null
    ? `Took ${counted(effect.replaced, "value")} off ${saved.column}.`
    : `Labelled ${counted(points.length, "point")}${effect.replaced ? `, over ${counted(effect.replaced, "earlier value")}` : ""}. `
      + `In all, ${saved.column} is ${value} for ${counted(saved.holders, noun)}.`;
  sayDone(saved, outcome, h("nav", null, button("Undo", () => exclusively(undo), { class: "link" }), value != null && linkTo("Make a vector from them", "vectors", vector)));
  await go(current().name, showColumn());
}
