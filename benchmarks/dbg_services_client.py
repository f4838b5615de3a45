"""Times one call on a fresh engine of either implementation. It also runs under MindSpore 2.0's Python 3.9.

Arguments: MODULE DUMP_DIR FILES WORK RESULT_FILE
"""

import importlib
import json
import sys
import time

WATCHPOINTS = {
    "values": {
        13: {},
        15: {"abs_mean_gt": 0.5, "max_gt": 3.0, "min_gt": 0.0, "mean_gt": 1.0},
        17: {"zero_percentage_ge": 100.0},
    },
    "changes": {
        18: {"abs_mean_update_ratio_gt": 1e-7, "epsilon": 1e-9},
        20: {"rtol": 1e-5, "atol": 1e-8, "equal_nan": 0.0},
        21: {
            "range_start_inclusive": -1.0,
            "range_end_inclusive": 1.0,
            "range_percentage_lt": 10.0,
            "range_percentage_gt": 60.0,
            "max_min_lt": 0.1,
            "max_min_gt": 100.0,
        },
    },
}


def main(module, root, files, work, result_file):
    api = importlib.import_module(module)
    names = [f"Default/net/Conv2D-op{number}" for number in range(int(files))]
    engine = api.DbgServices(root)
    start = time.perf_counter()
    engine.initialize("Net")
    initialize_seconds = time.perf_counter() - start
    for condition, limits in WATCHPOINTS.get(work, {}).items():
        nodes = {name: {"rank_id": [0], "root_graph_id": [0], "is_output": True} for name in names}
        parameters = [api.Parameter(name, False, value) for name, value in limits.items()]
        engine.add_watchpoint(condition, condition, nodes, parameters)
    infos = [] if work in WATCHPOINTS else [api.TensorInfo(name, 0, 1, 0, 0) for name in names]

    time.sleep(0.5)  # for a tenth of a second after NumPy's import, its idle BLAS threads spin on the other cores
    start, cpu_start = time.perf_counter(), time.process_time()
    results = engine.check_watchpoints(1) if work in WATCHPOINTS else getattr(engine, work)(infos)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start

    if work in WATCHPOINTS:
        answer = sorted((hit.name, hit.condition, hit.error_code) for hit in results)
    elif work == "read_tensors":
        answer = [(data.data_size, data.data_ptr[-8:].hex()) for data in results]
    else:
        answer = [(stats.count, stats.max_value, stats.min_value, stats.neg_zero_count) for stats in results]
    with open(result_file, "w") as file:
        json.dump({"seconds": seconds, "cpu": cpu_seconds, "initialize": initialize_seconds, "answer": answer}, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
