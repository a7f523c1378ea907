// A prompt continued with and without a vector.
const NO_MODEL = "These activations were imported without their model, and this needs it.";
const canSteer = (store) => store.has_model && !store.is_encoder;

async function steerView({ store, values, controls, body }) {
  if (!store.vectors.length) return fill(fresh(body), vectorTable(store));
  const { vector, hook_names: hooks } = vectorNamed(store, values.vector) ?? store.vectors[0];
  const hook = hookAmong(hooks, values.hook);
  const { prompt, coefficient = "1", mode = "add", relative, max_new_tokens = "40", samples = "2", seed = "0" } = values;
  const fields = form([
    vectorMenu(store, vector), layerMenu(hooks, hook), menu("Mode", "mode", [["add", "add it"], ["ablate", "ablate it"]], mode),
    number("Coefficient", "coefficient", coefficient, { min: null, step: "any" }), tick("Relative to the rows' length", "relative", relative),
    number("New tokens", "max_new_tokens", max_new_tokens, { min: 1 }), number("Samples", "samples", samples, { min: 1 }), number("Seed", "seed", seed),
    words("Prompt", "prompt", prompt, { placeholder: "Yesterday I", required: true }, ".wide"),
  ], "Generate", (chosen) => go("steer", chosen), false);
  fields.onchange = () => {
    const offered = vectorNamed(store, fields.vector.value);
    fill(fields.hook, optionsOf(layerOptions(offered.hook_names), hookAmong(offered.hook_names, fields.hook.value)));
    fields.relative.disabled = fields.mode.value !== "add" || !offered.rows;
  };
  fields.onchange();
  fill(controls, fields);
  if (!prompt) return fill(fresh(body), h("p.note", null, "Type a prompt, and press Generate."));

  const said = await ask("steer", { vector, prompt, hook, coefficient, mode, relative, max_new_tokens, samples, seed }, "Loading the model");
  if (!said) return;
  const side = (title, text) => h("div.said", null, h("span.note", null, title), h("p", { dir: "auto" }, h("b", null, prompt), text));
  fill(fresh(body), h("div.two", null, said.pairs.map(({ plain, steered }) => [side("Unsteered", plain), side("Steered", steered)])), notes(said), commands(said));
  reveal(body.querySelectorAll(".said")[1]);
}
