"""An SAE in a job file is a folder beside the file if there is one, and otherwise a name."""

from actstore.jobs.needs import outside_inputs
from actstore.jobs.steps import read_job

JOB = """
store: acts
steps:
  - vector import: {name: listed, file: "gpt2-small-res-jb:blocks.8.hook_resid_pre", neuron: 3}
  - vector import: {name: own, file: sae, neuron: 3}
"""


def test_a_release_and_id_is_not_taken_for_a_path(tmp_path):
    (tmp_path / "sae").mkdir()
    (tmp_path / "job.yaml").write_text(JOB)
    job = read_job(tmp_path / "job.yaml", {}, None)
    listed, own = (step.values["file"] for step in job.steps)
    assert listed == "gpt2-small-res-jb:blocks.8.hook_resid_pre"
    assert own == str(tmp_path / "sae")
    assert [path for _, _, path in outside_inputs(job)] == [own]
