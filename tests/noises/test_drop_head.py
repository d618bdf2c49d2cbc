import pytest
import torch
import transformers as hf
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import torchdrop as td
from tests import families
from tests.helpers import assert_same, record_calls

hf.AttentionInterface.register("fused", sdpa_attention_forward)


@pytest.mark.parametrize("kernel", ["eager", "sdpa", "fused"])
def test_heads_are_dropped_by_example_and_scaled_by_heads_over_kept(kernel):
    model = families.build("vit", dropout=0, attention=kernel, num_attention_heads=4)
    calls = record_calls(model.vit.layers[0].attention.o_proj)
    batch = families.batch("vit", size=256)
    model(**batch)
    td.apply(model, td.DropHead(0.3))
    model(**batch)
    whole, dropped = (given.unflatten(-1, (4, -1)) for given, _ in calls)
    kept = dropped.ne(0).any(dim=(1, 3), keepdim=True)
    assert 1 - kept.float().mean() == pytest.approx(0.3, abs=0.05)
    assert len(torch.unique(kept, dim=0)) > 8
    assert_same(dropped, whole * kept * 4 / kept.sum(2, keepdim=True).clamp(min=1))
