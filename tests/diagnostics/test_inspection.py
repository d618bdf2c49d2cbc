import re

import torchdrop as td
from tests import families
from tests.helpers import snapshot


def test_it_shows_own_noise_sites_and_what_fits_and_changes_nothing():
    model = families.build("llama", dropout=0)
    before = snapshot(model)
    report = td.inspect(model, td.UniDrop(), "dropblock", "droppath:p=[0:0,1:0.2]")
    assert snapshot(model) == before
    assert repr(report) == str(report)
    assert re.search(r"dropout +model.layers.\*.self_attn.attention_dropout +3 +0\n", report)
    assert re.search(r"activation +model.layers.\*.mlp.down_proj +3 +0.1\n", report)
    assert "Schedule({0.0: 0.0, 1.0: 0.2})" in report
    assert "DropBlock found no convolutional feature map" in report
    fitting = report.rpartition("Methods that fit: ")[2].split(", ")
    assert {"unidrop", "moredrop:p=0.1", "moredropl"} <= set(fitting)
    assert "dropblock" not in fitting


def test_it_works_on_a_model_that_has_a_handle():
    model = families.build("bert")
    expected = td.inspect(model, "layerdrop")
    td.apply(model, td.UniDrop())
    assert td.inspect(model, "layerdrop") == expected
