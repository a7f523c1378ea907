"""Holds actstore against a tiny checkpoint of any family of transformers. The oracle is plain hooks on every module.

`python -m tests.models.every_family` examines them all and prints the counts. Name families to examine only those.
"""

import contextlib
import re
import sys
import tempfile
import traceback
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch
import transformers

import actstore as ax
from actstore.errors import UsageError
from tests.models.checkpoints import sequences_of
from tests.models.shrinking import CONTEXT, FAMILIES, save_shrunk

SITES = ("resid_pre", "attn.z", "attn_out", "resid_mid", "mlp.post", "mlp_out", "resid_post")
LENS_HOOK = "hook_embed"
SEQUENCES = sequences_of(CONTEXT - 2, 22, 1, 9, 9)
PROMPTS = ["fjEhive", "lm"]
NEW_TOKENS = 4
CAUSES = re.compile(
    "has no hook|is an encoder|cannot find the residual stream|sees the tokens after it|The head of|"
    "TransformerLens, (which cannot run|whose run of|which does not give)"
)


def is_close(ours, theirs):
    if ours.shape != theirs.shape:
        return False
    lengths = np.linalg.norm(theirs, axis=1)
    return bool((np.linalg.norm(ours - theirs, axis=1) <= 5e-4 * np.maximum(lengths, np.median(lengths))).all())


def is_multiple(ours, theirs):
    """Some families multiply a branch, or a block's output, by a constant."""
    if ours.shape != theirs.shape or not theirs.any():
        return False
    return is_close(ours, theirs * (ours * theirs).sum() / (theirs * theirs).sum())


def first_tensor(*values):
    return next((leaf for leaf in torch.utils._pytree.tree_leaves(values) if torch.is_tensor(leaf)), None)


