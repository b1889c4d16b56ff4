"""One launch of a run, as the process that prepared it hands it to the ranks."""

import uuid

from pydantic import BaseModel, Field

from ppdp.checkpoint.manifest import Base, Binding
from ppdp.config import Config
from ppdp.errors import CheckpointError
from ppdp.privacy.plan import PrivacyPlan
from ppdp.privacy.spending import Spend
from ppdp.run.folder import RunFolder
from ppdp.run.statement import PrivacyStatement

JOB_FILE = "private/job.json"
DECODER_FILE = "noise_decoder.json"
LOGS = "private/logs"


class Round(BaseModel):
    """A trial's next part in a search, which does the accounting for all its trials."""

    last_step: int
    """It is evaluated and saved there, and only there."""
    statement: PrivacyStatement
    """The whole search's."""


class Job(BaseModel):
    """What every rank needs to know about one launch of a run."""

    config: Config
    plan: PrivacyPlan
    statement: PrivacyStatement
    """For the end of the plan."""
    checkpoint: str | None
    binding: Binding | None
    digest: str
    """With `binding`, what a key file's key is bound to."""
    private_validation: bool
    same_streams: bool = False
    """Whether the key goes on with the streams that made the checkpoint."""
    base: Base | None = None
    """Where checkpoints are to leave the frozen weights."""
    round: Round | None = None
    evaluations_taken: int = 0
    """Of the holdout, for the checkpoint's weights."""
    version: str = ""
    """Of the ppdp that prepared it."""
    launch_id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    """Tells this launch's job from one left in a folder of the same name on another host."""

    @property
    def last_step(self) -> int:
        return self.round.last_step if self.round else self.plan.steps

    @property
    def own_spends(self) -> list[Spend]:
        """What this launch plans."""
        return [spend for spend in self.statement.launches if spend.launch == self.launch_id]

    def save(self, run: RunFolder) -> None:
        run.write_json(JOB_FILE, self.model_dump(exclude={"statement"}) | {"statement": self.statement.to_json()})

    @classmethod
    def load(cls, run: RunFolder) -> "Job":
        saved = run.read_json(JOB_FILE)
        if saved is None:
            raise CheckpointError(f"{run.path / JOB_FILE} was removed as the run began. Run the command again.")
        return cls.model_validate(saved)
