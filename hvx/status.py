"""List a corpus's videos as done, failed or pending, and write <output>/index.csv.

python -m hvx.status input=videos/ output=out
python -m hvx.status output=out "export=[coco,ytvis]"

output   the run's output directory (default: outputs)
input    the run's input; without it, videos that no run has started are not counted
export   coco, ytvis or both: one file in <output>/ for all the videos that are done
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvx.config import build_config, load_config
from hvx.config.arguments import parse_overrides
from hvx.errors import HvxError
from hvx.jobs.console import run_command

if TYPE_CHECKING:
    from hvx.jobs.corpus_index import IndexRow

_MAX_LISTED_VIDEOS = 20


@dataclass
class StatusArguments:
    input: Any = None
    output: Any = None
    export: Any = None


def main() -> None:
    with run_command(__doc__) as arguments:
        build_config(StatusArguments, values=parse_overrides(arguments))
        config = load_config(overrides=["export=null", *arguments])
        output_directory = Path(config.output)
        if not config.input and not output_directory.is_dir():
            raise HvxError(f"{output_directory} is not a directory; pass the run's output=")

        from hvx.jobs.corpus_index import scan_corpus

        rows, counts = scan_corpus(output_directory, config.input), {}
        for state in ("done", "pending", "failed"):
            matching = [row for row in rows if row.state == state]
            counts[state] = len(matching)
            listed = matching if state == "failed" else matching[:_MAX_LISTED_VIDEOS]
            for row in listed:
                print(f"{state:8}{row.name}{f': {row.cause}' if row.cause else ''}")
            if len(matching) > len(listed):
                print(f"{state:8}and {len(matching) - len(listed)} more")
        print("{done} done, {failed} failed, {pending} pending".format_map(counts))
        if not config.input:
            print("Videos that no run has started are not counted; pass input= to count them.")

        done = [row for row in rows if row.state == "done"]
        if seconds := sum(row.wall_seconds for row in done):
            frame_count, duration = sum(row.frames for row in done), sum(r.duration for r in done)
            speed = f"{frame_count / seconds:.1f} frames/s, {duration / seconds:.2f} of real time"
            print(f"{frame_count} frames in {seconds:.0f} s of processing: {speed}")
        _write_files(rows, output_directory, config.export or [])


def _write_files(rows: list["IndexRow"], output_directory: Path, exports: list[str]) -> None:
    """Write the index and the exports. A failure in one does not prevent the others."""
    from hvx.api import load
    from hvx.io.exports.corpus import write_corpus
    from hvx.jobs.corpus_index import INDEX_FILENAME, write_index

    done, errors = [row for row in rows if row.state == "done"], []
    for name in [INDEX_FILENAME, *exports]:
        try:
            if name == INDEX_FILENAME:
                print(f"wrote {write_index(rows, output_directory)}")
            else:
                results = ((row.name, load(output_directory / row.name)) for row in done)
                write_corpus(name, results, path := output_directory / f"{name}.json")
                print(f"wrote {path}, with {len(done)} of the {len(rows)} videos")
        except HvxError as error:
            errors.append(str(error))
    if errors:
        raise HvxError("; also, ".join(dict.fromkeys(errors)))


if __name__ == "__main__":
    main()
