PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test gpu

demo: .venv/.demo
	$(BIN)/python prepare.py
	$(BIN)/python train.py config/tiny.py
	$(BIN)/python eval.py ppl runs/tiny
	$(BIN)/python eval.py sample runs/tiny --max_new_tokens 48 --prompts "def main(" "The return statement" "语言模型"
	$(BIN)/python export.py runs/tiny runs/tiny-export --overwrite
	$(BIN)/python samples/people.py data/people
	$(BIN)/python finetune.py --base runs/tiny --data data/people/people.jsonl --out_dir runs/tiny-json --lr 5e-3 --epochs 8
	$(BIN)/python eval.py rules runs/tiny runs/tiny-json --data data/people/people_cases.jsonl --max_new_tokens 64 --review_size 0
	$(BIN)/python eval.py curves runs/tiny

test: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m pytest -q -n 2

# Uses the Python that has your CUDA build of torch, with pytest, transformers and peft installed.
gpu:
	$(PYTHON) bench/gpu.py --tests

.venv/.demo: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -r requirements.txt
	touch $@

.venv/.test: .venv/.demo requirements-test.txt
	$(BIN)/python -m pip install -q -r requirements-test.txt
	touch $@
