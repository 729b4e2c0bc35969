"""The pages of the KV cache, which sequences share by reference counts (PagedAttention; Kwon et al., 2023)."""

from collections.abc import Iterable


class PagePool:
    """The account of which pages are in use. A page holds `page_size` tokens, in every layer."""

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages = pages
        self.page_size = page_size
        self._free = list(reversed(range(pages)))
        self._references = [0] * pages

    @property
    def free(self) -> int:
        return len(self._free)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def allocate(self) -> int:
        page = self._free.pop()
        self._references[page] = 1
        return page

    def share(self, pages: list[int]) -> list[int]:
        """A second reference to each of `pages`."""
        for page in pages:
            self._references[page] += 1
        return list(pages)

    def is_shared(self, page: int) -> bool:
        return self._references[page] > 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._references[page] -= 1
            if not self._references[page]:
                self._free.append(page)
