"""Which start of the job wrote each step.

A *lane* is what one writer of one rank has written, such as a MindSpore rank or one msprobe process. `restarts` cuts
a lane into *stints*, one for each start. `numbering` gathers the stints of all ranks into the run's *launches*, and
`Launches` says which of those are over, which are live, and where the files cannot tell.
"""

from dumpwatch.engine.launches.launches import Launches
from dumpwatch.engine.launches.stint import Stint

__all__ = ["Launches", "Stint"]
