"""A radix tree of the token sequences whose keys and values are cached, with least-recently-used eviction."""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from probestore.engine.prefix_trie import common_length
from probestore.engine.slot_allocator import SlotAllocator
from probestore.models.tokenizer import TokenIds


@dataclass(slots=True)
class Segment:
    """The tokens that one step computed for one sequence. An early exit leaves the upper layers unwritten."""

    allocation_id: int
    layer_count: int


@dataclass(eq=False, slots=True)
class CacheNode:
    token_ids: TokenIds
    slot: int
    segment: Segment
    parent: CacheNode | None
    reference_count: int = 0
    children: dict[int, CacheNode] = field(default_factory=dict)  # by first token

    def get_path(self) -> list[CacheNode]:
        """This node and its ancestors, without the root."""
        path, node = [], self
        while node.parent is not None:
            path.append(node)
            node = node.parent
        return path

    def get_spans(self) -> list[int]:
        """Alternating first slots and lengths, from the root down.

        Spans merge only within one allocation. Attention rounds span by span, so merging accidental neighbours would
        make a result depend on the allocator's history.
        """
        spans: list[int] = []
        allocation_id = None
        for node in reversed(self.get_path()):
            if node.segment.allocation_id == allocation_id:
                spans[-1] += len(node.token_ids)
            else:
                spans += node.slot, len(node.token_ids)
            allocation_id = node.segment.allocation_id
        return spans


class PrefixCache:
    """Unreferenced nodes stay cached, up to `retained_slot_count` slots, until their slots are needed."""

    def __init__(self, allocator: SlotAllocator, retained_slot_count: int, layer_count: int) -> None:
        self._allocator, self._retained_slot_count = allocator, retained_slot_count
        self.root = CacheNode(np.empty(0, np.int32), 0, Segment(-1, layer_count), None)
        # Least recently used first. A node is released after its descendants, so the first entry is always a leaf.
        self._evictable: OrderedDict[CacheNode, None] = OrderedDict()
        self.evictable_slot_count = 0

    def acquire(self, token_ids: TokenIds, layer_count: int) -> tuple[CacheNode, int]:
        """Reference the longest prefix that is cached with `layer_count` layers. Returns its last node and length."""
        node, length = self.root, 0
        while length < len(token_ids) and (child := self.find_child(node, token_ids[length], layer_count)):
            matched = common_length(child.token_ids, token_ids[length:])
            if child in self._evictable and matched == len(child.token_ids):
                del self._evictable[child]
            self.evictable_slot_count -= 0 if child.reference_count else matched
            node = child if matched == len(child.token_ids) else self._split(child, matched)
            node.reference_count += 1
            length += matched
        return node, length

    def release(self, last_node: CacheNode) -> None:
        for node in last_node.get_path():
            node.reference_count -= 1
            if not node.reference_count:
                self._evictable[node] = None
                self.evictable_slot_count += len(node.token_ids)

    @staticmethod
    def find_child(node: CacheNode, token: int, layer_count: int) -> CacheNode | None:
        child = node.children.get(int(token))
        return child if child is not None and child.segment.layer_count >= layer_count else None

    @staticmethod
    def insert(parent: CacheNode, token_ids: TokenIds, slot: int, allocation_id: int) -> CacheNode:
        """Take over these slots, and extend the caller's reference to them. A shallower entry becomes unreachable."""
        node = CacheNode(token_ids.copy(), slot, Segment(allocation_id, parent.segment.layer_count), parent, 1)
        parent.children[int(token_ids[0])] = node
        return node

    def allocate(self, count: int) -> int | None:
        """`SlotAllocator.allocate`, evicting as needed."""
        self.evict(self._retained_slot_count)
        while (slot := self._allocator.allocate(count)) is None and self._evictable:
            self._evict_oldest()
        return slot

    def evict(self, retained_slot_count: int = 0) -> None:
        while self.evictable_slot_count > retained_slot_count:
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        node, _ = self._evictable.popitem(last=False)
        assert node.parent is not None
        if node.parent.children.get(first_token := int(node.token_ids[0])) is node:
            del node.parent.children[first_token]
        self.evictable_slot_count -= len(node.token_ids)
        self._allocator.free(node.slot, len(node.token_ids))

    @staticmethod
    def _split(node: CacheNode, length: int) -> CacheNode:
        """Move the first `length` tokens into a new parent, so that references to `node` keep their meaning."""
        assert node.parent is not None
        head = CacheNode(node.token_ids[:length], node.slot, node.segment, node.parent, node.reference_count)
        node.parent.children[int(node.token_ids[0])] = head
        node.token_ids, node.slot, node.parent = node.token_ids[length:], node.slot + length, head
        head.children[int(node.token_ids[0])] = node
        return head
