"""The jobs and their truths, read from the scripts' source without PyTorch, and how a verdict is scored."""

import ast
from pathlib import Path
from typing import NamedTuple

from dumpwatch.cli import report
from tests.support.live import checked

LATE = 8
"""A warning may be dated so many steps after the truth."""


class Case(NamedTuple):
    script: Path
    name: str
    kind: str | None = None
    onset: int = 0
    says: str = ""
    launches: int = 1
    dump: bool = True

    def train(self, server, folder, source="capture"):
        """Gives the folder of the capture or the dump."""
        for launch in range(self.launches):
            imports = ["msprobe.pytorch"] if source == "dump" else []
            job = server.run(folder, self.script, self.name, source, launch, captured=not imports, imports=imports)
            if job.status or "dumpwatch:" in job.stderr:
                raise RuntimeError(f"{self.name} has failed:\n{job.stderr[-1500:]}")
        return job.capture

    def mistakes(self, run):
        status = checked(run)
        alerts = [each for each in status.incidents if each.is_alert]
        if status.has_gaps or not status.checked:
            return ["not all was checked"]
        if [each.kind for each in alerts] != [self.kind] * bool(self.kind):
            return [f"{each.kind} in {each.iteration}: {each.summary}" for each in alerts] or ["missed"]
        # Growth is dated by its doublings, and is in time if it is found before the logits reach 1,000.
        wrong = [each for each in alerts if self.kind != "growth" and not 0 <= each.iteration - self.onset <= LATE]
        mute = [each for each in alerts if self.says not in " ".join(" ".join(report.of_incident(each)).split())]
        return [*(f"dated {each.iteration}" for each in wrong), *(f"does not say {self.says!r}" for _ in mute)]


def cases(*scripts):
    found = {}
    for script in (Path(__file__).with_name(f"{name}.py") for name in scripts):
        for job in ast.parse(script.read_text()).body:
            for mark in getattr(job, "decorator_list", ()):
                options = {each.arg: ast.literal_eval(each.value) for each in mark.keywords}
                found[job.name] = Case(script, job.name, *map(ast.literal_eval, mark.args), **options)
    return found
