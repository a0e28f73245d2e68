"""Run GGUF language models that do not fit in GPU memory."""
