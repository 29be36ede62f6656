"""Each registered family is consistent with its compiled loss, and no other package compares families."""

import re
from typing import get_args

import numpy as np
import pytest
from support import ROOT, assert_close

from collinea.families import FAMILIES
from collinea.options import FamilyName
from collinea.solvers.glm_losses import compute_loss_and_residuals

LIKELIHOOD_FAMILIES = [family for family in FAMILIES.values() if not family.is_gaussian]


def test_family_option_lists_registered_families():
    assert set(get_args(FamilyName)) == set(FAMILIES)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=str)
def test_family_link_inverts_inverse_link(rng, family):
    linear_predictor = rng.uniform(-4, 4, 100)
    assert_close(family.apply_link(family.apply_inverse_link(linear_predictor)), linear_predictor)


@pytest.mark.parametrize("family", LIKELIHOOD_FAMILIES, ids=str)
def test_compiled_loss_matches_family_deviance_and_variance(rng, family):
    linear_predictor, weight = rng.uniform(-4, 4, 100), rng.uniform(0.5, 2, 100)
    mean = family.apply_inverse_link(linear_predictor)
    y = family.draw_response(mean, rng, 1.0)
    assert not family.is_out_of_range(y).any()
    residuals, irls_weight = linear_predictor.copy(), np.empty(100)
    loss, _, _ = compute_loss_and_residuals(
        family.loss_code, residuals, y, family.compute_saturated_terms(y), weight, irls_weight
    )
    assert_close(2 * loss, weight @ family.compute_deviances(y, mean))
    assert_close(residuals, weight * (y - mean))
    assert_close(irls_weight, weight * family.compute_variance(mean))


def test_source_outside_families_package_compares_no_likelihood_family():
    names = "|".join(LIKELIHOOD_FAMILIES)
    comparison = re.compile(rf"""family (==|!=|is|in) \W*({names})\b""", re.IGNORECASE)
    source_paths = [path for path in (ROOT / "src").rglob("*.py") if path.parent.name != "families"]
    assert source_paths
    assert [path.name for path in source_paths if comparison.search(path.read_text(encoding="utf-8"))] == []
