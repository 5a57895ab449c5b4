"""`Volumes.tracks` as CSV."""

import csv
from pathlib import Path

from hvx.results.track_table import TrackRow
from hvx.results.volumes import Volumes


def write_tracks(volumes: Volumes, directory: Path, video: object) -> None:
    with (directory / "tracks.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(TrackRow._fields)
        for row in volumes.tracks():
            writer.writerow(int(cell) if isinstance(cell, bool) else cell for cell in row)
