"""The settings to give each client, since none learns the context's size from the server."""

import shlex
from collections.abc import Iterator

MAX_OUTPUT_TOKENS = 32000


def client_settings(url: str, name: str, context: int, has_key: bool) -> Iterator[str]:
    key = "YOUR_KEY" if has_key else "none"
    yield (
        f"Claude Code: ANTHROPIC_BASE_URL={url} ANTHROPIC_AUTH_TOKEN={key} "
        f"ANTHROPIC_MODEL={shlex.quote(name)} CLAUDE_CODE_MAX_CONTEXT_TOKENS={context} "
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS=1800000"
    )
    yield (
        f'Codex: base_url = "{url}/v1", wire_api = "responses", model_context_window = {context}'
    )
    output = min(MAX_OUTPUT_TOKENS, context // 4)
    yield f'OpenCode: "baseURL": "{url}/v1", "limit": {{"context": {context}, "output": {output}}}'
    yield f"Open WebUI: an OpenAI connection to {url}/v1"
    if name.startswith("claude-"):
        yield (
            "Claude Code ignores CLAUDE_CODE_MAX_CONTEXT_TOKENS for a model whose name starts "
            "with claude-; choose another --alias."
        )
