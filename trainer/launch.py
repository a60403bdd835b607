"""torchrun, with time to save on a signal and without its traceback over a rank's own message.

Run as a file, with torchrun's arguments.
"""

import logging
import os
import sys


def main(arguments: list[str]) -> int:
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import get_args_parser, run

    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    patience = os.environ.get("SHUTDOWN_TIMEOUT", "1800")
    signals = "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1"
    parser = get_args_parser()
    parser.allow_abbrev = False  # or it would take a script's --log_every for one of its own
    options = [f"--shutdown-timeout={patience}", f"--signals-to-handle={signals}"]
    try:
        run(parser.parse_args([*options, *arguments]))
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode > 0:
            return failure.exitcode
        print(
            f"Error: rank {rank} was ended by {failure.signal_name()}. SIGKILL often means that "
            "memory ran out: try a smaller --micro_batch_size or --activation_checkpointing.",
            file=sys.stderr,
        )
        return 128 - failure.exitcode
    return 0


if __name__ == "__main__":
    del sys.path[0]  # this folder, whose modules must not hide others of the same name
    sys.exit(main(sys.argv[1:]))
