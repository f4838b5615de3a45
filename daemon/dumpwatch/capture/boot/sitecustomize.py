# `dumpwatch capture` puts this folder first on PYTHONPATH, so every Python process of the job runs this file as it
# starts. That may be a Python of any age, so the file keeps to the syntax that all of them share.
import os
import sys


def _boot():
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if sys.version_info >= (3, 9) and os.environ.get("DUMPWATCH_CAPTURE"):
        # Only dumpwatch's own folder becomes importable, and none of the libraries that were installed beside it.
        package = sys.modules["_dumpwatch"] = type(sys)("_dumpwatch")
        package.__path__ = [os.path.dirname(os.path.dirname(here))]
        __import__("_dumpwatch.capture.imports", fromlist=["await_framework"]).await_framework()

    # Hand over to the `sitecustomize` that this one hides, if there is one.
    own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", own)


_boot()
