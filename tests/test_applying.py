import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchdrop as td
from tests import families
from tests.helpers import snapshot


def test_every_problem_is_listed_and_nothing_is_changed():
    model = families.mlp()
    before = snapshot(model)
    with pytest.raises(td.TorchdropError) as error:
        td.apply(model, td.Dropout(0.1), td.LayerDrop(), td.TokenDropout(), "moredorp", loss_fn=3)
    for expected in ("LayerDrop found no", "TokenDropout found no", "'moredrop'?", "loss_fn"):
        assert expected in str(error.value)
    assert snapshot(model) == before


def test_a_misfit_names_the_methods_that_fit():
    with pytest.raises(td.TorchdropError, match="found no token") as error:
        td.apply(families.build("resnet"), td.UniDrop())
    fitting = str(error.value).rpartition("fit this model:")[2]
    assert "moredropl" in fitting
    assert "unidrop" not in fitting


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ((), "No method"),
        ((td.UniDrop,), r"Call it: UniDrop\(\)"),
        ((0.1,), "is no method"),
        (("moredrop+rdrop",), "each define the loss"),
        (("none+unidrop",), "no other method"),
        (("unidrop+moredropl",), "Use MoReDrop"),
        (("unidrop+layerdrop",), "both set the rate"),
        (("dropout:p=0.1+moredrop:p=0.2",), "both set the rate"),
        ((td.Dropout(0.1, target="atention"),), "Did you mean 'attention'"),
        ((td.LayerDrop(exclude="nowhere"),), "matches no module"),
        ((td.LayerDrop(exclude="encoder"),), "within its target= and exclude="),
    ],
)
def test_bad_methods_are_refused(methods, message):
    with pytest.raises(td.TorchdropError, match=message):
        td.apply(families.build("bert"), *methods)


@pytest.mark.parametrize("spec", ["moredrop", "rdrop"])
def test_an_objective_with_no_noise_at_all_is_refused(spec):
    with pytest.raises(td.TorchdropError, match=r"nothing would drop.*p=0\.1"):
        td.apply(families.build("llama", dropout=0), spec)


def test_a_second_apply_is_refused_on_the_model_its_parts_and_its_copies():
    model = families.build("bert")
    handle = td.apply(model, td.UniDrop())
    twin = copy.deepcopy(model)
    for target in (model, model.bert, nn.Sequential(model), twin, twin.bert):
        with pytest.raises(td.TorchdropError, match="already applied"):
            td.apply(target, td.LayerDrop())
    handle.remove()
    assert td.apply(model, td.LayerDrop()).sites


def test_handle_of_finds_the_handle_through_wrappers():
    model = families.mlp(0.1)
    with pytest.raises(td.TorchdropError, match="has no handle"):
        td.handle_of(model)
    handle = td.apply(model, "rdrop", loss_fn=F.cross_entropy)
    assert td.handle_of(model) is td.handle_of(nn.Sequential(model)) is handle


def test_a_parsed_list_can_be_passed_whole():
    handle = td.apply(families.build("bert"), td.parse("layerdrop:p=0.3+moredrop"))
    assert [(s.method, s.kind, s.path, s.rate) for s in handle.sites] == [
        ("layerdrop", "layer", f"bert.encoder.layer.{index}", 0.3) for index in range(3)
    ]


@pytest.mark.parametrize("target", ["layer.1", ["layer.1"], "*.layer.1", r".*layer\.[1]"])
def test_a_pattern_is_a_suffix_a_glob_or_a_regular_expression(target):
    handle = td.apply(families.build("bert"), td.LayerDrop(target=target))
    assert [site.path for site in handle.sites] == ["bert.encoder.layer.1"]


def test_data_parallel_is_refused_with_a_pointer_to_a_launcher():
    model = families.build("bert")
    with pytest.raises(td.TorchdropError, match="accelerate launch"):
        td.apply(nn.DataParallel(model), td.UniDrop())
    td.apply(model, td.UniDrop())
    with pytest.raises(td.TorchdropError, match="accelerate launch"):
        model._replicate_for_data_parallel()(**families.batch("bert"))
    assert torch.isfinite(model(**families.batch("bert")).loss)


def test_printing_a_handle_shows_the_rates_in_force():
    handle = td.apply(families.build("bert"), "droppath:p=[0:0,1:0.4]+featuredropout:p=0.3")
    handle.progress, handle.strength = 0.5, 0.5
    lines = str(handle).splitlines()
    assert "  droppath: 6 branch site(s) at 0 to 0.1" in lines
    assert "  featuredropout: 9 qkv site(s) at 0.15" in lines
    assert lines[-2:] == ["  the model's own dropout: 0.1", "  progress 0.5, strength 0.5"]
    handle.remove()
    assert "site" not in str(handle)
