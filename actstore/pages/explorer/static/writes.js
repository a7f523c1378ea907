// Changes to the store. One runs at a time. Once sent it cannot be cancelled, so the page always learns how it ended.
let isWriting = false;

// Runs the steps of a change, unless another is under way, as after a double click.
async function exclusively(steps) {
  if (isWriting) return;
  isWriting = true;
  tray.notice.ariaBusy = "true";
  try {
    await steps();
  } finally {
    isWriting = false;
    tray.notice.ariaBusy = "false";
  }
}

// The reading that comes before a write.
const prepare = (view, values, label) => ask(view, values, label, "Cancelled. Nothing was saved.");

// It gives nothing if the write fails.
async function write(view, values) {
  fill(tray.notice);
  try {
    return await working("Saving", null, async (onprogress) => {
      const answer = await request(view, values, { onprogress });
      overview = await request("overview", {}).catch(() => overview);
      return answer;
    });
  } catch (error) {
    const outcome = error.isLost ? "It is not known whether this was saved: look in the Overview. " : "";
    say(tray.notice, "error", outcome + error.message, commands(error, "The command that failed", true));
  }
}

const sayDone = (answer, ...content) => say(tray.notice, "done", content, commands(answer, undefined, true));

// Asks before something is replaced or removed. It gives the label of the button that was pressed, or nothing.
function confirmed(sentences, ...choices) {
  return new Promise((resolve) => {
    // The second half of a double click must not answer a question that has only just appeared.
    const choice = (label) => button(label, ({ detail }) => detail < 2 && dialog.close(label));
    const dialog = h("dialog", { "aria-label": "Confirm" }, sentences.filter(Boolean).map((sentence) => h("p", null, sentence)),
      h("div.fields", null, choices.map(choice), button("Cancel", ({ detail }) => detail < 2 && dialog.close(), { autofocus: true })));
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue);
    };
    document.body.append(dialog);
    dialog.showModal();
  });
}

// A button that asks, writes, says so, and shows the view anew.
function removalButton(label, subject, question, view, values, done) {
  const remove = async () => {
    const answer = (await confirmed([question], label)) && (await write(view, values));
    if (!answer) return;
    sayDone(answer, done);
    await go(current().name, current().values.vector === subject ? {} : current().values);
  };
  return button(label, () => exclusively(remove), { class: "link", "aria-label": `${label} ${subject}` });
}
