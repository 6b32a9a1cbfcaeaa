"""Entry point of the self-test's child process.

It reads a pickled backend loader from `job.pickle` in the working directory, and prints its progress and result as JSON
lines.
"""

import json
import pickle
import time
from pathlib import Path

from ...ops.memory import is_out_of_memory
from ...progress import map_progress_range
from .operations import MismatchError, check_backend


def print_fields(**fields: object) -> None:
    print("\n" + json.dumps({"splatent": fields}))


def main() -> None:
    load_backend = pickle.loads(Path("job.pickle").read_bytes())
    try:
        print_fields(stage="compiling")
        backend = load_backend(map_progress_range(lambda done, *_: print_fields(done=done), 0, 0.9))
        print_fields(stage="checking", done=900)
        start = time.perf_counter()
        check_backend(backend)
        print_fields(seconds=time.perf_counter() - start)
    except MismatchError as error:
        print_fields(fault=str(error))
    except Exception as error:  # A compiler or a driver can raise any type.
        cause = "out of memory" if is_out_of_memory(error) else str(error).strip().partition("\n")[0]
        print_fields(fault=f"{type(error).__name__}: {cause}", may_pass=True)
        raise


main()
