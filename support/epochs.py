"""Which rows of which epoch each fine-tuning step takes, also after the batch size or the data has changed."""

import math

from support.records import EpochPlace, TuneRecord


class Epochs:
    """An epoch's batches are as even as can be. `start` is from where batches of this size are cut."""

    def __init__(self, rows: int, batch_size: int, count: float, start: EpochPlace) -> None:
        self.rows, self.batch_size, self.start = rows, batch_size, start
        self.steps_in_epoch = math.ceil(rows / batch_size)
        first_end = start.step + math.ceil((rows - start.row) / batch_size)
        # Where a run at this batch size would have begun. The schedule counts from there.
        self.start_step = first_end - (start.epoch + 1) * self.steps_in_epoch
        self.steps = max(start.step, self.start_step + max(1, round(count * self.steps_in_epoch)))
        self.ends = set(range(first_end, self.steps, self.steps_in_epoch))

    def span(self, step: int) -> tuple[int, int, int]:
        """A step's epoch, and its first row and end in that epoch's order."""
        epoch, first = self.start.epoch, self.start.row
        index = step - self.start.step - 1
        batches = math.ceil((self.rows - first) / self.batch_size)
        if index >= batches:  # past the epoch that `start` is in
            whole_epochs, index = divmod(index - batches, self.steps_in_epoch)
            epoch += 1 + whole_epochs
            first = 0
            batches = self.steps_in_epoch
        size, longer = divmod(self.rows - first, batches)  # the first few batches have one row more
        first += index * size + min(index, longer)
        return epoch, first, first + (size + 1 if index < longer else size)


def resumed_place(record: TuneRecord, rows: int, batch_size: int) -> EpochPlace:
    """If the rows or the batch size have changed, batches are cut anew from where the run stopped."""
    before = Epochs(record.epoch_rows, record.identity["batch_size"], 1, record.place)
    if (before.rows, before.batch_size) == (rows, batch_size):
        return record.place
    epoch, row, _ = before.span(record.progress.step + 1)
    return EpochPlace(record.progress.step, epoch, row * rows // before.rows)
