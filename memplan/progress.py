"""Lets slow work tell a display where it is."""

from memplan.result import FineTuning, Measurement, Validation


class Progress:
    """Shows nothing. A display overrides the methods."""

    def stage(self, description: str) -> None:
        """Reports that work of unknown length has begun."""

    def search(self, done_share: float) -> None:
        """Reports how far the search for a plan has come, from 0 to 1."""

    def estimated(self, description: str) -> None:
        """Gives the simulator's answer, before the wait for the compiler's."""

    def answered(self, verdict: str) -> None:
        """Gives the verdict, before the wait for a better plan or for the levers."""

    def started(self, step: int, fine_tuning: FineTuning | None) -> None:
        """Reports that the weights are in place, as they were after `step` steps."""

    def step(
        self,
        done: int,
        total: int,
        loss: float,
        examples_per_second: float,
        peak_bytes: int,
        note: str = "",
        is_logged: bool | None = None,
    ) -> None:
        """Reports a step's end. `total` is 0 for no end, and `is_logged` None unless flags settle it."""

    def validated(self, validation: Validation) -> None:
        """Reports that a pass over the validation data has ended."""

    def log(self, text: str) -> None:
        """Lines that the user asked for."""

    def missed(self, measurement: Measurement) -> None:
        """Reports that a device's peak is outside the tolerance. Training goes on."""
