import copy
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import torchdrop as td
from tests import families
from tests.helpers import METHODS


def rows(batch):
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


def trainer(model, data, folder, cls=hf.Trainer, callbacks=None, **settings):
    defaults = {"max_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 1e-2}
    defaults |= {"save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "use_cpu": True}
    kind = hf.Seq2SeqTrainingArguments if cls is hf.Seq2SeqTrainer else hf.TrainingArguments
    args = kind(folder, **defaults | settings)
    return cls(model, args, train_dataset=data, callbacks=callbacks)


@cache
def losses_before_and_after(family, spec, folder):
    model, batch = families.build(family, dropout=0), families.batch(family, size=8)
    before = model.eval()(**batch).loss.item()
    if spec:
        td.apply(model, spec)
    trainer(model, rows(batch), folder, max_steps=10).train()
    return before, model.eval()(**batch).loss.item()


@pytest.mark.parametrize("spec", METHODS)
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_stock_trainer_trains_with_each_method(family, spec, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / "stock_trainer"
    before, after = losses_before_and_after(family, spec, folder)
    _, without = losses_before_and_after(family, None, folder)
    assert after < before
    assert abs(after - without) > 1e-5


@pytest.mark.parametrize("settings", [{"label_smoothing_factor": 0.1}, {}])
def test_a_loss_that_trainer_computes_itself_is_refused(settings, tmp_path):
    model = families.build("bert")
    td.apply(model, td.MoReDrop())
    run = trainer(model, rows(families.batch("bert")), tmp_path, **settings)
    if not settings:
        run.compute_loss_func = lambda output, labels, **_: F.cross_entropy(output.logits, labels)
    with pytest.raises(td.TorchdropError, match="loss_fn="):
        run.train()


@pytest.mark.parametrize(
    ("family", "loss_fn"),
    [("llama", None), ("vit", None), ("bert", partial(F.cross_entropy, label_smoothing=0.1))],
)
def test_accumulation_gives_the_update_of_the_whole_batch(family, loss_fn, tmp_path):
    model = families.build(family, dropout=0)
    td.apply(model, td.MoReDrop(p=0), loss_fn=loss_fn)
    halves, data = copy.deepcopy(model), rows(families.batch(family, size=8))
    sgd = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.1, "max_steps": 1}
    trainer(model, data, tmp_path, per_device_train_batch_size=8, **sgd).train()
    trainer(halves, data, tmp_path, gradient_accumulation_steps=2, **sgd).train()
    torch.testing.assert_close(halves.state_dict(), model.state_dict())
