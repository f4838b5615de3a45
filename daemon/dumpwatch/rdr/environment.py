"""MindSpore's variables for its recorder."""

import logging
import os
from typing import NamedTuple

log = logging.getLogger(__name__)

_SWITCH = dict.fromkeys(("1", "true", "on", "yes"), True) | dict.fromkeys(("0", "false", "off", "no"), False)
_MODES = {"1": 1, "2": 2}


class Settings(NamedTuple):
    """The arguments of `RecorderManager`. None is not given."""

    enable: bool
    mode: int | None
    path: str | None


def settings(enable: bool | None = None, mode: int | None = None, path: str | None = None) -> Settings:
    """The environment's settings, where the arguments are silent.

    A bad value is logged and ignored: the first use is often in the handler of another error.
    """
    if enable is None:
        enable = _choice("MS_RDR_ENABLE", _SWITCH, "0 or 1") is not False
    mode = mode or _choice("MS_RDR_MODE", _MODES, "1 (export on failure) or 2 (at a normal end too)")
    return Settings(enable, mode, path or os.environ.get("MS_RDR_PATH", "").strip() or None)


def _choice(name: str, values: dict[str, bool] | dict[str, int], remedy: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and text.lower() not in values:
        log.warning("%s=%r is ignored; set it to %s", name, text, remedy)
    return values.get(text.lower())
