"""Train a small TopK sparse autoencoder with SAELens, on one hook of a stored dataset.

    python examples/sparse_autoencoder.py STORE DATASET FOLDER --hook blocks.6.hook_resid_post

A tenth of the documents is held out. The SAE is saved in FOLDER, which `--through` takes.
"""

import argparse
import itertools

import torch
from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.saes.sae import SAEMetadata
from sae_lens.training.sae_trainer import SAETrainer

import actstore as ax

BATCH = 256

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store")
parser.add_argument("dataset")
parser.add_argument("folder")
parser.add_argument("--hook", required=True)
parser.add_argument("--features", type=int, default=512)
parser.add_argument("--active", type=int, default=8, help="features for each row")
parser.add_argument("--steps", type=int, default=600)
options = parser.parse_args()

rows = ax.open_store(options.store)[options.dataset].select(hooks=options.hook)
training = rows.select(where="document % 10 > 0")
epochs = (training.batches(BATCH, shuffle=True, epoch=epoch) for epoch in itertools.count())
batches = itertools.chain.from_iterable(epochs)
first = next(batches)

torch.manual_seed(0)
metadata = SAEMetadata(hook_name=options.hook)
sae = TopKTrainingSAE(TopKTrainingSAEConfig(first.shape[1], options.features, k=options.active, metadata=metadata))
sae.b_dec.data = first.mean(dim=0)
settings = SAETrainerConfig(options.steps * BATCH, BATCH, lr=2e-3, lr_end=2e-3, dead_feature_window=100)
SAETrainer(settings, sae, batches).fit().save_inference_model(options.folder)

held_out = ax.analyze.features(rows.select(where="document % 10 = 0", through=options.folder)).table
print(f"The SAE explains {held_out['explained_variance'][0]:.1%} of the held-out variance.")
print(f"To list its features: actstore analyze features {options.store} {options.dataset} --through {options.folder}")
