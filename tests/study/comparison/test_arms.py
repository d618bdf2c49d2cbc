from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import torchdrop as td
from torchdrop.study.comparison.arms import apply_line, expand, family, folder_name, gather


def test_a_sweep_is_every_combination():
    assert expand("dropblock:p=0.1/0.3 + moredrop:alpha=0.5/1") == [
        f"dropblock:p={p}+moredrop:alpha={alpha}" for p in (0.1, 0.3) for alpha in (0.5, 1)
    ]


def test_schedules_sweep_and_quoted_slashes_do_not():
    assert expand("dropout:p=[0:0.1,1:0]/0.2,target='a/b'") == [
        "dropout:p=[0:0.1,1:0],target='a/b'",
        "dropout:p=0.2,target='a/b'",
    ]


def test_arms_that_mean_the_same_count_once():
    specs = ["none", "moredrop:p=0.1,alpha=1", "MoReDrop:alpha=1.0,p=.1", "rdrop+unidrop"]
    assert gather([*specs, "unidrop+rdrop"]) == ["default", "none", specs[1], specs[3]]


def test_module_paths_that_look_like_numbers_stay_apart():
    arms = gather(["dropblock:target=layer4/layer4.0/layer4.1", "dropout:p=0.1,target=1/1.0"])
    assert [td.parse(arm)[0].target for arm in arms[2:]] == [
        *("layer4", "layer4.0", "layer4.1", "1", "1.0")
    ]


def test_numbers_with_an_exponent_stay_in_their_sweep():
    arms = gather(["rdrop:weight=1e-05/0.5/1e+1/1E2/10+unidrop"])[2:]
    assert list(map(family, arms)) == [
        ("rdrop:weight=*+unidrop", {"weight": weight}) for weight in (0.00001, 0.5, 10, 100)
    ]


def test_a_users_method_with_a_list_counts_once():
    @dataclass(frozen=True)
    class Banded(td.Noise):
        p: float = 0.1
        bands: list = field(default_factory=list)

    specs = ["banded:bands=[1,2]", "banded:bands=[1.0,2]", "banded:bands=[2,1]"]
    assert gather(specs)[2:] == [specs[0], specs[2]]
    assert apply_line(specs[0]) == 'td.apply(model, "banded:bands=[1,2]")'


def test_every_mistake_is_listed_at_once():
    with pytest.raises(td.TorchdropError, match=r"(?s)'unidrop'\?.*p is 1.5.*name=value"):
        gather(["unidorp", "dropout:p=0.1/1.5", "rdrop:p=0.1/"])


def test_a_huge_sweep_is_refused_before_it_is_listed():
    values = "/".join(str(i / 1000) for i in range(1000))
    with pytest.raises(td.TorchdropError, match="1,000,000,000 settings"):
        expand(f"unidrop:feature={values},structure={values},data={values}")


@pytest.mark.parametrize(
    ("spec", "name", "values"),
    [
        ("moredrop:alpha=1,p=0.3", "moredrop:p=*,alpha=*", {"p": 0.3, "alpha": 1}),
        ("cutout:p=.5+rdrop:p=0.1", "cutout:p=*+rdrop:p=*", {"cutout.p": 0.5, "rdrop.p": 0.1}),
        ("dropout:p=0.1,target=0", "dropout:p=*,target=0", {"p": 0.1}),
        ("Kim's model", "Kim's model", {}),
    ],
)
def test_a_family_is_a_spec_without_its_numbers(spec, name, values):
    assert family(spec) == (name, values)


@pytest.mark.parametrize(
    "spec",
    ["unidrop+moredrop:p=0.3,stop_gradient=true", "dropout:p=[0:0.1,0.2:0],target=[a,0]", "none"],
)
def test_the_line_to_paste_applies_the_arms_methods(spec):
    class Spy:
        def __getattr__(self, name):
            return (lambda _, *methods: list(methods)) if name == "apply" else getattr(td, name)

    assert eval(apply_line(spec), {"td": Spy(), "model": None}) in (td.parse(spec), [spec])


def test_there_is_no_line_for_the_untouched_model_or_a_free_name():
    assert apply_line("default") is apply_line("my best try") is None


@settings(derandomize=True, max_examples=100)
@given(st.text("aA.:=,/\\*[]0", min_size=1), st.text("aA.:=,/\\*[]0", min_size=1))
def test_different_arms_get_different_safe_folders(first, second):
    one, other = folder_name(f"m:{first}"), folder_name(f"m:{second}")
    assert (one.lower() == other.lower()) == (first == second)
    assert not set(one) & set(':/\\*"')
