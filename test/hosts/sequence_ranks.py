"""`sequence_ranks.py HOST FOLDER`: one of four processes that run sequence_group_cases.py."""

import importlib
import pickle
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.with_name("legacy_test")))

import runners
from sequence_group_cases import make_splits

# The ranks of each group, their stretches' bounds, and whether there is a mask.
PLANS = [([0, 1, 2, 3], [0, 2, 3, 8, 10], True), ([1, 3], [0, 5, 7], False)]


def main():
    host, folder = sys.argv[1], Path(sys.argv[2])
    runner, dist = (
        runners.make(host, "eager", "cpu"),
        importlib.import_module(f"{host}.distributed"),
    )
    dist.init_process_group("gloo") if host == "torch" else dist.init_parallel_env()
    results = {}
    for index, (ranks, bounds, masked) in enumerate(PLANS):
        group = dist.new_group(ranks)
        if dist.get_rank() in ranks:
            for name, split in make_splits(bounds, masked).items():
                results[index, name] = split.run_rank(runner, group, ranks.index(dist.get_rank()))
    (folder / f"{dist.get_rank()}.pickle").write_bytes(pickle.dumps(results))
    dist.barrier()
    if host == "torch":
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
