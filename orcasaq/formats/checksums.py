"""CRC-32s of tensors that are read or written in parts, in any order."""

from dataclasses import dataclass, field

from zlib_ng import zlib_ng

from .safetensors import Stored


@dataclass
class Share:
    """What some ranges of a tensor add to its CRC-32.

    `crc` and `edges` combine by XOR, so ranges that meet lose their common edge. Ranges cover the tensor exactly once
    if its two ends are the only edges left, and their bytes add up to its size.
    """

    crc: int = 0
    edges: set[int] = field(default_factory=set)
    nbytes: int = 0

    def ranges(self) -> list[tuple[int, int]]:
        edges = sorted(self.edges)
        return list(zip(edges[::2], edges[1::2]))


@dataclass
class Checksums:
    """Shares, by tensor name."""

    shares: dict[str, Share] = field(default_factory=dict)

    def add(self, tensor: Stored, offset: int, length: int, crc: int) -> None:
        """`crc` is that of `length` bytes, which lie `offset` bytes into the tensor."""
        bytes_after = tensor.nbytes - offset - length
        shifted = zlib_ng.crc32_combine(crc, 0, bytes_after) if bytes_after else crc
        self._combine(tensor.name, shifted, {offset, offset + length}, length)

    def update(self, other: Checksums) -> None:
        for name, share in other.shares.items():
            self._combine(name, share.crc, share.edges, share.nbytes)

    def covers(self, tensor: Stored) -> bool:
        nbytes = tensor.nbytes
        share = self.shares.get(tensor.name) or Share()
        return share.nbytes == nbytes and (share.edges == {0, nbytes} or nbytes == 0)

    def crc(self, tensor: Stored) -> int:
        """The whole tensor's."""
        if not self.covers(tensor):
            raise RuntimeError(f"not every byte of {tensor} was counted exactly once")
        return self.shares[tensor.name].crc if tensor.nbytes else 0

    def _combine(self, name: str, crc: int, edges: set[int], nbytes: int) -> None:
        share = self.shares.get(name)
        if share is None:
            self.shares[name] = Share(crc, set(edges), nbytes)
        else:
            share.crc ^= crc
            share.edges ^= edges
            share.nbytes += nbytes
