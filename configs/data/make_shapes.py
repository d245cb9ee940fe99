"""Writes `shapes/`: drawn pictures, with questions, preference pairs and answers that follow from a rule.

The held-out pictures show shapes that no training picture has.
"""

import json
import random
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw

COLORS = ["red", "green", "blue", "yellow", "purple", "orange"]
SHAPES = {"train": ["circle", "square"], "eval": ["triangle", "hexagon"]}
SIDES = {"triangle": 3, "hexagon": 6}
QUESTION = "What color is the shape?"

folder, rng = Path(__file__).with_name("shapes"), random.Random(0)


def picture(shape: str, color: str) -> Image.Image:
    image = Image.new("P", (459, 320), "white")
    x, y = rng.randrange(20, 240), rng.randrange(20, 100)
    draw = ImageDraw.Draw(image)
    if shape in SIDES:
        draw.regular_polygon((x + 100, y + 100, 100), SIDES[shape], fill=color)
    else:
        (draw.ellipse if shape == "circle" else draw.rectangle)((x, y, x + 200, y + 200), fill=color)
    return image


folder.mkdir(exist_ok=True)
for split, shapes in SHAPES.items():
    pairs, questions = [], []
    for shape, color in product(shapes, COLORS):
        name = f"{color}-{shape}.png"
        picture(shape, color).save(folder / name, optimize=True)

        asked = {"image": name, "prompt": [{"role": "user", "content": QUESTION}]}
        wrong = rng.choice([other for other in COLORS if other != color])
        answers = {"chosen": color, "rejected": wrong}
        pairs.append(asked | {key: [{"role": "assistant", "content": f"It is {x}."}] for key, x in answers.items()})
        questions.append(asked | {"answer": color.capitalize()})

    for kind, rows in [("pairs", pairs), ("questions", questions)]:
        (folder / f"{kind}-{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
