"""One budget for all runs on the same people. A launch reserves its plan here, and notes each event beforehand."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field

from ppdp.config.schema import PrivacyConfig
from ppdp.errors import CheckpointError, ConfigError, PrivacyError
from ppdp.files import Size, json_text, load_model, make_folder, write_atomically, writing
from ppdp.privacy.accounting import compute_epsilon
from ppdp.privacy.spending import Spend, total_epsilon

_LOCK_SECONDS = 600
_SLACK = 1 + 1e-9
"""A plan that was calibrated to the cap itself fits."""


class Entry(BaseModel):
    """`spend` is what is reserved."""

    spend: Spend
    taken: Size
    """At least the events that have happened, whenever the launch may have died."""
    place: str = ""
    """A later launch in the same place shows that this one has ended."""


class Budget(BaseModel):
    """The file's content."""

    format: Literal["ppdp-budget"]
    format_version: Literal[1]
    total_epsilon: Annotated[float, Field(gt=0)]
    delta: Annotated[float, Field(gt=0, lt=1)]
    entries: list[Entry]

    @property
    def spends(self) -> list[Spend]:
        return [entry.spend for entry in self.entries]


def read_budget(path: Path) -> Budget:
    try:
        return load_model(path, Budget)
    except ValueError as error:
        raise CheckpointError(f"{path} is no budget file that this ppdp reads ({error}). Check the path.") from None


class BudgetFile:
    """Guarantees that no entry is lost, and that all that was taken composes to at most the cap.

    The file is replaced whole, under a lock that ends with its process. Assumes that a launch calls `charge` before
    its events.
    """

    def __init__(self, privacy: PrivacyConfig) -> None:
        assert privacy.budget_file is not None
        self.path, self._privacy = Path(privacy.budget_file).expanduser().resolve(), privacy

    def charge(
        self,
        planned: Sequence[Spend],
        taken: Mapping[str, int] | None = None,
        *,
        place: str = "",
        ended: Callable[[Entry], bool] = lambda _: False,
        history: Sequence[Spend] = (),
        dry: bool = False,
    ) -> None:
        """Reserves one launch's spends, of which so many events on each side are `taken`, or refuses.

        Launches that have `ended` give back what they did not take. Those of `history` count, if the file lacks them.
        """
        with self._locked(dry):
            budget = self.read()
            before = {entry.spend.key: entry for entry in budget.entries}
            entries = {spend.key: Entry(spend=spend, taken=spend.count) for spend in history} | before
            entries |= {
                key: one.model_copy(update={"spend": one.spend.times(one.taken)})
                for key, one in before.items()
                if ended(one)
            }
            entries |= {one.key: Entry(spend=one, taken=(taken or {}).get(one.side, 0), place=place) for one in planned}
            budget.entries = list(entries.values())
            if any(key not in before or one.spend.count > before[key].spend.count for key, one in entries.items()):
                self._require_room(budget, planned)
            if not dry:
                write_atomically(self.path, json_text(budget.model_dump()).encode())

    def read(self) -> Budget:
        cap = self._privacy.total_epsilon
        if not os.path.lexists(self.path):
            if cap is None:
                raise ConfigError(f"There is no budget file {self.path}. To start one, give its cap as total_epsilon.")
            return Budget(
                format="ppdp-budget", format_version=1, total_epsilon=cap, delta=self._privacy.delta, entries=[]
            )
        budget = read_budget(self.path)
        if cap not in (None, budget.total_epsilon):
            raise ConfigError(
                f"{self.path} has a cap of {budget.total_epsilon:g}. Set total_epsilon to that, or to null."
            )
        return budget

    @contextmanager
    def _locked(self, dry: bool) -> Iterator[None]:
        self.read()  # no lock is left beside a file that is not ours
        if dry:
            yield
            return
        lock = FileLock(f"{self.path}.lock", _LOCK_SECONDS, fallback_to_soft=False, preserve_lock_file=True)
        try:
            with writing(self.path):
                make_folder(self.path.parent)
                try:
                    lock.acquire()
                except Timeout:
                    raise CheckpointError(f"Another process has held {self.path} for ten minutes. End it.") from None
            yield
        finally:
            lock.release()

    def _require_room(self, budget: Budget, planned: Sequence[Spend]) -> None:
        cap, own = budget.total_epsilon, {spend.key for spend in planned}
        if (total := total_epsilon(budget.spends, budget.delta)) <= cap * _SLACK:
            return
        others = [spend for spend in budget.spends if spend.key not in own]
        raise PrivacyError(
            f"This would take {self.path} to epsilon {total:.4g}, past its cap of {cap:g}. Other launches have "
            f"taken or reserved {total_epsilon(others, budget.delta):.4g}. {_what_fits(others, planned, budget)}"
        )


def _what_fits(others: list[Spend], planned: Sequence[Spend], budget: Budget) -> str:
    main = planned[0]

    def largest(changed: Callable[[float], list[Spend]]) -> float:
        """The largest share of the plan that fits, from 1 / 1024 up."""
        low, high = -10.0, 0.0
        for _ in range(9):
            middle = (low + high) / 2
            fits = total_epsilon([*others, *changed(2**middle)], budget.delta) <= budget.total_epsilon
            low, high = (middle, high) if fits else (low, middle)
        return 2**low if low > -10 else 0

    def noisier(share: float) -> list[Spend]:
        return [one.model_copy(update={"noise_multiplier": one.noise_multiplier / share}) for one in planned]

    if not main.noise_multiplier:
        return "A run with no noise never fits."
    if not (share := largest(noisier)):
        return "Nothing more fits."
    epsilon = compute_epsilon(main.sample_rate, main.noise_multiplier / share, main.count, main.delta)
    steps = largest(lambda share: [one.times(math.ceil(one.count * share)) for one in planned])
    digits = 2 - math.floor(math.log10(max(epsilon, 1e-6)))
    return (
        f"A new run like it would fit with target_epsilon {math.floor(0.99 * epsilon * 10**digits) / 10**digits:g}, "
        f"and at this noise {math.floor(100 * steps)}% of the steps that remain would."
    )
