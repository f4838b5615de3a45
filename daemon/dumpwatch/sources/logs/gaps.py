"""Says why logs that were read whole still cannot show that a job is healthy."""

from dumpwatch import tags
from dumpwatch.errors import printable
from dumpwatch.sources.logs.track import TAGS_TOLD, Track
from dumpwatch.tags import Tags

STEPLESS_LOSSES = 100


def gap(tracks: dict[str, Track], settings: Tags) -> str | None:
    """A log of evaluation alone needs no loss, nor does one of a rank whose peer logs it at the same time."""
    judged = [track for track in tracks.values() if track.loss]
    last = max((track.last_time for track in judged), default=0.0)
    for writer, track in reversed(tracks.items()):
        path = printable(writer)
        if track.losses > STEPLESS_LOSSES and not track.reached and not track.restarts:
            return f"{path} has every loss at step 0, so they make no curve; give the writer each value's step"
        if not track.loss and track.tags and (not judged or (track.trains and track.first_time > last)):
            return f"{path} has no tag that is known as the training loss; {_remedy(track, settings)}"
    if tracks and not judged:
        return f"{printable(next(reversed(tracks)))} holds no number"
    return None


def _remedy(track: Track, settings: Tags) -> str:
    listed = ", ".join(map(repr, track.tags[:TAGS_TOLD])) + (" and more" if len(track.tags) > TAGS_TOLD else "")
    if any(tags.curve_of(tag, settings) == ("loss", tags.NAMED) for tag in track.tags):
        return f"{settings.loss!r} was named as the loss only after it was read, which `dumpwatch check` does again"
    return f'it has {listed}; log the loss, or name it with `loss = "TAG"` under `[tags]` in the configuration'
