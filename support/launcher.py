"""The `onebee` command of an installed copy: runs the same scripts as a checkout does.

The wheel has this file beside them, as onebee/__main__.py.
"""

import os
import subprocess
import sys
from pathlib import Path

SCRIPTS = ("prepare", "tokenizer", "train", "finetune", "instruct", "eval", "export")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in SCRIPTS:
        print(f"usage: onebee {'|'.join(SCRIPTS)} [--help] ...")
        sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else 2)
    command = [sys.executable, str(Path(__file__).with_name(f"{sys.argv[1]}.py")), *sys.argv[2:]]
    if sys.platform == "win32":  # it has no real exec
        sys.exit(subprocess.run(command).returncode)
    os.execv(sys.executable, command)  # the process id stays, so torchrun's signals reach the script


if __name__ == "__main__":
    main()
