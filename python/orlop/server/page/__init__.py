"""The page at `/`, sent as one document that may load nothing else."""

import base64
import hashlib
from functools import cache
from importlib import resources

from starlette.responses import HTMLResponse, Response


@cache
def _document() -> tuple[str, str]:
    """The HTML, and a policy that lets only its own style and script run."""
    folder = resources.files(__name__)
    html = folder.joinpath("index.html").read_text("utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
    for tag, names in (("style", ["page.css"]), ("script", ["markdown.js", "page.js"])):
        text = "".join(folder.joinpath(name).read_text("utf-8") for name in names)
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    return html, policy


def page_response(status: int) -> Response:
    html, policy = _document()
    headers = {"content-security-policy": policy, "cache-control": "no-cache"}
    return HTMLResponse(html, status, headers)
