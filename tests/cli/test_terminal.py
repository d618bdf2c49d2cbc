from types import SimpleNamespace

from torchdrop.cli.terminal import terminal


def test_facts_and_notes_show_markup_and_escape_sequences_as_text(capsys):
    with terminal() as reporter:
        reporter.fact("Data", "\x1b[2J[red]a")
        reporter.note("\x1b[2J[red]a")
    assert tuple(capsys.readouterr()) == ("Data      \\x1b[2J[red]a\n", "Note: \\x1b[2J[red]a\n")


def test_a_file_gets_a_plain_line_at_each_tenth_and_each_minute(capsys, monkeypatch):
    now = 0
    monkeypatch.setattr("torchdrop.cli.terminal.time", SimpleNamespace(monotonic=lambda: now))
    with terminal() as reporter:
        reporter.progress(0, 100)
        reporter.logged({"loss": 0.5})
        for step in range(1, 11):
            now += 10
            reporter.progress(step, 100)
    assert capsys.readouterr().err.splitlines() == [
        "Step 6/100  loss 0.500  0:01:00 elapsed, 0:15:40 left",
        "Step 10/100  loss 0.500  0:01:40 elapsed, 0:15:00 left",
    ]
