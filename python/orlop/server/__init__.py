"""The HTTP server. Only `run` and what it imports need Starlette, uvicorn and prometheus-client."""
