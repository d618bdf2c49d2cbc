import pytest
from hypothesis import given
from hypothesis import strategies as st

import torchdrop as td

rates = st.floats(0, 1, exclude_max=True)


@pytest.mark.parametrize(
    ("spec", "methods"),
    [
        ("unidrop+moredrop:p=0.3,alpha=1", [td.UniDrop(), td.MoReDrop(0.3, alpha=1)]),
        (" UniDrop + R-Drop : weight = 2 ", [td.UniDrop(), td.RDrop(weight=2)]),
        ("moredrop:stop_gradient=True", [td.MoReDrop(stop_gradient=True)]),
        ("tokendropout:protect=[1, 2],mode=zero", [td.TokenDropout(protect=[1, 2], mode="zero")]),
        ("dropout:p=1e-1,target='a+b,c/d'", [td.Dropout(0.1, target="a+b,c/d")]),
        ("layerdrop:exclude=[0,1.10,'x,y']", [td.LayerDrop(exclude=["0", "1.10", "x,y"])]),
        ("rdrop:weight=1e+1+dropout:p=1e-05", [td.RDrop(weight=10), td.Dropout(0.00001)]),
        ("dropout:p=[0:0.1,0.2:0]", [td.Dropout(td.Schedule({0: 0.1, 0.2: 0}))]),
    ],
)
def test_a_spec_gives_the_methods_it_names(spec, methods):
    assert td.parse(spec) == methods


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("unidorp", "Did you mean 'unidrop'"),
        ("moredrop:alfa=1", "Did you mean 'alpha'"),
        ("dropout", "needs p"),
        ("dropout:p=1", r"\[0, 1\)"),
        ("dropout:p=-0.1", r"\[0, 1\)"),
        ("dropout:p=nan", r"\[0, 1\)"),
        ("dropout:p=high", r"\[0, 1\)"),
        ("dropout:0.1", "name=value"),
        ("dropout:p=0.1,p=0.2", "twice"),
        ("dropout:p=0.1/0.2", "one value"),
        ("dropout:p=0.1,target='a'/'b'", "one value"),
        ("dropout:p=[0:0.1,0.2]", "no schedule"),
        ("dropout:p=[0:0.1", "unmatched bracket"),
        ("moredrop:alpha=-1", "0 or more"),
        ("moredrop:stop_gradient=maybe", "True or False"),
        ("rdrop:weight=-1", "0 or more"),
        ("tokendropout:mode=mask", "'auto' or 'remove' or 'zero'"),
        ("unidrop:keep=2", "from 0 to 1"),
        ("unidrop+", "lacks the name"),
        ("", "lacks the name"),
    ],
)
def test_a_bad_spec_says_what_is_wrong(spec, message):
    with pytest.raises(td.TorchdropError, match=message):
        td.parse(spec)


@given(rates, rates)
def test_any_rate_survives_the_trip_through_text(first, second):
    spec = f"layerdrop:p={first!r}+rdrop:p={second!r}"
    assert td.parse(spec) == [td.LayerDrop(first), td.RDrop(second)]


@given(st.lists(st.sampled_from([*"+:,=[]'/ ", "dropout", "p", "target", "0.1", "none"])))
def test_any_text_parses_or_raises_our_error(pieces):
    for prefix in ("", "dropout:p="):
        try:
            methods = td.parse(prefix + "".join(pieces))
        except td.TorchdropError:
            continue
        assert all(isinstance(method, td.Noise | td.Objective) for method in methods)


def test_arguments_after_the_first_are_keyword_only():
    for method in (td.UniDrop, td.MoReDrop, td.MoReDropL, td.RDrop, td.TokenDropout):
        with pytest.raises(TypeError):
            method(0.1, 0.1)


def test_a_users_method_comes_before_a_built_in_one_of_its_name(monkeypatch):
    monkeypatch.setattr("torchdrop.spec._users_methods", lambda: {"mixout": td.Cutout})
    assert td.parse("mixout+dropout:p=0.1") == [td.Cutout(), td.Dropout(0.1)]
