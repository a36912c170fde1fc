"""On a rank's PYTHONPATH. The extra has no torch, and transformers takes seconds to import it."""

import sys

sys.modules["torch"] = None
