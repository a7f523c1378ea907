"""Train a small top-k sparse autoencoder on one hook of a stored dataset.

    python examples/sparse_autoencoder.py STORE DATASET --hook blocks.6.hook_resid_post

A tenth of the documents is held out. The feature that is most often active is saved as the vector `sae-feature`.
"""

import argparse

import torch

import actstore as ax

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store")
parser.add_argument("dataset")
parser.add_argument("--hook", required=True)
parser.add_argument("--features", type=int, default=2048)
parser.add_argument("--active", type=int, default=32, help="features for each row")
parser.add_argument("--epochs", type=int, default=5)
options = parser.parse_args()

store = ax.open_store(options.store)
rows = store[options.dataset].select(hooks=options.hook)
training, held_out = rows.select(where="document % 10 > 0"), rows.select(where="document % 10 = 0")
scaling = training.batches(256, normalize="center")
mean, scale = torch.as_tensor(scaling.means[options.hook]).float(), scaling.scales[options.hook]

torch.manual_seed(0)
encoder, decoder = torch.nn.Linear(len(mean), options.features), torch.nn.Linear(options.features, len(mean))
decoder.weight.data = encoder.weight.data.T.clone()
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=1e-3)


def encode(batch: torch.Tensor) -> torch.Tensor:
    scores = encoder(batch).relu()
    top = scores.topk(options.active)
    return torch.zeros_like(scores).scatter(1, top.indices, top.values)


for epoch in range(options.epochs):
    for batch in training.batches(256, shuffle=True, epoch=epoch, normalize="center"):
        optimizer.zero_grad()
        (decoder(encode(batch)) - batch).square().mean().backward()
        optimizer.step()

    error, total, uses = 0.0, 0.0, torch.zeros(options.features)
    with torch.no_grad():
        for raw in held_out.batches(4096):
            features = encode(batch := (raw - mean) * scale)  # scaled as the training rows were
            error += (decoder(features) - batch).square().sum().item()
            total += batch.square().sum().item()
            uses += (features > 0).sum(dim=0)
    print(f"Epoch {epoch}: {1 - error / total:.1%} of the held-out variance is explained.")

direction = decoder.weight[:, uses.argmax()].detach().numpy()
store.vectors.save("sae-feature", ax.Vector({options.hook: direction}, store.model), overwrite=True)
print(f"To read it: actstore query {options.store} {options.dataset} --along sae-feature --top 10")
