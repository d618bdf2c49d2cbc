import pytest
import torch
import transformers as hf

import torchdrop as td
from tests import families
from tests.loops.test_trainer import rows, trainer
from torchdrop.callbacks import TrainerCallback

DATA = rows(families.batch("bert", size=12))


def test_it_advances_schedules_and_its_metrics_reach_earlier_reporters(tmp_path):
    rates, reported = [], []

    class Reporter(hf.TrainerCallback):
        def on_step_begin(self, *_, **__):
            rates.append(handle.sites[0].rate)

        def on_log(self, *_, logs, **__):
            reported.append(dict(logs))

    model = families.build("bert")
    handle = td.apply(model, "moredrop:p=[0:0.4,1:0]")
    run = trainer(model, DATA, tmp_path, callbacks=[Reporter(), TrainerCallback()], max_steps=4)
    run.train()
    assert rates == pytest.approx([0.4, 0.3, 0.2, 0.1])
    for logs in (reported[3], run.state.log_history[3]):
        assert logs["torchdrop/gap"] == handle.metrics["gap"]
        assert logs["torchdrop/loss"] == pytest.approx(logs["loss"])


@pytest.mark.parametrize("restore", [False, True])
@pytest.mark.parametrize("objective", ["moredrop", "moredrop:single_pass=true,alpha=2"])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(objective, restore, tmp_path):
    def train(resume):
        model = families.build("bert")
        handle = td.apply(model, "unidrop:structure=[0:0.5,1:0.1]", objective)
        settings = {"max_steps": 12, "save_strategy": "steps", "save_steps": 7}
        settings["restore_callback_states_from_checkpoint"] = restore
        trainer(model, DATA, tmp_path, callbacks=[TrainerCallback()], **settings).train(resume)
        return model.state_dict(), handle.state_dict()

    (weights, state), (resumed, resumed_state) = train(None), train(str(tmp_path / "checkpoint-7"))
    torch.testing.assert_close(resumed, weights, rtol=0, atol=0)
    assert resumed_state == state
