"""A writer of TensorBoard events that Ctrl-C cannot lock up."""

from pathlib import Path

from torch.utils.tensorboard import SummaryWriter


def open_writer(folder: Path, suffix: str = "") -> SummaryWriter:
    """A ``SummaryWriter`` that writes in the calling thread.

    TensorBoard's own hands each event to a thread through a queue. An interrupt inside the queue can leave its
    lock held, and closing the writer then waits for ever.
    """
    writer = SummaryWriter(str(folder), filename_suffix=suffix)
    events = writer._get_file_writer().event_writer
    events._async_writer._worker.stop()
    events._async_writer = events._async_writer._writer
    return writer
