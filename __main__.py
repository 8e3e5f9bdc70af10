"""The `onebee` command of an installed copy: runs the same scripts as a checkout does."""

import runpy
import sys
from pathlib import Path

SCRIPTS = ("prepare", "tokenizer", "train", "finetune", "instruct", "eval", "export")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in SCRIPTS:
        print(f"usage: onebee {'|'.join(SCRIPTS)} [--help] ...")
        sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else 2)
    here = Path(__file__).parent
    sys.path.insert(0, str(here))  # the scripts import each other by their flat names
    runpy.run_path(str(here / f"{sys.argv.pop(1)}.py"), run_name="__main__")


if __name__ == "__main__":
    main()
