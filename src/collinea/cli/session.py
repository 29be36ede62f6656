"""Running a command: progress, notices, Ctrl-C, and the exit status."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from collinea.cli.notices import print_compilation_notice, print_notice
from collinea.errors import InputError
from collinea.options import validate_option
from collinea.parallel import open_run_context
from collinea.progress import open_progress_display

EXIT_BAD_INPUT, EXIT_INTERRUPTED = 2, 130


def run_command(name: str, flags: dict[str, Any]) -> int:
    """Run the command `name`, report any error on standard error, and return the exit status."""
    try:
        with ExitStack() as exit_stack:
            if flags.get("progress"):
                flags["progress"] = exit_stack.enter_context(open_progress_display())
            print_output = _run_interruptibly(lambda: _dispatch_command(name, flags))
        return print_output()
    except InputError as error:
        print_notice(f"Error: {error}")
    except BrokenPipeError:  # as under `| head`
        os._exit(0)
    except OSError as error:  # file errors are converted to InputError where they occur, so this is stdout
        print_notice(f"Error: cannot write the output: {error.strerror or error}.")
        sys.stdout = None  # flushing its buffer would fail again at exit
    except MemoryError:
        print_notice("Error: there is not enough memory for this table. Try --stream, or leave out some columns.")
    except KeyboardInterrupt:
        from collinea.storage import remove_temporary_files

        remove_temporary_files()
        print_notice("Stopped.")
        os._exit(EXIT_INTERRUPTED)  # without waiting for a decomposition to end
    return EXIT_BAD_INPUT


def _dispatch_command(name: str, flags: dict[str, Any]) -> Callable[[], int]:
    from collinea.cli import commands
    from collinea.core.compiled import can_cache_kernels, register_first_compilation_callback

    register_first_compilation_callback(lambda: print_compilation_notice(can_cache_kernels()))
    with (
        ExitStack() as exit_stack,
        open_run_context(validate_option("threads", flags.pop("threads", None)), flags.pop("progress", None) or None),
    ):
        if address := flags.pop("scheduler", None):
            flags["executor"] = exit_stack.enter_context(commands.connect_dask_client(address)).get_executor()
        return getattr(commands, name)(**flags)


def _run_interruptibly(task: Callable[[], Callable[[], int]]) -> Callable[[], int]:
    """Run `task` in a thread while this one waits for Ctrl-C, since compiled code cannot be interrupted."""
    future: Future[Callable[[], int]] = Future()

    def run_task() -> None:
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run_task, daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(0.1)
    return future.result()
