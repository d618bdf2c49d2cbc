from pathlib import Path

from torchdrop.cli.summary import print_summary


def test_class_names_are_printed_as_text_in_aligned_columns(capsys):
    labels = ["[bold]red[/bold] :smile:", "\x1b[2J", "two\nlines"]
    scores = {"precision": 1.0, "recall": 0.5, "f1": 2 / 3, "rows": 1200}
    result = {
        "task": "classification",
        "modality": "text",
        "metric": "f1_macro",
        "metrics": {"accuracy": 0.5, "f1_macro": 0.25},
        "test_metrics": None,
        "other_evals": [],
        "settings": {"keep": "last"},
        "seconds": 1.0,
        "per_class": [{"label": label, **scores} for label in labels],
    }
    print_summary(result, Path("run"))
    lines = capsys.readouterr().out.splitlines()
    assert lines[1] == "Eval      f1_macro 0.2500, accuracy 0.5000"
    assert lines[-4:] == [
        "class                     precision  recall     f1  eval rows",
        "[bold]red[/bold] :smile:      1.000   0.500  0.667      1,200",
        "\\x1b[2J                       1.000   0.500  0.667      1,200",
        "two lines                     1.000   0.500  0.667      1,200",
    ]
