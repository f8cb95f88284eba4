"""The tab on its own, on loopback."""

import os

from ..engine.errors import TagloomError
from .host import Host


def serve(port: int | None, runs: str | None) -> None:
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"  # read when Gradio is imported
    from .tab import build_tab
    from .widgets import GRADIO

    try:
        # Gradio 3 would run one handler at a time, so that a long check would hold up the previews.
        queueing = {"concurrency_count": 8} if GRADIO < 4 else {}
        tab = build_tab(Host(runs)).queue(**queueing)
        tab.launch(server_name="127.0.0.1", server_port=port, share=False)
    except OSError:
        raise TagloomError(f"Port {port or 7860} is taken. Pick another with --port.") from None
