"""`download=False`, and what is fetched when, against a stand-in for the hub."""

import itertools
import threading

import pytest
import torch
from huggingface_hub import constants, snapshot_download

from mmlu_fast import evaluate
from mmlu_fast.engine.memory import saved_wave
from mmlu_fast.engine.model import checkpoint
from mmlu_fast.engine.storage import hub as ranges
from mmlu_fast.engine.storage.stored import read_whole
from mmlu_fast.errors import BudgetError, ModelError
from tests.data.conftest import allowed_addresses, hub  # noqa: F401
from tests.data.stand_in_hub import StandInStorage
from tests.engine.test_streaming import BY_NAME, CPU
from tests.tiny import assert_scores, make_model, own_logprobs, saved

NAME, COMMIT = "us/tiny", "a" * 40


@pytest.fixture
def publish(hub, tokenizer, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setitem(ranges._RETRIES, "base_wait_time", 0)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # it remembers the endpoint

    def run(model, commit=COMMIT, **options):
        folder = saved(model, tokenizer, tmp_path / commit, **{"max_shard_size": "60KB"} | options)
        hub.publish(NAME, commit, {path.name: path.read_bytes() for path in folder.iterdir()})
        return hub

    return run


@pytest.fixture
def storage(hub, allowed_addresses, monkeypatch):  # noqa: F811
    """The hub keeps its shards on another host, and the user has a token."""
    hub.storage = server = StandInStorage(hub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    allowed_addresses |= {(host, server.server_port) for host in ("localhost", "127.0.0.1", "::1")}
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    yield server
    server.shutdown()
    server.server_close()


def look_ups(server, name):
    return sum(path.endswith(f"/{name}") for _, path in server.requests)


def weights_on_disk(tmp_path):
    return list((tmp_path / "cache").rglob("*.safetensors"))


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("name", ["Llama, SmolLM2", "Qwen3-MoE", "Flan-T5"])
def test_no_weights_are_kept(publish, tokenizer, tmp_path, request, name, streams):
    model = BY_NAME[name].model()
    publish(model, max_shard_size="1GB" if name == "Flan-T5" else "60KB")
    streams and request.getfixturevalue("never_resident")
    result = evaluate(NAME, download=False, max_memory="256MiB", max_length=2048, **CPU)
    assert result.stats.streamed == streams and result.model.revision == COMMIT and not weights_on_disk(tmp_path)
    assert_scores(result, own_logprobs(model, tokenizer))


def test_a_tied_head_is_counted_once(publish):
    publish(model := make_model("llama", tie_word_embeddings=True))
    assert evaluate(NAME, download=False, **CPU).model.parameters == model.num_parameters()


def test_a_layer_is_fetched_once_and_from_one_commit(publish, storage, tokenizer, never_resident):
    model = make_model("llama", num_hidden_layers=12, intermediate_size=512)
    server = publish(model, max_shard_size="500KB")
    server.mishap = lambda: server.commits[NAME].setdefault("b" * 40, {}) and None  # main moves on
    assert_scores(evaluate(NAME, download=False, max_memory="256MiB", **CPU), own_logprobs(model, tokenizer), 1e-3)
    assert sum(server.ranges) < 1.2 * sum(p.nbytes for p in model.parameters())
    assert {look_ups(server, name) for name in server.commits[NAME][COMMIT] if name.endswith(".safetensors")} == {1}
    assert "Bearer hf_made_up" in server.tokens and storage.tokens == {None}


def test_a_file_is_looked_up_again_when_its_link_expires(publish, storage, llama, monkeypatch):
    monkeypatch.setattr(ranges, "_MOST_BYTES", 2**12)
    server, name = publish(llama, max_shard_size="1GB"), "lm_head.weight"
    head = ranges.HubFile(NAME, COMMIT, "model.safetensors").tensors()[name]
    for expiries in range(3):
        assert torch.equal(read_whole([head])[head], llama.get_parameter(name))
        assert look_ups(server, "model.safetensors") == 1 + expiries
        storage.links.clear()
    assert len(server.ranges) > 60 and storage.tokens == {None}

    server.mishap = lambda: 403
    with pytest.raises(ModelError, match=r"(?s)cannot read model\.safetensors of us/tiny.*403") as caught:
        read_whole([head])
    assert "Signature" not in str(caught.value)


def test_a_hub_that_serves_a_file_itself_gets_the_token(publish, storage, llama):
    server = publish(llama, max_shard_size="1GB")
    server.storage = None
    assert "lm_head.weight" in ranges.HubFile(NAME, COMMIT, "model.safetensors").tensors()
    assert server.tokens == {"Bearer hf_made_up"}


def test_a_dropped_connection_or_a_429_is_retried(publish, llama, tokenizer, never_resident):
    mishaps = itertools.chain([429, "drop", 503], [None] * 20, ["drop", 429])
    publish(llama).mishap = lambda: next(mishaps, None)
    assert_scores(evaluate(NAME, download=False, max_memory="256MiB", **CPU), own_logprobs(llama, tokenizer))


def test_a_lasting_failure_is_named_and_the_run_resumes(publish, tokenizer, tmp_path, never_resident, monkeypatch):
    monkeypatch.setattr(saved_wave, "SECONDS_BETWEEN", 0)
    model, settings = make_model("llama", num_hidden_layers=12, intermediate_size=512), {"output": tmp_path / "run"}
    server, size = publish(model, max_shard_size="500KB"), sum(p.nbytes for p in model.parameters())
    server.mishap = lambda: 503 if sum(server.ranges) > 0.7 * size else None
    with pytest.raises(ModelError, match=r"cannot read model-0.* of us/tiny from the hub: .*503"):
        evaluate(NAME, download=False, max_memory="256MiB", **CPU | settings)
    server.mishap, server.ranges = lambda: None, []
    result = evaluate(NAME, download=False, max_memory="256MiB", **CPU | settings)
    assert sum(server.ranges) < 0.6 * size
    assert_scores(result, own_logprobs(model, tokenizer), 1e-3)


def test_a_truncated_shard_is_named(publish, llama):
    files = publish(llama).commits[NAME][COMMIT]
    shard = max(name for name in files if name.endswith(".safetensors"))
    files[shard] = files[shard][:-5]
    with pytest.raises(ModelError, match=f"{shard} of us/tiny is truncated"):
        evaluate(NAME, download=False, **CPU)


@pytest.mark.parametrize("name", ["Qwen3.5", "Jamba"])
def test_what_cannot_fit_is_refused_before_any_shard_is_fetched(publish, name):
    server = publish(BY_NAME[name].model())
    with pytest.raises(BudgetError, match="the least that works"):
        evaluate(NAME, max_memory="10KiB", **CPU)
    assert not [path for _, path in server.requests if "safetensors" in path]


def test_shards_are_fetched_side_by_side_at_the_resolved_commit(publish, llama, tokenizer, monkeypatch):
    server, own, both, count = (
        publish(llama),
        checkpoint.Checkpoint.file,
        threading.Barrier(2, timeout=20),
        itertools.count(),
    )

    def file(self, name):
        if name.startswith("model-0") and next(count) < 2:
            both.wait()
        return own(self, name)

    monkeypatch.setattr(checkpoint.Checkpoint, "file", file)
    assert_scores(evaluate(NAME, **CPU), own_logprobs(llama, tokenizer))
    assert {path.split("/")[4] for _, path in server.requests if path.endswith(".safetensors")} == {COMMIT}


@pytest.mark.parametrize("download", [True, False])
def test_two_models_in_one_repository_are_refused(publish, download):
    server = publish(make_model("llama", seed=1), "b" * 40, max_shard_size="1GB")
    publish(make_model("llama"))
    server.commits[NAME][COMMIT]["model.safetensors"] = server.commits[NAME]["b" * 40]["model.safetensors"]
    with pytest.raises(ModelError, match="two different sets of weights"):
        evaluate(NAME, download=download, **CPU)


@pytest.mark.parametrize("pickled", [False, True])
def test_a_downloaded_repository_is_scored_offline(publish, llama, tokenizer, tmp_path, monkeypatch, pickled):
    files = publish(llama).commits[NAME][COMMIT]
    if pickled:
        torch.save(llama.state_dict(), tmp_path / "pickle")
        files["pytorch_model.bin"] = (tmp_path / "pickle").read_bytes()
        for name in [name for name in files if "safetensors" in name]:
            del files[name]
    snapshot_download(NAME, endpoint=constants.ENDPOINT)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_scores(evaluate(NAME, **CPU), own_logprobs(llama, tokenizer))
