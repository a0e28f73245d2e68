"""The HTTP server. Only `run` and what it imports need FastAPI, uvicorn and prometheus-client."""
