"""What a SeparationError says."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from support import QUASI_X, QUASI_Y, sample, separated

import jaxlogreg as jlr


def message(*data, **options):
    with pytest.raises(jlr.SeparationError) as caught:
        jlr.fit(*data, **options)
    return str(caught.value)


def test_it_leads_with_the_column_that_leaks():
    X, y = sample(d=12)
    X[:, 11] = 3 * y
    assert message(X, y).startswith(
        "Column 'x11' gives the outcome away: it is at most 0 in class 0, and at least 3 in class 1"
    )


@pytest.mark.parametrize(("level", "called"), [("a", "The reference level"), ("c", "Level")])
def test_it_leads_with_the_level_that_lacks_a_class(level, called):
    (X, y), site = sample(), np.array(list("abc") * 40)
    text = message(pd.DataFrame({"x": X[:, 0], "site": site}), np.where(site == level, 0, y))
    assert text.startswith(f"{called} '{level}' of 'site' has no row of class 1. The 2 classes")


def test_a_combination_blames_no_one_column():
    text = message(*separated("combination")[:2])
    assert text.startswith("Pass l2=1.0")
    assert "No column gives the outcome away by itself" in text
    assert "leave out" not in text


def test_many_whole_numbers_may_be_counts():
    X, _ = sample()
    text = message(X[:, :1], np.argsort(np.argsort(X[:, 0])) // 15)
    assert "Are the 8 classes really counts?" in text
    assert "firth" not in text


def test_firth_is_suggested_only_where_it_works():
    assert "firth=True" in message(QUASI_X, QUASI_Y)
    assert "firth" not in message(QUASI_X, QUASI_Y, sample_weight=np.full(7, 1.1))
    assert "firth" not in message(*separated("rare level")[:2], l2=[1, 1, 0])


def test_a_rare_column_names_the_only_class_that_has_it():
    assert "it is above 0 only in class 1." in message(QUASI_X, QUASI_Y)


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
def test_an_aliased_indicator_is_blamed_and_not_the_others(kind):
    with pytest.raises(jlr.SeparationError, match=r"^Column 'x2' gives") as caught:
        jlr.fit(kind(np.eye(3)[[0, 0, 1, 1, 2, 2]]), [0, 1, 0, 1, 1, 1])
    assert caught.value.columns == ("x2",)
