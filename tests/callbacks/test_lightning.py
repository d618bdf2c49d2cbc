import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchdrop as td
from tests import families
from torchdrop.callbacks import LightningCallback

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")
X = torch.linspace(-2, 2, 192).view(32, 6).mul(7).sin()
LOADER = DataLoader(TensorDataset(X, (X[:, 0] > 0).long(), X[:, 1]), batch_size=8)


class TwoHeads(L.LightningModule):
    def __init__(self, spec):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0))
        self.sign, self.size = nn.Linear(32, 2), nn.Linear(32, 1)
        self.handle = td.apply(self, spec)

    def my_loss(self, x, sign, size):
        features = self.trunk(x)
        logits = self.sign(features)
        loss = F.cross_entropy(logits, sign) + F.mse_loss(self.size(features)[:, 0], size)
        return td.Result(loss, logits=logits)

    def training_step(self, batch):
        return self.handle.loss(lambda: self.my_loss(*batch)).loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def fit(module, loader=LOADER, resume=None, **settings):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = L.Trainer(accelerator="cpu", callbacks=[LightningCallback()], **quiet | settings)
    trainer.fit(module, loader, ckpt_path=resume)
    return trainer


@pytest.mark.parametrize(
    "spec",
    [
        "moredrop:p=0.2",
        "moredrop:p=0.2,stop_gradient=true",
        "moredrop:p=0.2,single_pass=true",
        "rdrop:p=0.2",
        "fraternal:p=0.2",
        "eld:p=0.2",
        "worstcasedrop:p=0.2",
    ],
)
def test_two_heads_and_a_loss_of_their_own_train_under_each_objective(spec):
    module = TwoHeads(spec)
    before = module.eval().my_loss(*LOADER.dataset.tensors).loss
    trainer = fit(module.train(), max_epochs=8, accumulate_grad_batches=2)
    assert module.eval().my_loss(*LOADER.dataset.tensors).loss < before / 2
    assert module.trunk[1].num_batches_tracked == 32
    logged = {name: value.item() for name, value in trainer.callback_metrics.items()}
    for name, value in module.handle.metrics.items():
        assert logged[f"torchdrop/{name}"] == pytest.approx(value)
    assert logged.get("torchdrop/regularizer", logged.get("torchdrop/gap")) != 0


def test_progress_moves_and_a_checkpoint_restores_the_handle(tmp_path):
    spec = "moredrop:p=[0:0.5,1:0.1],single_pass=true"
    module, resumed = TwoHeads(spec), TwoHeads(spec)
    fit(module, max_epochs=2).save_checkpoint(tmp_path / "last.ckpt")
    assert module.handle.progress == 7 / 8
    fit(resumed, max_epochs=3, resume=tmp_path / "last.ckpt")
    assert resumed.handle.state_dict()["memory"]["step"] == 12


def test_a_resumed_run_draws_the_masks_of_an_unbroken_one(tmp_path):
    modules = []
    for _ in range(3):
        torch.manual_seed(0)
        modules.append(TwoHeads("moredrop:p=0.3"))
    unbroken, broken, resumed = modules
    torch.manual_seed(1)
    fit(unbroken, max_epochs=2)
    torch.manual_seed(1)
    fit(broken, max_epochs=1).save_checkpoint(tmp_path / "last.ckpt")
    torch.manual_seed(2)
    fit(resumed, max_epochs=2, resume=tmp_path / "last.ckpt")
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_a_pretrained_model_that_lightning_leaves_in_eval_mode_is_reported(tmp_path):
    class Classifier(L.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    built = families.build("bert")
    built.save_pretrained(tmp_path)
    model = type(built).from_pretrained(tmp_path)
    td.apply(model, td.UniDrop())
    with pytest.warns(td.TorchdropWarning, match="eval mode"):
        fit(Classifier(model), DataLoader([families.batch("bert")], batch_size=None), max_epochs=1)
