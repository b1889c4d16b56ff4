"""Epsilons from an accountant that shares no code with ppdp's."""

from prv_accountant import GaussianMechanism, PoissonSubsampledGaussianMechanism, PRVAccountant


def assert_agrees_with_prv(epsilon, events, delta):
    """`events` are (sample rate, noise multiplier, count). ppdp's may not be below the other's lower bound."""
    kinds = [
        PoissonSubsampledGaussianMechanism(noise_multiplier=noise, sampling_probability=rate)
        if rate < 1
        else GaussianMechanism(noise)
        for rate, noise, _ in events
    ]
    counts = [count for *_, count in events]
    accountant = PRVAccountant(kinds, eps_error=2e-3, delta_error=delta / 1e4, max_self_compositions=counts)
    lower, _, upper = accountant.compute_epsilon(delta, counts)
    assert lower <= epsilon <= upper
