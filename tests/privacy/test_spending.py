"""Means with noise, runs composed, and the file that caps them."""

import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from ppdp.config.schema import PrivacyConfig
from ppdp.errors import PrivacyError, UserError
from ppdp.privacy.accounting import compute_epsilon, gaussian_epsilon, gaussian_noise
from ppdp.privacy.budget_file import BudgetFile, read_budget
from ppdp.privacy.keys import Key
from ppdp.privacy.means import BoundedMeans
from ppdp.privacy.spending import Spend, hit_rates, total_epsilon, union
from tests.privacy.references import assert_agrees_with_prv

MEANS = BoundedMeans({"loss": 4.0, "accuracy": 1.0})


def spend(launch, rate=0.04, noise=1.5, count=500, **more):
    names = {"launch": launch, "run": launch, "name": launch, "unit": "record", "delta": 1e-5}
    return Spend(sample_rate=rate, noise_multiplier=noise, count=count, **names | more)


@given(st.floats(), st.floats())
def test_one_unit_moves_the_sums_by_no_more_than_their_noise_assumes(loss, accuracy):
    own = MEANS.sums({"loss": [loss], "accuracy": [accuracy]}, 1)
    assert np.linalg.norm(own) <= MEANS.deviation(1) == math.sqrt(3)


def test_a_means_stated_deviation_is_its_real_one():
    sums = MEANS.sums({"loss": np.full(900, 1.0), "accuracy": np.arange(900) % 10 > 0}, 900)
    found = [MEANS.means(MEANS.noised(sums, Key.public(seed), 5.0), 5.0) for seed in range(1500)]
    for name, truth in (("loss", 1.0), ("accuracy", 0.9)):
        values = np.array([one[name] for one in found])
        assert values.mean() == pytest.approx(truth, abs=2e-3)
        assert values.std() == pytest.approx(np.mean([one[f"{name}_std"] for one in found]), rel=0.06)


def test_another_multiplier_gets_another_draw():
    first, second = (MEANS.noised(np.zeros(3), Key.public(0), size) / size for size in (1.0, 2.0))
    assert np.abs(first - second).min() > 1e-3


@pytest.mark.slow
def test_the_known_figures_and_the_other_accountants():
    assert gaussian_noise(10, 3, 1e-5) == pytest.approx(4.40, abs=5e-3)
    assert_agrees_with_prv(gaussian_epsilon(4.4, 10, 1e-5), [(1, 4.4, 10)], 1e-5)
    for other, known in (((0.04, 1.5, 500), 4.285), ((0.1, 2.0, 100), 3.842)):
        found = total_epsilon([spend("a"), spend("b", *other)], 1e-5)
        assert found == pytest.approx(known, abs=2e-3)
        assert_agrees_with_prv(found, [(0.04, 1.5, 500), other], 1e-5)


@pytest.mark.slow
def test_holdouts_compose_apart_only_under_the_same_split():
    def run(name, split):
        return [spend(name, split=split), spend(name, 1, 4.0, 10, side="holdout", split=split)]

    training, holdout = (0.04, 1.5, 500), (1, 4.0, 10)
    assert total_epsilon(run("a", "x"), 1e-5) == pytest.approx(gaussian_epsilon(4.0, 10, 1e-5))
    assert_agrees_with_prv(total_epsilon(run("a", "x") + run("b", "x"), 1e-5), [holdout] * 2, 1e-5)
    assert_agrees_with_prv(total_epsilon([*run("a", "x"), spend("b")], 1e-5), [holdout, training], 1e-5)
    lopsided = [*run("a", "x"), spend("b", noise=1, split="y"), spend("b", 1, 9.0, 1, side="holdout", split="y")]
    assert_agrees_with_prv(total_epsilon(lopsided, 1e-5), [holdout, (0.04, 1, 500)], 1e-5)


def test_shared_history_counts_once_and_units_never_mix():
    assert [one.count for one in union([spend("a", count=3), spend("b")], [spend("a", count=7)])] == [7, 500]
    assert total_epsilon([spend("a", count=200), spend("b", count=300)], 1e-5) == compute_epsilon(0.04, 1.5, 500, 1e-5)
    with pytest.raises(PrivacyError, match="cannot be totalled"):
        total_epsilon([spend("a"), spend("b", unit="user")], 1e-5)


def test_the_best_attack_on_a_gaussian_is_known():
    alarms, epsilon = np.array([0.001, 0.01, 0.3]), gaussian_epsilon(1.4, 1, 1e-5)
    exact, found = norm.cdf(norm.ppf(alarms) + 1 / 1.4), hit_rates([spend("a", 1, 1.4, 1)], epsilon, 1e-5, alarms)
    assert (exact <= found).all() and (found < 1.01 * exact).all()
    assert hit_rates([], 3, 1e-5, alarms)[1] == pytest.approx(math.exp(3) * 0.01 + 1e-5)


def test_a_refusal_changes_nothing_and_what_it_offers_fits(tmp_path):
    file = BudgetFile(PrivacyConfig(noise_multiplier=1, budget_file=str(tmp_path / "b.json"), total_epsilon=3.5))
    file.charge([spend("a")])
    before = file.path.read_bytes()
    with pytest.raises(PrivacyError, match=r"epsilon 4\.28.*cap of 3\.5") as refusal:
        file.charge([spend("b")])
    assert file.path.read_bytes() == before
    share = int(str(refusal.value).partition("% of")[0].split()[-1])
    file.charge([spend("b", count=5 * share)], dry=True)
    with pytest.raises(PrivacyError):
        file.charge([spend("b", count=5 * share + 15)])
    file.charge([spend("a")], {"training": 100}, place="here")
    file.charge([spend("b")], ended=lambda entry: entry.place == "here")
    assert [one.count for one in read_budget(file.path).spends] == [100, 500]


@pytest.mark.parametrize(("content", "cap", "words"), [(None, None, "give its cap"), ("{}", 3, "no budget file")])
def test_a_file_that_is_missing_or_foreign_is_refused(content, cap, words, tmp_path):
    if content:
        (tmp_path / "b.json").write_text(content)
    file = BudgetFile(PrivacyConfig(noise_multiplier=1, budget_file=str(tmp_path / "b.json"), total_epsilon=cap))
    with pytest.raises(UserError, match=words):
        file.charge([spend("a")])
    assert len(list(tmp_path.iterdir())) == bool(content)


WRITER = """
import itertools, sys
from tests.privacy.test_spending import *
file = BudgetFile(PrivacyConfig(noise_multiplier=1, budget_file=sys.argv[1], total_epsilon=9))
for number in itertools.count():
    file.charge([spend(f"{sys.argv[2]}{number}", 1, 1000.0, 1)])
    print(f"{sys.argv[2]}{number}", flush=True)
"""


@pytest.mark.processes
def test_writers_at_once_that_are_killed_lose_no_entry(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path / "b.json"]
    writers, told = [subprocess.Popen([*command, name], stdout=subprocess.PIPE, text=True) for name in "ab"], set()
    try:
        told = {writer.stdout.readline().strip() for _ in range(12) for writer in writers}
    finally:
        for writer in writers:
            writer.kill()
            told.update(writer.communicate()[0].split())
    assert len(told) >= 24 and told <= {one.launch for one in read_budget(tmp_path / "b.json").spends}
