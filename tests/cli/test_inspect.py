import pytest
import transformers as hf

from tests.tasks import tiny
from torchdrop.cli import main


@pytest.mark.parametrize(
    ("name", "loaded_as"),
    [
        ("bert", "BertForSequenceClassification"),
        ("gpt2", "GPT2LMHeadModel"),
        ("t5", "T5ForConditionalGeneration"),
        ("timm", "TimmWrapperForImageClassification"),
        ("scratch/transformer", "PegasusForConditionalGeneration"),
        ("scratch/resnet18-quarter", "CifarResNetForImageClassification"),
    ],
)
def test_each_kind_of_model_is_shown_with_its_own_head(
    tmp_path, monkeypatch, capsys, name, loaded_as
):
    monkeypatch.chdir(tmp_path)
    tiny.save_text_model("bert")
    tiny.save_t5("t5")
    tiny.save_image_model("timm", "timm")
    config = hf.GPT2Config(
        vocab_size=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    hf.GPT2LMHeadModel(config).save_pretrained("gpt2")
    assert main(["inspect", "--model", name, "--method", "layerdrop"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith(loaded_as)
    assert "Sites of layerdrop" in printed


def test_a_misspelt_method_is_refused_before_the_model_is_looked_for(capsys):
    assert main(["inspect", "--model", "./nowhere", "--method", "unidorp"]) == 2
    assert "unidrop" in capsys.readouterr().err
