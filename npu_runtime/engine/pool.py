"""Lends out the ids of cache blocks or of state slots, and keeps released ones for later requests.

Memory comes in pages. A page belongs to one pool at a time, and is evicted as a whole once no sequence holds
any id on it. Two pools that draw on the same `Pages` therefore share one budget.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class _Page:
    number: int
    pool: "Pool"
    ids: Sequence[int]
    blank: list[int] = field(default_factory=list)  # ids that are neither held nor cached
    num_held: int = 0


class Pages:
    def __init__(self, count: int, on_handover: Callable[[int], None] = lambda number: None) -> None:
        """`on_handover` is called when a page goes to another pool than its last one."""
        self.count = count
        # With this few unheld pages left, a pool reuses the pages that it holds. Otherwise a sequence that
        # grows slowly would get each block on another page, and leave no whole page for the other pool.
        self.reserve = max(count // 4, 2)
        self._on_handover = on_handover
        self.num_unheld = count
        self._num_touched = 0
        # A stack, so that memory which was touched already is used again first.
        self.free: list[_Page] = []
        # Pages with cached contents that no sequence holds, least recently used first.
        self.evictable: OrderedDict[_Page, None] = OrderedDict()

    def take(self, pool: "Pool") -> _Page:
        """Gives an unheld page to `pool`. There must be one."""
        self.num_unheld -= 1
        if self.free:
            page = self.free.pop()
        elif self._num_touched < self.count:
            page = _Page(self._num_touched, pool, pool.ids_of(self._num_touched))
            self._num_touched += 1
        else:
            page, _ = self.evictable.popitem(last=False)
            page.pool.forget_page(page)
        if page.pool is not pool:
            page.pool = pool
            page.ids = pool.ids_of(page.number)
            self._on_handover(page.number)
        return page


class Pool:
    def __init__(self, pages: Pages, ids_of: Callable[[int], Sequence[int]]) -> None:
        self.pages = pages
        self.per_page = len(ids_of(0))
        self.ids_of = ids_of
        self._page_of: dict[int, _Page] = {}
        self._holders: dict[int, int] = {}
        self._num_held_pages = 0
        # The held pages that have blank ids.
        self._open_pages: dict[_Page, None] = {}
        # Cached ids that nobody holds, on pages where other ids are held.
        self._beside_held: dict[int, None] = {}
        self._id_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_held(self) -> int:
        return len(self._holders)

    @property
    def num_available(self) -> int:
        return (self.pages.num_unheld + self._num_held_pages) * self.per_page - len(self._holders)

    def pages_to_take(self, count: int) -> int:
        """The most unheld pages that `count` calls of `take` would use."""
        blank = sum(len(page.blank) for page in self._open_pages)
        return min(-(-max(count - blank, 0) // self.per_page), self.pages.num_unheld)

    def take(self) -> int:
        """Holds an id whose contents nobody needs. One must be available."""
        if not self._open_pages:
            if self.pages.num_unheld > (self.pages.reserve if self._beside_held else 0):
                return self._start_page()
            self.forget(self._key_of[next(iter(self._beside_held))])
        page = next(iter(self._open_pages))
        taken = page.blank.pop()
        self._page_of[taken] = page
        self._holders[taken] = 1
        page.num_held += 1
        if not page.blank:
            del self._open_pages[page]
        return taken

    def hold(self, held: int) -> None:
        """Adds a holder to an id that `find` has given."""
        if held in self._holders:
            self._holders[held] += 1
            return
        self._holders[held] = 1
        page = self._page_of[held]
        page.num_held += 1
        if page.num_held == 1:
            self._num_held_pages += 1
            self.pages.num_unheld -= 1
            del self.pages.evictable[page]
            if page.blank:
                self._open_pages[page] = None
            self._beside_held.update(dict.fromkeys(self._cached_on(page)))
        self._beside_held.pop(held, None)

    def release(self, held: int) -> None:
        self._holders[held] -= 1
        if self._holders[held]:
            return
        del self._holders[held]
        page = self._page_of[held]
        page.num_held -= 1
        if held in self._key_of:
            self._beside_held[held] = None
        else:
            page.blank.append(held)
            self._open_pages[page] = None
        if not page.num_held:
            self._retire(page)

    def find(self, key: bytes) -> int | None:
        return self._id_of.get(key)

    def publish(self, held: int, key: bytes) -> None:
        """Offers a held id's contents to later requests, unless another id has the same already."""
        if key not in self._id_of:
            self._id_of[key] = held
            self._key_of[held] = key

    def touch(self, key: bytes) -> None:
        """Marks these contents as just used, if they are still cached."""
        cached = self._id_of.get(key)
        if cached is not None and self._page_of[cached] in self.pages.evictable:
            self.pages.evictable.move_to_end(self._page_of[cached])

    def forget(self, key: bytes) -> None:
        """Evicts these contents, unless they are gone already or a sequence holds them."""
        cached = self._id_of.get(key)
        if cached is not None and cached not in self._holders:
            self.hold(cached)
            del self._id_of[key]
            del self._key_of[cached]
            self.release(cached)

    def forget_page(self, page: _Page) -> None:
        for each in page.ids:
            if each in self._key_of:
                del self._id_of[self._key_of.pop(each)]

    def _start_page(self) -> int:
        """Takes an unheld page, and holds its first id."""
        page = self.pages.take(self)
        taken, *page.blank = page.ids
        if page.blank:
            page.blank.reverse()
            self._open_pages[page] = None
        page.num_held = 1
        self._num_held_pages += 1
        self._page_of[taken] = page
        self._holders[taken] = 1
        return taken

    def _retire(self, page: _Page) -> None:
        """Makes a page that has lost its last holder free, or evictable if it has cached contents."""
        self._num_held_pages -= 1
        self.pages.num_unheld += 1
        self._open_pages.pop(page, None)
        cached = self._cached_on(page)
        for each in cached:
            del self._beside_held[each]
        if cached:
            self.pages.evictable[page] = None
        else:
            self.pages.free.append(page)

    def _cached_on(self, page: _Page) -> list[int]:
        return [each for each in page.ids if each in self._key_of]
