import math

import dp_accounting as dp
import pytest

from ppdp.config import PrivacyConfig
from ppdp.errors import ConfigError
from ppdp.privacy.accounting import calibrate_noise, compute_epsilon
from ppdp.privacy.plan import make_plan


@pytest.mark.parametrize(
    ("setting", "epsilon"),
    [((0.04, 1.5, 2250, 1e-5), "6.77"), ((0.0025, 1.3, 6000, 1e-5), "0.64"), ((0.001, 1.0, 30000, 1e-7), "1.1")],
)
def test_known_values(setting, epsilon):
    assert f"{compute_epsilon(*setting):.3g}" == epsilon


@pytest.mark.parametrize(
    ("rate", "noise", "steps"), [(0.05, 0.7, 100), (0.5, 4.0, 20), (0.01, 0.6, 3000), (1, 2, 1), (0.001, 1.0, 100_500)]
)
def test_the_coarser_grid_only_rounds_up_and_barely(rate, noise, steps):
    event = dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise))
    finest = dp.pld.PLDAccountant().compose(event, steps).get_epsilon(1e-5)
    assert finest * (1 - 1e-9) <= compute_epsilon(rate, noise, steps, 1e-5) <= finest * 1.0005


@pytest.mark.parametrize(("rate", "steps", "target"), [(0.05, 100, 8), (1.0, 10, 0.1), (0.2, 3, 300)])
def test_calibration_spends_the_budget_and_no_more(rate, steps, target):
    assert 0.995 * target < compute_epsilon(rate, calibrate_noise(rate, steps, target, 1e-5), steps, 1e-5) <= target


def test_no_noise_or_no_privacy_is_infinite():
    assert make_plan(PrivacyConfig(noise_multiplier=0), 100, 10, 5).epsilon_after(1) == math.inf
    assert make_plan(PrivacyConfig(enabled=False, noise_multiplier=1), 100, 10, 5).epsilon_after(1) == math.inf
    assert "no guarantee" in make_plan(PrivacyConfig(noise_multiplier=0), 100, 10, 5).warnings()[0]


def test_a_batch_larger_than_the_data_is_refused():
    with pytest.raises(ConfigError, match="batch_size 11 is larger than the data"):
        make_plan(PrivacyConfig(target_epsilon=1), 10, 11, 5)
