"""What the figures were measured on."""

import os
import platform
from pathlib import Path

from jaxbart.host import cpu_facts, cpu_features, visible_cores

THREADS = visible_cores()
VECTOR_FEATURES = ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_tile")


def describe_cpu() -> str:
    """The processor's name, generation and vector units, on which every ratio depends."""
    facts = cpu_facts()
    if "model name" not in facts:
        return f"{platform.processor() or platform.machine()}, {THREADS} threads"
    features = [name for name in VECTOR_FEATURES if name in cpu_features()]
    generation = f"family {facts.get('cpu family')}, model {facts.get('model')}"
    return f"{facts['model name']} ({generation}; {', '.join(features)}), {THREADS} threads"


def stolen_seconds() -> float:
    """How long a hypervisor has kept this machine's cores from running. Above 5%, measure again."""
    statistics = Path("/proc/stat")
    if not statistics.exists():
        return 0.0
    return int(statistics.read_text().split()[8]) / os.sysconf("SC_CLK_TCK")
