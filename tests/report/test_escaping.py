import re
import unicodedata
from html.parser import HTMLParser

import pytest
from hypothesis import example, given, seed, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tests.report.examples import AWKWARD, comparison
from torchdrop.report import as_text
from torchdrop.report.escaping import as_latex, plain
from torchdrop.report.page import page
from torchdrop.report.tables import latex_file, markdown_file

PIECES = [*"\\`*_[]<>|&~$#%^{}\"'!()-+. \n\x1b\x9ba1é模", "&lt;", "</style>", "<!--", "1. ", "---"]
TEXTS = st.lists(st.sampled_from(PIECES) | st.characters(), max_size=12).map("".join)


def with_text(text):
    made = comparison(
        ["none", "other"],
        seeds=2,
        metric=text,
        recommended="none",
        reason=text,
        apply=text or "x",
        notes=[text],
        about={text: text},
        settings={text: [text]},
        failures=[{"method": text, "seed": text, "error": text}],
        per_class=[{"label": text, "precision": 1, "recall": 1, "f1": 1, "rows": 1}],
    )
    made["seeds"][0] = text
    made["arms"][1].update(method=f"{text}x", advice=f"{text}x", verdict="unclear")
    return made


class Parsed(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        if tag != "wbr":
            self.tags.append((tag, attributes))

    def handle_data(self, data):
        self.text += data


def rendered(made):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    return Parsed(parser.render(markdown_file(made)))


@seed(0)
@settings(max_examples=150)
@given(TEXTS)
@example("---")
@example("a\\|b\\")
def test_any_text_stays_text_in_every_format(text):
    made, harmless = with_text(text), with_text("word")

    shown = Parsed(page(made, []))
    assert shown.tags == Parsed(page(harmless, [])).tags
    assert f"{plain(text)}x" in shown.text

    markdown = rendered(made)
    assert markdown.tags == rendered(harmless).tags
    assert f"\n{plain(text).lstrip()}x\n" in markdown.text

    printed = as_text(made).replace("\n", "")
    assert not {"Cc", "Cs"} & set(map(unicodedata.category, printed))

    ours = r"\\(text[a-z]+\{\}|texttt\{\\char34\}|ifdefined|Umathcode|else|fi|[#$%&_{}])"
    bare = re.sub(ours + r"|\$(\\[a-z]+|-)\$|\{[\[\]*]\}", "", as_latex(text))
    assert not set(bare) & set("\\#$%&_~^[]*<>|\n")
    assert bare.count("{") == bare.count("}")


def test_control_characters_are_spelled_out():
    assert plain("a\x1b[2J\nb\u202e\udcff") == r"a\x1b[2J b\u202e\udcff"


@pytest.mark.parametrize(
    ("text", "latex"),
    [
        ("[a] 5%", r"{[}a{]} 5\%"),
        ("--flag", "-{}-flag"),
        ("é", "é"),
        ("模", r"\ifdefined\Umathcode{模}\else{(U+6A21)}\fi{}"),
    ],
)
def test_latex_sets_what_was_typed(text, latex):
    assert as_latex(text) == latex


def test_latex_rows_keep_their_cells():
    body = latex_file(comparison(AWKWARD, measured=False)).split("\\midrule\n")[1]
    rows = body.split("\n\\bottomrule")[0].splitlines()
    assert [len(re.findall(r"(?<!\\)&", row)) for row in rows] == [4] * len(AWKWARD)
    assert not any(row.startswith(("[", "*")) for row in rows)
