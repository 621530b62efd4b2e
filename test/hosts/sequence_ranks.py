"""`sequence_ranks.py HOST FOLDER`: one of the processes that run sequence_group_cases.py."""

import importlib
import pickle
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.with_name("legacy_test")))

import runners
from sequence_group_cases import make_splits

BOUNDS = {2: [0, 5, 7], 4: [0, 2, 3, 8, 10]}  # of the stretches, by the number of ranks


def splits_for(ranks):
    return [x for masked in (False, True) for x in make_splits(BOUNDS[ranks], masked).values()]


def record(host, group, folder):
    runner = runners.make(host, "eager", "cpu")
    dist = importlib.import_module(f"{host}.distributed")
    results = [
        x.run_rank(runner, group, dist.get_rank()) for x in splits_for(dist.get_world_size())
    ]
    Path(folder, f"{dist.get_rank()}.pickle").write_bytes(pickle.dumps(results))
    dist.barrier()


def check_records(host, ranks, folder):
    found = [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(ranks)]
    for split, *results in zip(splits_for(ranks), *found, strict=True):
        split.check(runners.make(host, "eager", "cpu"), results)


def main():
    host, folder = sys.argv[1:]
    dist = importlib.import_module(f"{host}.distributed")
    if host == "paddle":
        return record(host, dist.init_parallel_env(), folder)
    dist.init_process_group("gloo")
    record(host, dist.group.WORLD, folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
