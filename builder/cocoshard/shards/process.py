"""A helper process that encodes shards, since decoding JSON holds the interpreter's lock.

Not `multiprocessing`: a forked child hangs on its parent's S3 client, and a spawned one runs the
user's script again unless it has a `__main__` guard. This one ends when its parent's pipe closes.
"""

import os
import pickle
import subprocess
import sys
import traceback
from contextlib import suppress
from dataclasses import replace

from cocoshard.base.errors import CocoshardError
from cocoshard.base.progress import Advance
from cocoshard.base.startup import hide_pandas, keep_freed_memory, prepare_process
from cocoshard.shards.task import ShardPlan, Written, encode_shard

# Ctrl-C is the parent's to handle.
_PROGRAM = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[1:]; "
    "from cocoshard.shards.process import serve; serve()"
)


class EncoderProcess:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-c", _PROGRAM, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        )

    def __call__(self, plan: ShardPlan, folder: str, advance: Advance) -> Written:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None and replies is not None
        request = pickle.dumps(
            (replace(plan, rows=plan.rows.detached(only_in_memory=True)), folder)
        )
        try:
            requests.write(request)
            requests.flush()
            while type(reply := pickle.load(replies)) is int:
                advance(reply)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise CocoshardError(
                f"A worker process died (exit status {self._process.wait()}), perhaps for lack of "
                "memory. Run the command again with fewer --workers; finished shards are kept."
            ) from None
        if isinstance(reply, Exception):
            raise reply
        return reply  # type: ignore[no-any-return]

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.stop()
        with suppress(OSError):
            self._process.__exit__(None, None, None)


def serve() -> None:
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    prepare_process()
    hide_pandas()
    keep_freed_memory()

    def send(reply: object) -> None:
        try:
            replies.write(pickle.dumps(reply))
            replies.flush()
        except OSError:
            os._exit(1)  # The parent is gone.

    while True:
        try:
            plan, folder = pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):
            return
        try:
            send(encode_shard(plan, folder, send))
        except CocoshardError as error:
            send(error)
        except Exception:
            send(RuntimeError(f"A worker process failed:\n{traceback.format_exc()}"))
