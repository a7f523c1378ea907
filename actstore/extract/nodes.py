"""A store's model on a worker's node, where its files may lie elsewhere than on the driver's."""

from actstore.errors import UsageError
from actstore.models import Model, find_model
from actstore.records import ModelRecord


def stores_model_here(name: str, identity: ModelRecord) -> Model:
    model = find_model(name, commit=identity.commit)
    if difference := identity.difference(model.record):
        raise UsageError(f"{name} here is not the store's model: {difference}. Put the same files on every node.")
    return model
