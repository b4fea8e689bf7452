import itertools
import sys
import threading

from support import scalars

from crwn_avalanche.report.event_writer import EventWriter


def interrupted(action, moment):
    """Whether ``action`` was long enough to be interrupted at this entry to, or return from, a function."""
    clock = itertools.count()

    def trace(frame, event, argument):
        if event in ("call", "return") and next(clock) == moment:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def test_a_writer_closes_wherever_it_was_interrupted(tmp_path):
    for moment in itertools.count():
        folder = tmp_path / str(moment)
        writer = EventWriter(folder / "tensorboard")
        writer.add_scalar("kept", 1.0, 1)
        stopped = interrupted(lambda writer=writer: writer.add_scalar("last", 2.0, 2), moment)
        closing = threading.Thread(target=writer.close, daemon=True)
        closing.start()
        closing.join(30)
        assert not closing.is_alive()
        assert scalars(folder)["kept"] == [(1, 1.0)]
        if not stopped:
            break
    assert moment > 10 and scalars(folder)["last"] == [(2, 2.0)]
