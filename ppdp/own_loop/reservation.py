"""A loop's entry in a budget file."""

import hashlib
import uuid

from ppdp.backend.mesh import Axis
from ppdp.config.schema import PrivacyConfig
from ppdp.errors import PrivacyError, UserError
from ppdp.privacy.budget_file import BudgetFile
from ppdp.privacy.plan import PrivacyPlan
from ppdp.privacy.spending import Spend


class Reservation:
    """Every method is a collective: rank 0 keeps the file, and all ranks hear its refusal."""

    def __init__(self, privacy: PrivacyConfig, description: str, world: Axis) -> None:
        self._file, self._world = BudgetFile(privacy), world
        self.launch = world.broadcast_bytes(0, uuid.uuid4().hex.encode()).decode()
        self._place = hashlib.sha256(description.encode()).hexdigest()
        self._events_before, self._resumed = 0, ""

    def reserve(self, plan: PrivacyPlan) -> None:
        """A loop like one that the file holds unfinished may be about to resume it, so its refusal waits for a step."""
        self.charge(plan, 0, may_wait=True)

    def resume(self, plan: PrivacyPlan, step: int, launch: str | None) -> None:
        """`plan` is the saved state's. A state from outside the file brings its steps into it."""
        if launch and launch != self.launch:
            self._events_before, self._resumed = plan.mechanism.terms(step)[2], launch

    def charge(self, plan: PrivacyPlan, step: int, may_wait: bool = False) -> None:
        """Before `step` is released."""
        refusal = ""
        if self._world.rank == 0:
            try:
                self._charge(plan, step, may_wait)
            except UserError as error:
                refusal = str(error)
        if refusal := self._world.broadcast_bytes(0, refusal.encode(errors="backslashreplace")).decode():
            raise PrivacyError(refusal)

    def _charge(self, plan: PrivacyPlan, step: int, may_wait: bool) -> None:
        entries = self._file.read().entries
        before = self._events_before * any(one.spend.launch == self._resumed for one in entries)
        (rate, noise, planned), taken = plan.mechanism.terms(plan.steps), plan.mechanism.terms(step)[2]
        names = {"launch": self.launch, "run": self.launch, "name": "make_private", "unit": plan.unit}
        spend = Spend(**names, delta=plan.delta, sample_rate=rate, noise_multiplier=noise, count=planned - before)  # type: ignore[arg-type]
        try:
            self._file.charge(
                [spend],
                {"training": taken - before},
                place=self._place,
                # A false start gives its plan back. If that loop lives, it reserves again before its first step.
                ended=lambda one: one.spend.launch == self._resumed or (one.place == self._place and not one.taken),
            )
        except PrivacyError:
            if not (may_wait and any(one.place == self._place and 0 < one.taken < one.spend.count for one in entries)):
                raise
