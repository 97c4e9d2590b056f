"""`kbench view`."""

import contextlib
import os
import sys
import threading
import webbrowser
from pathlib import Path

import click

from pytest_kbench.runs.store import DEFAULT_RUNS
from pytest_kbench.viewer.server import Viewer


@click.command()
@click.argument("folder", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="On 127.0.0.1. Default: a free one.")
@click.option("--no-open", is_flag=True, help="Only print the address.")
def view(folder: Path | None, port: int, no_open: bool) -> None:
    """Watch runs in the browser, follow them over commits, label trials and make tests of them.

    FOLDER is a run or holds runs, and is .kbench/runs by default. It serves until Ctrl-C.
    """
    try:
        viewer = Viewer(folder or DEFAULT_RUNS, port=port)
    except OSError as error:
        why = os.strerror(error.errno or 0)
        raise click.UsageError(f"cannot listen on port {port}: {why}. Choose another --port.") from error
    with contextlib.closing(viewer), contextlib.suppress(KeyboardInterrupt):
        click.echo(viewer.url)
        click.echo("Whoever has this address can read the runs. Ctrl-C ends the viewer.", err=True)
        # With no screen, a text browser would take over the terminal.
        has_screen = sys.platform == "darwin" or any(
            map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))
        )
        if has_screen and not no_open:
            # Some browsers' commands return only when their window closes.
            threading.Thread(target=webbrowser.open, args=[viewer.single_use_url], daemon=True).start()
        viewer.read_ahead()
        threading.Event().wait()
