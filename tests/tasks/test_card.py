import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from markdown_it import MarkdownIt
from PIL import Image

from tests.tasks import tiny
from tests.tasks.test_probe import root  # noqa: F401
from torchdrop.tasks.common.card import write_card
from torchdrop.tasks.registry import load_corpus, task_of

RESULT = json.loads((Path(__file__).parents[1] / "released/format_1/text/result.json").read_text())
RUN_CARDS = """
import json, os, re, sys
sys.modules["torchdrop"] = None
answers = {}
for folder, inputs in json.load(sys.stdin).items():
    os.chdir(folder)
    card, names = open("model/README.md", encoding="utf-8").read(), {}
    exec(re.search("```python\\n(.*)```", card, re.S)[1], names)
    answers[folder] = names["predict"](inputs)
print(json.dumps(answers))
"""


def test_the_cards_code_predicts_without_torchdrop_what_predict_does(root, tmp_path):  # noqa: F811
    tiny.write_parallel(root / "numbers", 6)
    for i in range(12):
        (root / "deep" / "abc"[i % 3]).mkdir(parents=True, exist_ok=True)
        pixels = np.full((16, 16), 20_000 * (i % 3) + 900 * i, "uint16")
        Image.fromarray(pixels).save(root / "deep" / "abc"[i % 3] / f"{i}.png")
    kinds = [
        (root / "bert", "reviews.csv", "probe"),
        (root / "bert", "tagged.jsonl", "probe"),
        (root / "bert", "prices.csv", "probe"),
        (root / "bert", "pairs.csv", "random"),
        (root / "embedder", "pairs.csv", "probe"),
        (root / "timm", "colours", "probe"),
        ("scratch/resnet18-quarter", "colours", "random"),
        (root / "timm", "deep", "probe"),
        (tiny.save_t5(root / "t5"), "numbers", "random"),
    ]
    inputs, expected = {}, {}
    for number, (model, data, head) in enumerate(kinds):
        corpus = load_corpus(root / data, languages=("de", "en") if data == "numbers" else None)
        task_model = tiny.build_task(str(model), corpus, None, head=head, beams=1)
        train, run = corpus.splits["train"], tmp_path / str(number)
        if head == "probe":
            tiny.fit_probe(task_model, corpus)
        task_model.save(run / "model")
        write_card(run / "model", task_model, RESULT)
        settings, rows = task_model.resolved_settings(), train.inputs[::5]
        predictor = task_of(corpus).load_predictor(str(run / "model"), settings, False)
        expected[str(run)] = [found.prediction for found in predictor.predict(rows, None)]
        inputs[str(run)] = [row if len(row) == 2 else str(row[0]) for row in rows]
    printed = subprocess.check_output(
        [sys.executable, "-c", RUN_CARDS],
        input=json.dumps(inputs),
        text=True,
        env=os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")},
    )
    assert json.loads(printed) == {
        run: pytest.approx(answers) if isinstance(answers[0], float) else answers
        for run, answers in expected.items()
    }


def test_users_text_stays_text_and_no_local_path_shows(root, tmp_path):  # noqa: F811
    task_model = tiny.build_task(str(root / "bert"), load_corpus(root / "reviews.csv"), None)
    labels = ["<b>bold</b>", "`` [link](x) `", "two\n# lines", "*a|b*"]
    for model, base in ((str(root / "bert"), None), ("someone/bert", "someone/bert")):
        settings = RESULT["settings"] | {"model": model}
        write_card(tmp_path, task_model, RESULT | {"labels": labels, "settings": settings})
        _, metadata, body = (tmp_path / "README.md").read_text("utf-8").split("---\n", 2)
        assert yaml.safe_load(metadata).get("base_model") == base
        assert str(root) not in body
        assert "| Held-out rows | accuracy | 0.3333 |" in body
        spans = [span for block in MarkdownIt().parse(body) for span in block.children or ()]
        code = {span.content for span in spans if span.type == "code_inline"}
        assert {label.replace("\n", " ") for label in labels} <= code
