"""Saving at intervals of time."""

import time

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments


class TimedSaveCallback(TrainerCallback):
    """Adds a checkpoint where none was saved for `seconds`. For one process only, since the ranks' clocks differ."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.last_save_time = time.monotonic()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if args.save_strategy != "no" and time.monotonic() - self.last_save_time >= self.seconds:
            control.should_save = True

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        self.last_save_time = time.monotonic()
