"""The import rules."""

import ast
import sys
from graphlib import TopologicalSorter

from helpers import ROOT

FILES = [*ROOT.glob("*.py"), *ROOT.glob("support/*.py"), *ROOT.glob("config/*.py")]
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in FILES}
SCRIPTS = {"prepare", "tokenizer", "model", "train", "finetune", "eval", "export", "instruct"}


def imported(module):
    """Inside functions too."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names


def test_the_top_level_is_the_eight_scripts():
    assert {path.stem for path in ROOT.glob("*.py")} == SCRIPTS


def test_no_imports_go_in_a_circle():
    TopologicalSorter({module: imported(module) & MODULES.keys() for module in MODULES}).prepare()


def test_the_model_imports_only_torch():
    assert {name.split(".")[0] for name in imported("model")} - sys.stdlib_module_names == {"torch"}


def test_support_imports_no_script_but_the_model_and_the_tokenizer():
    used = set().union(*(imported(module) for module in MODULES.keys() - SCRIPTS))
    assert used & SCRIPTS == {"model", "tokenizer"}
