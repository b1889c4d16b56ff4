"""An audit on real data spends privacy as a run does."""

from collections.abc import Sequence
from dataclasses import replace

from ppdp.config import Config
from ppdp.privacy.budget_file import BudgetFile
from ppdp.privacy.plan import PrivacyPlan
from ppdp.run.launches import new_id, spends_of


def charge_audit(config: Config, plans: Sequence[PrivacyPlan], dry: bool = False) -> None:
    """Each run counts whole, before it begins. It trains on a holdout's units too."""
    if config.privacy.budget_file:
        spends = []
        for plan, launch in ((replace(plan, holdout=None), new_id()) for plan in plans):
            spends += spends_of(
                plan, {"training": plan.mechanism.terms(plan.steps)[2]}, launch=launch, run=launch, name="audit"
            )
        BudgetFile(config.privacy).charge(spends, {"training": spends[0].count}, dry=dry)
