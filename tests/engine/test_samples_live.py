"""Every sample run, fed to the daemon's engine as its job wrote it, ends with the findings of `check`."""

import re
import shutil

import pytest

from tests.support.live import Live, checked, findings

PIECE = 97


def written_at(path):
    match = re.search(r"\.(\d{16})\.|step(\d+)/", str(path))
    return (int(match[1] or match[2]) if match else -1), path.name == "dump.json"


@pytest.mark.parametrize("archive", ["zoo", "msprobe"])
def test_the_live_engine_agrees_with_check_and_never_pages_on_a_healthy_run(samples, tmp_path, archive):
    sources = sorted(path for path in samples(archive).iterdir() if path.is_dir())
    assert len(sources) > 10
    for source in sources:
        root, paged = tmp_path / source.name, False
        live = Live(root, tmp_path / f"{source.name}-state")
        files = sorted((path.relative_to(source) for path in source.rglob("*") if path.is_file()), key=written_at)
        for number, file in enumerate(files):
            (root / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / file, root / file)
            if number % PIECE == 0 or file.name == "dump.json":
                paged |= any(incident.is_alert for incident in live.poll().incidents)
        expected = findings(checked(source))
        assert findings(live.settle()) == expected, source.name
        assert expected["incidents"] or not paged, source.name
        live.close()
