"""Serves the app on loopback, and deletes its temporary files on exit."""

import os
import secrets
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

from starlette.middleware import Middleware

from xrayfuse.app.access import HOST, AccessMiddleware
from xrayfuse.app.directories import Directories
from xrayfuse.console import print_note
from xrayfuse.errors import XrayfuseError


def serve(folders: Sequence[str] = (), runs: str = "runs", port: int | None = None) -> None:
    """Serve until interrupted. Jobs that still run are then cancelled, and uploads deleted."""
    if port is not None and not 0 < port < 2**16:
        raise XrayfuseError(f"--port must be from 1 to {2**16 - 1}, got {port}")
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        # Clean up when the terminal is closed.
        signal.signal(signal.SIGHUP, lambda signum, _: sys.exit(128 + signum))
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="xrayfuse-app-")))
        directories = Directories(
            [Path(directory) for directory in folders or ["."]], Path(runs), scratch
        )
        # Gradio serves only the files in its temporary directory.
        os.environ.update(GRADIO_TEMP_DIR=str(directories.served), GRADIO_ANALYTICS_ENABLED="False")
        for name in ("GRADIO_ALLOWED_PATHS", "GRADIO_ROOT_PATH"):
            os.environ.pop(name, None)
        from xrayfuse.app.page import STYLESHEET, THEME, Page
        from xrayfuse.app.workbench import Workbench

        workbench = Workbench(directories)
        stack.callback(workbench.close)
        page = Page(workbench).blocks
        token, launched = secrets.token_hex(24), Event()
        try:
            _, address, _ = page.launch(
                server_name=HOST,
                server_port=port,
                app_kwargs={"middleware": [Middleware(AccessMiddleware, token, launched)]},
                theme=THEME,
                css_paths=STYLESHEET,
                footer_links=[],
                quiet=True,
                prevent_thread_lock=True,
                # Environment variables could turn these on.
                share=False,
                ssr_mode=False,
                mcp_server=False,
                run_history=False,
                enable_monitoring=False,
                num_workers=0,
            )
        except OSError as error:
            raise XrayfuseError(f"cannot listen on port {port or 7860}; choose another") from error
        launched.set()
        stack.callback(page.close, verbose=False)
        print_note(f"Open {address}{token}/ in a browser. Ctrl+C ends the app.")
        page.block_thread()
