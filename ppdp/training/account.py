"""What a launch has spent at each moment: its ledgers, privacy.json, and any budget file."""

from collections.abc import Callable

from ppdp.privacy.accounting import gaussian_epsilon, next_milestone
from ppdp.privacy.plan import PrivacyPlan
from ppdp.run import launches
from ppdp.run.folder import RunFolder
from ppdp.run.job import Job
from ppdp.run.ledger import EVALUATIONS_FILE, LEDGER_FILE, Ledger, charged_steps
from ppdp.run.statement import PRIVACY_FILE, PrivacyStatement


class Account:
    """Every epsilon that it writes is an upper bound, also if the process is killed a moment later."""

    def __init__(self, job: Job, run: RunFolder, first_step: int) -> None:
        self._run, self._job, self._plan = run, job, job.plan
        self._ledger, self._evaluations = (Ledger(run.path / name) for name in (LEDGER_FILE, EVALUATIONS_FILE))
        self._charged = charged_steps(self._ledger.steps_taken, first_step, job.plan.noise_block, job.same_streams)
        self._lost_steps = self._charged - first_step
        self._evaluated = job.evaluations_taken
        self._lost_evaluations = self._evaluations.steps_taken - self._evaluated
        self._first_step = self._declared = first_step
        self.concluded = False
        """Set where results chose to end the run, which then claims its whole plan."""

    def before_step(self, step: int) -> None:
        """privacy.json runs ahead to the next logged step, so that no crash leaves it too low."""
        if step > self._declared:
            self._declared = min(step + -step % self._job.config.train.log_steps, self._job.last_step)
            self._declare(self._statement(self._declared, self._shown_epsilon))
        if step == self._first_step + 1:
            self._ledger.charge_up_to(self._charged)
        self._ledger.record(step)

    def before_holdout(self, step: int) -> None:
        self._evaluated += 1
        self._declare(self._statement(self._declared, self._shown_epsilon))
        self._evaluations.record(step)

    def statement(self, step: int, *, last: bool, best: bool = False) -> PrivacyStatement:
        """For a checkpoint. Only a launch's last gets the accountant's tightest figure, which takes seconds.

        One that is kept as the `best` may outlive all later steps, and be copied away, so it claims them now.
        """
        return self._statement(step, lambda steps: self._epsilon(steps, last), best or self.concluded)

    def settle(self, step: int) -> PrivacyStatement:
        """Ends the launch after `step`, with privacy.json no longer ahead of it."""
        self._declare(statement := self.statement(step, last=True))
        return statement

    def shown_epsilon(self, step: int) -> float:
        if self._job.round:
            return self._job.statement.epsilon or 0.0
        holdout = self._plan.holdout
        evaluated = gaussian_epsilon(holdout.noise_multiplier, self._evaluated, self._plan.delta) if holdout else 0.0
        return max(self._shown_epsilon(step), evaluated)

    def _statement(self, step: int, epsilon_after: Callable[[int], float], whole: bool = False) -> PrivacyStatement:
        job, plan, steps = self._job, self._plan, {"steps": step, "attempted_steps": step + self._lost_steps}
        if job.round:
            return job.statement.model_copy(update=steps)
        evaluated = plan.holdout.evaluations if plan.holdout and whole else self._evaluated
        claimed, attempted = plan.steps if whole else step, evaluated + self._lost_evaluations
        restarted = plan.restarted_blocks * plan.noise_block  # among the lost steps, and in the plan's own count
        of_all = epsilon_after(max(claimed + self._lost_steps - restarted, claimed))
        before = [spend for spend in job.statement.launches if spend.launch != job.launch_id]
        counts = launches.own_counts(before, launches.events_after(plan, claimed, self._lost_steps), attempted)
        update = {**steps, "launches": [*before, *(spend.times(counts[spend.side]) for spend in job.own_spends)]}
        update |= ({"chosen_among": plan.steps} if whole else {}) | ({"concluded": True} if self.concluded else {})
        own = epsilon_after(plan.steps if job.statement.chosen_among else claimed)  # a resume undoes no choice
        return (
            job.statement.after(claimed, own, claimed, of_all)
            .by_corpus(plan, lambda one: self._corpus_epsilon(one, claimed))
            .with_holdout(plan, evaluated, attempted)
            .model_copy(update=update)
        )

    def _corpus_epsilon(self, plan: PrivacyPlan, steps: int) -> float:
        planned = next(one.epsilon for one in self._job.statement.corpora if one.sample_rate == plan.sample_rate)
        bound = min(next_milestone(steps), plan.steps)
        return planned if bound == plan.steps else min(plan.quick_epsilon_after(bound), planned)

    def _declare(self, statement: PrivacyStatement) -> None:
        taken = {spend.side: spend.count for spend in statement.launches if spend.launch == self._job.launch_id}
        launches.charge(self._job, self._run.path, {str(side): count for side, count in taken.items()})
        self._run.write_json(PRIVACY_FILE, statement.to_json())

    def _shown_epsilon(self, steps: int) -> float:
        """Epsilon only grows, so that of a later step is a bound too."""
        milestone = next_milestone(steps)
        return self._epsilon(milestone if steps > self._plan.steps else min(milestone, self._plan.steps), tight=False)

    def _epsilon(self, steps: int, tight: bool) -> float:
        planned = self._job.statement.epsilon or 0.0
        if steps == self._plan.steps:
            return planned
        epsilon = self._plan.epsilon_after(steps) if tight else self._plan.quick_epsilon_after(steps)
        return min(epsilon, planned) if steps < self._plan.steps else max(epsilon, planned)
