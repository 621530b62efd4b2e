"""`sequence_ranks.py HOST FOLDER`: one of the processes that run sequence_group_cases.py."""

import importlib
import pickle
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.with_name("legacy_test")))

import runners
from sequence_group_cases import make_splits

BOUNDS = {2: [0, 5, 7], 4: [0, 2, 3, 8, 10]}  # of the stretches, by the number of ranks


def main():
    host, folder = sys.argv[1], Path(sys.argv[2])
    runner = runners.make(host, "eager", "cpu")
    dist = importlib.import_module(f"{host}.distributed")
    if host == "torch":
        dist.init_process_group("gloo")
    group = dist.group.WORLD if host == "torch" else dist.init_parallel_env()
    results = {
        (masked, name): split.run_rank(runner, group, dist.get_rank())
        for masked in (False, True)
        for name, split in make_splits(BOUNDS[dist.get_world_size()], masked).items()
    }
    (folder / f"{dist.get_rank()}.pickle").write_bytes(pickle.dumps(results))
    dist.barrier()
    if host == "torch":
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
