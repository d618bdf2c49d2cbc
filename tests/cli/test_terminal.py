from torchdrop.cli.terminal import terminal


def test_facts_and_notes_show_markup_and_escape_sequences_as_text(capsys):
    with terminal() as reporter:
        reporter.fact("Data", "\x1b[2J[red]a")
        reporter.note("\x1b[2J[red]a")
    assert tuple(capsys.readouterr()) == ("Data      \\x1b[2J[red]a\n", "Note: \\x1b[2J[red]a\n")
