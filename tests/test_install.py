import os
import subprocess
import sys
import zipfile

from helpers import ROOT, TINY


def test_the_wheel_is_one_package_that_runs_from_any_folder(raw, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    assert {name.split("-")[0] for name in os.listdir(tmp_path / "site")} == {"onebee"}
    (work := tmp_path / "work").mkdir()
    for arguments in (["prepare", "--vocab_size", "400", "--workers", "2"], ["train", *TINY]):
        env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        subprocess.run([sys.executable, "-m", "onebee", *arguments], cwd=work, env=env, check=True)
    assert (work / "runs/tiny/model/model.safetensors").exists()
