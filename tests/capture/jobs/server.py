"""Runs training scripts in forks of one process, so that the framework is imported only once: `server.py FRAMEWORK`.

Each line of its input is a job as JSON: `argv`, `folder` (the working folder), `capture` (a folder, or null) and
`trace`. It answers with the exit status. The job's output goes to `stdout` and `stderr` in the working folder.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import signal
import sys
import traceback

framework = importlib.import_module(sys.argv[1])
if is_torch := sys.argv[1] == "torch":
    importlib.import_module("torch._dynamo")  # every optimizer imports it
    framework.set_num_threads(1)

JOB_SECONDS = 240


def serve():
    """Returns only in a fork, with its job."""
    for line in sys.stdin:
        job = json.loads(line)
        for name in job.get("imports", ()):
            importlib.import_module(name)
        gc.freeze()
        if not (child := os.fork()):
            return job
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()


job = serve()
signal.alarm(JOB_SECONDS)
os.chdir(job["folder"])
for descriptor, name in ((1, "stdout"), (2, "stderr")):
    os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND), descriptor)
if is_torch:
    framework.manual_seed(0)
importlib.import_module("random").seed(0)
if job["capture"]:
    importlib.import_module("dumpwatch.capture").start(job["capture"], job["trace"])
sys.argv = job["argv"]
status = 0
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except SystemExit as error:
    status = error.code if isinstance(error.code, int) else int(bool(error.code))
except BaseException as error:
    sys.last_value, status = error, 1
    traceback.print_exc()
# As Python would end, but without the second that it takes to unload the framework.
atexit._run_exitfuncs()
sys.stdout.flush()
os._exit(status)
