import pytest

from actstore.cli.main import main


@pytest.mark.parametrize(
    "given", [["--minus", "base", "a"], ["--unlike", "web"], ["--along", "fantasy"], ["--through", "logits"]]
)
def test_a_second_dataset_or_vector_does_not_silently_replace_the_first(given, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["query", "acts", "stories", *given, *given])
    assert f"{given[0]} takes one value, but it was given 2 times" in capsys.readouterr().err
