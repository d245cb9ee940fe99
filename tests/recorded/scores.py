"""What transformers 5.27 makes of the tiny models. `python -m tests.recorded.transformers_scores` records it."""

import json
from pathlib import Path

PATH = Path(__file__).with_name("scores.json")
SCORES = json.loads(PATH.read_text())
