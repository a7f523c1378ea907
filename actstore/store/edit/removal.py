"""Removing a dataset, so that nothing of it returns even if the removal is stopped."""

from actstore.storage import Storage
from actstore.store.format.layout import DATASET_FOLDERS, dataset_key, removal_key


def remove_dataset(storage: Storage, name: str) -> None:
    """Deleting its record ends the dataset. A marker says until the last that the other files are to go too."""
    storage.write(removal_key(name), b"removing\n")
    storage.delete(dataset_key(name))
    for top in DATASET_FOLDERS:
        storage.delete(f"{top}/{name}/")
    storage.delete(removal_key(name))


def has_files(storage: Storage, name: str) -> bool:
    """Whether anything of a dataset is there, even without its record."""
    return any(storage.keys(f"{top}/{name}/") for top in DATASET_FOLDERS) or is_being_removed(storage, name)


def is_being_removed(storage: Storage, name: str) -> bool:
    return storage.read(removal_key(name)) is not None and storage.read(dataset_key(name)) is None


def finish_removal(storage: Storage, name: str) -> None:
    """A new dataset would take the files that a stopped removal left for its own."""
    if is_being_removed(storage, name):
        remove_dataset(storage, name)
