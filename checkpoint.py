"""Writes and reads checkpoints. Each rank writes its own shards; the folder appears only when all are whole."""

import shutil
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

import runs
from errors import UserError
from files import digest, flush, write_json
from parallel import World

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
WEIGHTS = "weights/"
BACKGROUND_DEVICES = ["cuda"]  # on a CPU, the copy that this takes would double the memory


def load(folder: Path, state: dict[str, Tensor]) -> None:
    """In place and one tensor at a time, so resuming takes no more memory than training."""
    dcp.load(state, checkpoint_id=folder, no_dist=True)


def read_parameters(folder: Path) -> Iterator[tuple[str, Tensor]]:
    stored: dict[str, Any] = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    for key in (key for key in stored if key.startswith(WEIGHTS)):
        state = {key: torch.empty(stored[key].size, dtype=stored[key].properties.dtype)}
        load(folder, state)
        yield key.removeprefix(WEIGHTS), state[key]


def check_disk(run: Path, needed: int) -> None:
    held = sum(file.stat().st_size for file in run.glob("checkpoints/*/*"))
    if needed - held > (free := shutil.disk_usage(run).free):
        raise UserError(
            f"the checkpoints and the model need {(needed - held) / 1e9:.1f} GB more in {run}, and {free / 1e9:.1f} GB "
            "is free. Make room, or lower --keep_last."
        )


class Saver:
    """Saves in the background on GPUs. A failed save leaves the earlier checkpoints as they were."""

    def __init__(self, run: Path, world: World, keep_last: int, milestones: set[int]) -> None:
        self.run, self.world, self.keep_last, self.milestones = run, world, keep_last, milestones
        self.background = world.device.type in BACKGROUND_DEVICES
        self.group = dist.new_group(backend="gloo") if world.size > 1 else None  # apart from training's traffic
        self.thread = ThreadPoolExecutor(1)
        self.pending: Future[bool] | None = None

    def save(self, step: int, state: dict[str, Tensor], describe: Callable[[Path], None]) -> None:
        """`describe` writes the small files that go beside the tensors."""
        self.wait()
        partial = self.run / "checkpoints" / ".partial"
        if self.world.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)
        self.gather(None)
        # Copying ahead from a new thread would open a context on GPU 0 for every rank.
        writer = dcp.FileSystemWriter(partial, per_thread_copy_ahead=0)
        where: dict[str, Any] = {"storage_writer": writer, "process_group": self.group, "no_dist": not self.group}
        # async_save returns once it has copied the tensors, and training may then change them.
        future: Any = dcp.async_save(state, **where) if self.background else None
        write = future.result if future else lambda: dcp.save(state, **where)
        self.pending = self.thread.submit(self.commit, step, partial, write, describe)
        if not self.background:
            self.wait()

    def wait(self) -> bool:
        """Whether the last save, if there was one, succeeded."""
        return self.pending.result() if self.pending else True

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.world.size
        if self.group:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def together(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result. If one rank fails, all do."""
        try:
            result = work()
        except CheckpointException as error:
            cause: Any = next(iter(error.failures.values()))[0]
            result = OSError(str(cause.__context__ or cause))
        except OSError as error:
            result = error
        results = self.gather(result)
        if failure := next((result for result in results if isinstance(result, OSError)), None):
            raise failure
        return results

    def commit(self, step: int, partial: Path, write: Callable[[], Any], describe: Callable[[Path], None]) -> bool:
        first = self.world.rank == 0

        def write_own() -> dict[str, int]:
            write()
            if first:
                describe(partial)
            own = [path for path in partial.iterdir() if path.name.startswith(f"__{self.world.rank}_")]
            shared = [path for path in partial.iterdir() if first and path.suffix != ".distcp"]
            for path in shared:
                flush(path)
            return {path.name: runs.checksum(path) for path in own + shared}

        def publish() -> None:
            write_json(partial / runs.CHECKSUMS, {"files": files, "digest": digest(files)})
            partial.rename(runs.checkpoint_path(self.run, step))
            for old in runs.checkpoints(self.run)[: -self.keep_last]:
                if runs.step_of(old) not in self.milestones:
                    shutil.rmtree(old.rename(partial))  # renamed first, so that half of one is never seen

        try:
            files = {name: value for own in self.together(write_own) for name, value in own.items()}
            self.together(publish if first else lambda: None)
        except OSError as error:
            if first:
                shutil.rmtree(partial, ignore_errors=True)
                print(f"warning: step {step} was not saved ({error}); the earlier checkpoints are intact")
            return False
        return True
