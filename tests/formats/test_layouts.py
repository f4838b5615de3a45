import pytest

from dumpwatch.sources import layouts


def parts(path):
    return tuple(filter(None, path.split("/")))


@pytest.mark.parametrize(
    ("path", "rank", "graph", "iteration", "timed", "worker"),
    [
        ("", 0, 0, None, False, ""),
        ("rank_3/Net/2/17", 3, 2, 17, True, ""),
        ("rank_3/debug_files/17", 3, 0, 17, True, ""),
        ("rank_3/debug_files", 3, 0, None, True, ""),
        ("rank_1/20250102030405/step_4", 1, 0, 4, True, ""),
        ("4/20240102030405/6/kernel_graph_0/2/0", 6, 2, 4, True, ""),
        ("0/20240102030405/6/kernel_graph_0/2/9", 6, 2, 9, True, ""),
        ("20240102030405/6/model/2/9", 6, 2, 9, True, ""),
        ("step12/rank5", 5, 0, 12, False, ""),
        ("step12/rank", 0, 0, 12, False, ""),
        ("step12/proc991", 0, 0, 12, False, "proc991"),
        ("rank_2/step_7", 2, 0, 7, False, ""),
        ("rank2", 2, 0, None, False, ""),
    ],
)
def test_a_path_gives_its_place_and_every_folder_above_leads_there(path, rank, graph, iteration, timed, worker):
    place = layouts.locate(parts(path))
    assert (place.rank, place.graph, place.iteration, place.timed, place.worker) == (
        rank,
        graph,
        iteration,
        timed,
        worker,
    )
    for depth in range(len(parts(path))):
        assert layouts.leads_on(parts(path)[:depth])
        assert layouts.rank_of(parts(path)[:depth]) in (None, rank)


@pytest.mark.parametrize(
    "path",
    [
        *("rank_0/Net/0/constants", "rank_0/Net/0/init", "rank_0/graphs", "rank_0/.dump_metadata"),
        *("step0/rank0/dump_tensor_data", "run1", "run1/rank_0/Net/0/0", "rank_0/Net/0/0/0", "rank_٣"),
    ],
)
def test_other_folders_hold_nothing(path):
    assert layouts.locate(parts(path)) is None
    assert not layouts.leads_on(parts(path))


def test_the_order_files_announce_the_folders_in_use(tmp_path):
    assert layouts.announced(str(tmp_path), 0) == []
    for folder in ("execution_order", "Net/0/1", "Net/0/2", "Net/1/5"):
        (tmp_path / "rank_0" / folder).mkdir(parents=True)
    orders = tmp_path / "rank_0/execution_order"
    (orders / "ms_global_execution_order_graph_0.csv").write_text("0\n" * 1000 + "2\r\n1\r\n")
    (orders / "ms_global_execution_order_graph_1.csv").write_text("../../..\n")
    (orders / "ms_global_execution_order_graph_2.csv").mkdir()
    assert layouts.announced(str(tmp_path), 0) == [("rank_0", "Net", "0", "1")]
