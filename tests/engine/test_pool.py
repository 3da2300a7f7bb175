"""Properties of the pools that lend out blocks and state slots."""

from hypothesis import given
from hypothesis import strategies as st

from npu_runtime.engine.pool import Pages, Pool

KEYS = [b"a", b"b", b"c", b"d"]


def pool_of(pages, per_page=1):
    return Pool(pages, lambda page: range(page * per_page, (page + 1) * per_page))


@given(st.data(), st.integers(1, 5), st.integers(1, 4), st.integers(1, 3))
def test_two_pools_never_lend_the_same_memory_twice_or_lose_any(data, count, blocks_per_page, slots_per_page):
    handovers = []
    pages = Pages(count, handovers.append)
    pools = [pool_of(pages, blocks_per_page), pool_of(pages, slots_per_page)]
    held, contents, owners = [], {}, {}
    for _ in range(60):
        pool, key = data.draw(st.sampled_from(pools)), data.draw(st.sampled_from(KEYS))
        action = data.draw(st.sampled_from(["take", "take", "hit", "release", "release", "forget"]))
        if action == "take" and pool.num_available:
            expected_pages = pages.num_unheld - pool.pages_to_take(1)
            taken = pool.take()
            page = taken // pool.per_page
            assert pages.num_unheld >= expected_pages
            assert (pool, taken) not in held
            assert all(each is pool for each, other in held if other // each.per_page == page)
            assert handovers == ([] if owners.get(page, pool) is pool else [page])
            if handovers:
                contents = {at: own for at, own in contents.items() if at[1] // at[0].per_page != page}
                handovers.clear()
            owners[page] = pool
            held.append((pool, taken))
            contents[pool, taken] = key
            if data.draw(st.booleans()):
                pool.publish(taken, key)
        elif action == "hit" and (found := pool.find(key)) is not None:
            assert contents[pool, found] == key
            pool.hold(found)
            held.append((pool, found))
        elif action == "release" and held:
            owner, released = held.pop(data.draw(st.integers(0, len(held) - 1)))
            owner.release(released)
        elif action == "forget":
            was_held = (pool, pool.find(key)) in held
            pool.forget(key)
            assert (pool.find(key) is not None) == was_held
        other_pages = {taken // each.per_page for each, taken in held if each is not pool}
        own = {taken for each, taken in held if each is pool}
        assert pool.num_available == (count - len(other_pages)) * pool.per_page - len(own)


def test_a_pool_takes_blank_ids_first_and_then_evicts_the_least_recently_used():
    pool = pool_of(Pages(4))
    for key, taken in [(key, pool.take()) for key in KEYS[:3]]:
        pool.publish(taken, key)
        pool.release(taken)
    pool.touch(b"a")
    pool.take(), pool.take()
    assert [pool.find(key) is not None for key in KEYS[:3]] == [True, False, True]
