import pytest
from scipy.stats import binomtest

from dipmark_vllm.measure.intervals import resample_weights, widened


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_a_share_that_never_varies_gets_wilsons_interval(hits):
    share = hits / 20
    wilson = binomtest(hits, 20).proportion_ci(method="wilson")
    assert widened(share, share, share, 20) == pytest.approx(tuple(wilson))


def test_the_replies_to_one_prompt_are_drawn_together():
    weights = resample_weights([7, 3, 7, 5], resamples=50, size=2)
    assert (weights[0] == 1).all()
    assert (weights[:, 0] == weights[:, 2]).all()
    assert (weights[1:, 1:].sum(1) == 2).all()
