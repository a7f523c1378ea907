from actstore.notes import note
from actstore.runtime.bars import progress


def test_a_note_does_not_draw_a_bar_that_is_not_due(capsys):
    with progress("Extracting", 10, "parts"):
        note("Hello.")
    assert capsys.readouterr().err == "Hello.\n"