def _of_first_calls(seen):
    """For each module that has a row for each token, those of its first call in each pass."""
    firsts = {part: some[:: max(len(some) // len(SEQUENCES), 1)] for part, some in seen.items()}
    return {
        part: np.vstack(some)
        for part, some in firsts.items()
        if list(map(len, some)) == list(map(len, SEQUENCES)) and len({rows.shape[1] for rows in some}) == 1
    }


class Oracle:
    """What passes in and out of every module of the unchanged model, for each sequence alone, laid end to end."""

    def __init__(self, model):
        self.model = model
        inputs, outputs, losses, all_logits = defaultdict(list), defaultdict(list), [], []

        def keep(where, *values):
            if (tensor := first_tensor(*values)) is not None and tensor.ndim > 1 and tensor.is_floating_point():
                where.append(tensor.reshape(-1, tensor.shape[-1]).double().numpy())

        with torch.no_grad(), contextlib.ExitStack() as handles:
            for part in model.modules():

                def before(part, args, kwargs):
                    keep(inputs[part], args, kwargs.get("hidden_states"), kwargs)

                handles.enter_context(part.register_forward_pre_hook(before, with_kwargs=True))
                handles.enter_context(part.register_forward_hook(lambda part, _, output: keep(outputs[part], output)))
            for ids in SEQUENCES:
                logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
                losses += [0, *-logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].numpy()]
                all_logits.append(logits.numpy())
        self.losses, self.logits = np.array(losses), np.vstack(all_logits)
        self.inputs, self.outputs = _of_first_calls(inputs), _of_first_calls(outputs)
        lists = [part for part in model.modules() if isinstance(part, torch.nn.ModuleList) and len(part) > 1]
        self.blocks = next(some for some in lists if some[0] in self.outputs)

    def check(self, layer, ours):
        """Assert that the rows of each of a block's sites are what docs/models.md says."""
        block = self.blocks[layer]
        before, after = self.inputs[block], self.outputs[block]
        parts = [part for part in block.modules() if part in self.inputs and part in self.outputs]
        inner = [found[part] for found in (self.inputs, self.outputs) for part in block.modules() if part in found]
        streams = [rows for rows in inner if rows.shape == before.shape]

        def is_stream(rows):
            return is_multiple(rows, after) or any(is_close(rows, other) for other in streams)

        def is_added(rows, other_branch):
            """To the stream as some module saw it, alone or side by side with the other branch."""
            sums = [rows] if other_branch is None else [rows, rows + other_branch]
            return any(is_stream(stream + total) for total in sums for stream in streams)

        def leads_to(rows, branch):
            """Whether a matrix, and at most one module after it, make the branch's output from these rows."""
            matrices = (part for part in parts if getattr(part, "weight", torch.zeros(0)).ndim == 2)
            results = [self.outputs[part] for part in matrices if is_close(rows, self.inputs[part])]
            results += [self.outputs[part] for part in parts for some in results if is_close(some, self.inputs[part])]
            return any(branch not in ours or is_multiple(ours[branch], some) for some in results)

        truths = {
            "resid_pre": lambda rows: is_close(rows, before),
            "resid_post": lambda rows: is_close(rows, after),
            "resid_mid": lambda rows: is_stream(rows) and is_close(rows, before + ours.get("attn_out", rows - before)),
            "attn_out": lambda rows: is_added(rows, ours.get("mlp_out")),
            "mlp_out": lambda rows: is_added(rows, ours.get("attn_out")),
            "attn.z": lambda rows: leads_to(rows, "attn_out"),
            "mlp.post": lambda rows: leads_to(rows, "mlp_out"),
        }
        wrong = [site for site, rows in ours.items() if not truths[site](rows)]
        assert not wrong, f"{wrong} in block {layer}"

    @contextlib.contextmanager
    def adding(self, direction):
        """Add to block 1's output."""

        def add(block, inputs, output):
            first_tensor(output).add_(torch.tensor(direction))

        with torch.no_grad(), self.blocks[1].register_forward_hook(add):
            yield

    def greedy(self, ids):
        """The new tokens, up to the end token."""
        new = []
        while len(new) < NEW_TOKENS:
            new.append(int(self.model(input_ids=torch.tensor([ids + new]), use_cache=False).logits[0, -1].argmax()))
        return new[: new.index(2)] if 2 in new else new


class Examination:
    def __init__(self, folder):
        self.folder = folder
        self.refusals = {}
        self._stores = 0

    @contextlib.contextmanager
    def unless_refused(self, what):
        try:
            yield
        except UsageError as error:
            if not CAUSES.search(str(error)):
                raise
            self.refusals[what] = str(error)

    def extract(self, what, **options):
        """Return a new dataset, or None if it was refused, in which case nothing was written."""
        self._stores += 1
        store = self.folder / f"store{self._stores}"
        with self.unless_refused(what):
            how = {"model": self.folder / "model", "no_bos": True, "dtype": "float32"}
            ax.extract_activations(store, SEQUENCES, name="a", **how, **options)
            return ax.open_store(store)["a"]
        assert not store.exists()
        return None


def rows_by_place(dataset, sites):
    """Each site's rows by layer, under whichever name they are stored."""
    found = defaultdict(dict)
    for site in sites:
        for hook in dataset.select(hooks=site).hooks:
            found[int(hook.split(".")[1])][site] = dataset.select(hooks=hook).to_numpy().astype(float)
    return found


def examine(kind, group, folder):
    """Return why each thing was refused, or None if the family cannot be shrunk. What is not refused is right."""
    if (model := save_shrunk(folder / "model", kind, group)) is None:
        return None
    examination = Examination(folder)
    alone = {site: dataset for site in SITES if (dataset := examination.extract(site, hooks=site)) is not None}
    with_loss = examination.extract("loss", hooks="resid_post", loss=True)
    if not alone:
        return examination.refusals
    oracle = Oracle(model)
    together = rows_by_place(examination.extract("together", hooks=list(alone)), alone)
    for layer, ours in together.items():
        oracle.check(layer, ours)
    others = [rows_by_place(dataset, [site]) for site, dataset in alone.items()]
    if (with_lens := examination.extract("lens", hooks=["resid_post", LENS_HOOK])) is not None:
        others.append(rows_by_place(with_lens, ["resid_post"]))
    if with_loss is not None:
        others.append(rows_by_place(with_loss, ["resid_post"]))
        np.testing.assert_allclose(with_loss.rows["loss"].fillna(0), oracle.losses, atol=2e-3)
    for found in others:
        places = ((layer, site) for layer, some in found.items() for site in some)
        assert [
            (layer, site) for layer, site in places if not is_close(found[layer][site], together[layer][site])
        ] == []

    with examination.unless_refused("logits"):
        last = alone["resid_post"].select(layers=max(together), through="logits")
        assert is_close(last.to_numpy(), oracle.logits), "logits"

    rows = together[1]["resid_post"]
    direction = (np.random.default_rng(0).normal(size=rows.shape[1]) * rows.std()).astype(np.float32)
    vector = ax.Vector({"blocks.1.hook_resid_post": direction}, ax.open_store(folder / "store1").model)
    steered = examination.extract("extract --steer", hooks="resid_post", steer=vector)
    with oracle.adding(direction):
        expected = Oracle(model)
    for layer, found in rows_by_place(steered, ["resid_post"]).items():
        assert is_close(found["resid_post"], expected.outputs[oracle.blocks[layer]]), f"steered, in block {layer}"
    with examination.unless_refused("steer"):
        _check_steer(oracle, vector, direction, folder / "model")
    return examination.refusals


def _check_steer(oracle, vector, direction, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    table = ax.steer(vector, PROMPTS, temperature=0, max_new_tokens=NEW_TOKENS, no_bos=True).table
    with oracle.adding(direction):
        expected = [oracle.greedy(tokenizer(text, add_special_tokens=False).input_ids) for text in PROMPTS]
    assert list(map(_letters, table["steered"])) == [_letters(tokenizer.decode(ids)) for ids in expected]


def _letters(text):
    return text.replace(" ", "")


def main(names):
    transformers.logging.set_verbosity_error()
    counts = {group: Counter() for group in FAMILIES}
    for group, kinds in FAMILIES.items():
        for kind in (kind for kind in kinds if not names or kind in names):
            with tempfile.TemporaryDirectory() as folder:
                try:
                    refusals = examine(kind, group, Path(folder))
                except Exception:
                    print(group, kind, "FAILED", traceback.format_exc(limit=-4), flush=True)
                    counts[group]["failed"] += 1
                    continue
            if refusals is not None:
                tried = [*SITES, "loss", *([] if "resid_post" in refusals else ["lens", "logits", "steer"])]
                counts[group].update(["shrunk", *(what for what in tried if what not in refusals)])
            counts[group]["known"] += 1
            causes = {what: CAUSES.search(message)[0] for what, message in (refusals or {}).items()}
            print(group, kind, "cannot be shrunk" if refusals is None else f"refuses {causes}", flush=True)
    for group, found in counts.items():
        print(group, dict(found))
    return int(any(found["failed"] for found in counts.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
