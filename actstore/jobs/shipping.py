"""What `job submit` sends to a cluster, and where the job's paths lead once it is there."""

import glob
import os
import zipfile
from pathlib import Path

from pydantic import BaseModel

from actstore.commands import Role
from actstore.errors import ClusterError, UsageError, flag
from actstore.inputs import exists, local_files, unreadable
from actstore.jobs.needs import check_writers, outside_inputs
from actstore.jobs.steps import Job
from actstore.jobs.written import Written

MANIFEST = "job.json"
MOST_BYTES = 100 << 20  # of inputs. Ray keeps them in the head's memory


class Shipment(BaseModel):
    """A job, as its cluster gets it."""

    id: str
    job: Job
    folder_inode: int  # the same on every machine that shares the folder, and on few others
    shipped: list[str]  # the inputs that came along

    @property
    def outputs(self) -> dict[str, str]:
        """Each output that is relative to the file, with the key that it gets in the store if it cannot go there."""
        paths = [path for step in self.job.steps for _, path in step.paths("output") if path in self.job.relative]
        names = (Path(os.path.relpath(path, self.job.folder)).as_posix().replace("../", "up/") for path in paths)
        return {path: f"jobs/{self.id}/{name}" for path, name in zip(paths, names, strict=True)}

    @property
    def store(self) -> str | None:
        """The store that keeps the outputs."""
        return next((step.values["store"] for step in self.job.steps if "store" in step.values), None)

    def sees_folder(self) -> bool:
        """Whether the job file's folder is on this machine too."""
        folder = Path(self.job.folder)
        return exists(folder / self.job.name) and folder.stat().st_ino == self.folder_inode

    def unpacked(self, inputs: Path, outputs: Path | None) -> Job:
        """The job on the cluster, with the folder that it came in and, unless it sees the file's, one for outputs."""
        moved = {} if outputs is None else self.outputs
        if moved and self.store is None:
            raise ClusterError(
                f"The cluster does not see {self.job.folder}, and the job has no store to keep its outputs in. "
                "Give them absolute paths on the cluster."
            )
        written, shipped = Written(moved), set(self.shipped)

        def change(key: str, role: Role, path: str) -> str:
            if role == "input" and path in shipped:
                return mirrored(inputs / "inputs", path)
            if outputs is None or path not in self.job.relative:
                return path
            if role == "store":
                raise ClusterError(
                    f"the cluster does not see {self.job.folder}, so a store relative to it would be lost. "
                    f"Pass {flag('store', 's3://BUCKET/PREFIX')}, or an absolute path that all nodes share."
                )
            return mirrored(outputs, path) if written.is_named_by(path) else path

        steps = []
        for step in self.job.steps:
            with step.blamed():
                values = {key: value for key, value in step.values.items() if key not in ("workers", "address")}
                values |= {"address": "auto"} if "address" in step.command.options else {}
                steps.append(step.model_copy(update={"values": values}).with_paths(change))
        names = {mirrored(inputs / "inputs", path): self.job.relative.get(path, path) for path in shipped}
        return self.job.model_copy(update={"steps": steps, "address": "auto", "relative": self.job.relative | names})


def mirrored(folder: Path, path: str) -> str:
    """Whole paths are mirrored, so that files keep the names that tell them apart in the column `source`."""
    return f"{folder}{path}"


def pack(job: Job, id: str, archive: Path) -> tuple[Shipment, list[str]]:
    """Write a job and its small inputs to a zip file. Also returns the inputs that the cluster must have itself."""
    check_writers(job)
    files: dict[Path, int] = {}
    shipped, left, total = [], [], 0
    for step, key, path in outside_inputs(job):
        if "://" in path:
            continue  # the cluster reads it from the bucket, with credentials that this machine may lack
        if path not in job.relative and not exists(path) and not glob.glob(path, recursive=True):  # noqa: PTH207
            left.append(path)
            continue
        with step.blamed(key):
            sizes = {file: _size(file) for file in local_files(path) if file not in files}
        if total + sum(sizes.values()) > MOST_BYTES:
            left.append(path)
        else:
            files |= sizes
            total += sum(sizes.values())
            shipped.append(path)
    for name in (str(Path(job.folder, job.name)), *map(str, files)):
        if name != name.encode(errors="replace").decode():
            raise UsageError(f"{name!r} cannot be sent to a cluster, because its name is not in UTF-8. Rename it.")
    shipment = Shipment(id=id, job=job, folder_inode=Path(job.folder).stat().st_ino, shipped=shipped)
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as zipped:
        zipped.writestr(MANIFEST, shipment.model_dump_json())
        for file in files:
            zipped.write(file, f"inputs{file}")
    return shipment, left


def _size(file: Path) -> int:
    try:
        with file.open("rb") as content:
            return content.seek(0, os.SEEK_END)
    except OSError as error:
        raise unreadable(file, error) from None
