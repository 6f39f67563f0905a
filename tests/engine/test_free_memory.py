from pathlib import Path

import pytest
import torch

from mmlu_fast.engine.runtime import sizes

MIB = 2**20
V2 = {"memory.max": 1024 * MIB, "memory.current": 900 * MIB}
V1 = {"memory.limit_in_bytes": 1024 * MIB, "memory.usage_in_bytes": 900 * MIB}
V2_CACHE = {"memory.stat": f"file {999 * MIB}\nactive_file {40 * MIB}\ninactive_file {60 * MIB}"}
V1_CACHE = {"memory.stat": f"inactive_file {MIB}\ntotal_inactive_file {60 * MIB}\ntotal_active_file {40 * MIB}"}


@pytest.mark.parametrize(
    ("membership", "folders", "free_mib"),
    [
        pytest.param("0::/", {"": V2}, 124, id="a container that other processes fill"),
        pytest.param("0::/job", {"job": V2, "other": V2 | {"memory.max": MIB}}, 124, id="nested"),
        pytest.param("0::/job/step", {"job": V2, "job/step": {"memory.max": "max"}}, 124, id="a parent's limit"),
        pytest.param("0::/job/step", {"job": V2, "job/step": V2 | {"memory.current": MIB}}, 124, id="the tighter"),
        pytest.param("0::/job", {"job": V2 | V2_CACHE}, 224, id="page cache"),
        pytest.param("0::/job", {"job": V2 | {"memory.max": MIB}}, 0, id="over the limit"),
        pytest.param("4:memory:/job\n1:cpu:/x\n0::/", {"memory/job": V1 | V1_CACHE}, 224, id="v1 nested"),
        pytest.param("4:memory:/docker/abc", {"memory": V1}, 124, id="v1 container"),
    ],
)
def test_free_memory_is_within_every_cgroups_limit(tmp_path, monkeypatch, membership, folders, free_mib):
    files = {f"sys/fs/cgroup/{folder}/{name}": text for folder in folders for name, text in folders[folder].items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    def in_the_made_up_tree(*parts):
        path = Path(*parts)
        return tmp_path / path.relative_to("/") if path.is_absolute() else path

    monkeypatch.setattr(sizes, "Path", in_the_made_up_tree)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    assert sizes.free_memory(torch.device("cpu")) == free_mib * MIB
