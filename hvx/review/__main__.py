"""Review and correct results in a browser, with the model loaded.

python -m hvx.review outputs/clip
python -m hvx.review outputs                  list the results, most uncertain first
python -m hvx.review outputs port=8765        use a fixed port, for an SSH tunnel

port     the port to listen on, on 127.0.0.1 only (default: any free port)
browser  false only prints the URL (default: true)
device   auto, cpu, cuda, cuda:1 or mps (default: auto)
source   the current path of a single result's video, if it has moved

Each edit is saved when you accept it. Ctrl-C stops the server.
"""

import logging
import os
import socket
import sys
import webbrowser
from dataclasses import dataclass, field
from pathlib import Path
from threading import Thread
from typing import Any

from hvx.config import build_config, load_config
from hvx.config.arguments import expand_home, parse_overrides
from hvx.errors import HvxError
from hvx.jobs.console import log_to_stderr, run_command


@dataclass
class ServerOptions:
    input: Any = None
    port: int = 0
    browser: bool = True
    device: Any = None
    source: Any = None
    corrections: dict[str, Any] = field(default_factory=dict)


def main() -> None:
    with run_command(__doc__) as arguments:
        if arguments and ("=" not in arguments[0] or Path(expand_home(arguments[0])).is_dir()):
            arguments = [f"input={arguments[0]}", *arguments[1:]]
        options = build_config(ServerOptions, values=parse_overrides(arguments))
        overrides = [item for item in arguments if not item.startswith(("port=", "browser="))]
        config = load_config(overrides=["export=null", *overrides])

        from werkzeug.serving import make_server

        from hvx.review.app import create_app
        from hvx.review.results import ResultCatalog

        log_to_stderr()
        logging.getLogger("werkzeug").setLevel(logging.WARNING)  # The access log shows the token.
        app, base_path = create_app(ResultCatalog(Path(config.input or config.output), config))
        try:
            listener = socket.create_server(("127.0.0.1", options.port))
        except (OSError, OverflowError) as error:
            cause = os.strerror(code) if (code := getattr(error, "errno", None)) else "out of range"
            raise HvxError(f"cannot use port={options.port}: {cause}; choose another") from error
        with listener:
            port = listener.getsockname()[1]
            server = make_server("127.0.0.1", port, app, threaded=True, fd=listener.fileno())
            print(url := f"http://127.0.0.1:{port}{base_path}", flush=True)
            tunnel_command = f"ssh -N -L {port}:127.0.0.1:{port} {socket.gethostname()}"
            print(f"From another machine, first run: {tunnel_command}", file=sys.stderr)
            # Without a display, `webbrowser` would start a text browser in this terminal.
            has_gui = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
            if options.browser and has_gui:
                # `webbrowser.open` blocks until the command in $BROWSER exits.
                Thread(target=webbrowser.open, args=[url], daemon=True).start()
            server.serve_forever()
    # Accepted edits are already saved. Interpreter shutdown would abort in a thread running torch.
    os._exit(0)


if __name__ == "__main__":
    main()
