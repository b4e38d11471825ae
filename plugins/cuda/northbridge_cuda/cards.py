"""NVIDIA cards. Memory is what CUDA reports as the total, a little under the nameplate."""

from northbridge.backend import DType, Hardware

_MIB = 1 << 20


def describe(
    card: str,
    capability: int,
    memory_bytes: int,
    multiprocessors: int,
    libraries: frozenset[str] = frozenset({"triton", "nccl"}),
) -> Hardware:
    """`capability` is 90 for compute capability 9.0."""
    # The data-centre dies have more shared memory. A block gets 1 KiB less than a multiprocessor.
    shared_kib = {75: 65, 80: 164, 87: 164, 90: 228, 100: 228, 103: 228}.get(capability, 100) - 1
    dtypes: tuple[DType, ...] = ("bfloat16", "float16", "float32")
    return Hardware(
        device="cuda",
        card=card,
        arch=f"sm{capability}",
        memory_bytes=memory_bytes,
        dtypes=dtypes if capability >= 80 else dtypes[1:],
        compute_units=multiprocessors,
        shared_memory_bytes=shared_kib * 1024,
        features=frozenset({"fp8"} if capability >= 89 else ()),
        libraries=libraries if capability >= 80 else libraries - {"triton"},
    )


CARDS = {
    card: describe(card, capability, mebibytes * _MIB, multiprocessors)
    for card, capability, mebibytes, multiprocessors in [
        ("a10g", 86, 22_502, 80),
        ("a40", 86, 45_403, 84),
        ("a100-80gb", 80, 81_050, 108),
        ("l4", 89, 22_478, 58),
        ("rtx-4090", 89, 24_080, 128),
        ("h100-80gb", 90, 81_079, 132),
        ("h200", 90, 143_156, 132),
        ("b200", 100, 182_631, 148),
        ("rtx-pro-4000", 120, 23_987, 70),
    ]
}
