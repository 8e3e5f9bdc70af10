"""Writes a made-up structured-output task for `make demo`: a sentence about a person in, JSON out.

python samples/people.py FOLDER [ROWS]

people.jsonl is for finetune.py. people_cases.jsonl, for `eval.py rules`, has other prompts.
"""

import json
import random
import sys
from pathlib import Path

NAMES = "Ada Ben Chen Dara Eli Fen Gus Hana Ivo Jun Kai Lin Mira Nico Omar Pia Rui Sam Tao Uma".split()
CITIES = "Oslo Lima Xian Cairo Perth Quito Turin Hanoi Dakar Porto Kyoto Leeds".split()
SENTENCES = [
    "{name} is {age} and lives in {city}.",
    "{name}, {age}, moved to {city}.",
    "In {city} we met {name}, aged {age}.",
]

if __name__ == "__main__":
    folder, rows = Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 240
    everyone = [{"name": name, "age": age, "city": city} for name in NAMES for age in range(18, 90) for city in CITIES]
    rng = random.Random(0)
    asked = [(rng.choice(SENTENCES).format(**person), person) for person in rng.sample(everyone, rows + 50)]
    files = {
        "people.jsonl": [{"question": text, "answer": json.dumps(person)} for text, person in asked[50:]],
        "people_cases.jsonl": [{"prompt": text, "category": "format", "json_keys": list(p)} for text, p in asked[:50]],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, records in files.items():
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
