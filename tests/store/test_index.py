from concurrent.futures import ThreadPoolExecutor

from pulse_p2p.store import state
from pulse_p2p.store.index import Index


def test_threads_that_share_an_index_each_get_their_own_setting(tmp_path):
    index = Index(tmp_path / "index.sqlite")
    keys = [state.Key(f"key {number}", int, -1) for number in range(4)]
    index.set(*(key(number) for number, key in enumerate(keys)))
    with ThreadPoolExecutor(len(keys)) as pool:
        found = list(pool.map(lambda key: {index.get(key) for _ in range(10_000)}, keys))
    assert found == [{0}, {1}, {2}, {3}]
