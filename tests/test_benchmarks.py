"""The command for a GPU works at a toy size on the CPU, and notices a wrong value. Nothing here is timed."""

import re

import pytest

from actstore.models.engines import gpt2_forward
from benchmarks import cuda

pytestmark = pytest.mark.slow

TOY = ["--device", "cpu", "--seconds", "0.002"]


def test_the_command_for_a_gpu_checks_values_and_races_both_engines(capsys):
    assert cuda.main([*TOY, "--shapes", "toy-gpt2", "toy-llama"]) == 0
    said = capsys.readouterr().out
    assert (said.count("| right |"), len(re.findall(r"block( \| [\d,.]+){3} \| \d+% \|", said))) == (18, 4)


def test_it_fails_if_a_value_is_wrong(capsys, monkeypatch):
    monkeypatch.setattr(gpt2_forward, "attention_scale", lambda config, layer: 30.0)
    assert cuda.main([*TOY, "--shapes", "toy-gpt2", "--minutes", "0"]) == 1
    assert re.search(r"exact: the mean row .* WRONG", capsys.readouterr().out)
