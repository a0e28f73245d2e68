"""Entry point of `python bench/synth_gguf` and `python -m synth_gguf`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Run as a folder, Python puts the package itself on the path, where its parent is needed.
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    from synth_gguf.write import main

    main()
