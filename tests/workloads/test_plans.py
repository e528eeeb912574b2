import json
from collections import Counter, defaultdict
from dataclasses import replace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from shoal.errors import UsageError
from shoal.workloads._actions import Compute, Start, Wait, transfers_in
from shoal.workloads._hugging_face import find_model
from shoal.workloads._model import PRESETS
from shoal.workloads._plan import make_workload
from shoal.workloads._step import derive_step


def workload(model, ranks=None, **settings):
    return make_workload(PRESETS[model], {key: str(value) for key, value in settings.items()}, ranks)


def calls(step, group):
    return Counter(
        (transfer.operation, transfer.size_bytes)
        for transfer in transfers_in(step)
        if transfer.group == group
    )


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Llama-3-8B", 8_030_261_248),
        ("llama3-70b", 70_553_706_496),
        ("mixtral", 46_702_792_704),
        ("DeepSeek-V3", 671_026_404_352),
    ],
)
def test_presets_have_the_published_number_of_parameters(name, parameters):
    assert find_model(name, []).parameters == parameters


LLAMA = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA |= {"intermediate_size": 14336, "vocab_size": 128256, "head_dim": None}
DEEPSEEK = {
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "intermediate_size": 18432,
}
DEEPSEEK |= {"vocab_size": 129280, "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8}
DEEPSEEK |= {
    "moe_intermediate_size": 2048,
    "first_k_dense_replace": 3,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
}
DEEPSEEK |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


@pytest.mark.parametrize(
    ("config", "preset"),
    [
        (LLAMA, "llama3-8b"),
        ({"text_config": LLAMA, "vision_config": {"hidden_size": 1}}, "llama3-8b"),
        (LLAMA | {"vocab_size": 32000, "num_local_experts": 8, "num_experts_per_tok": 2}, "mixtral-8x7b"),
        (DEEPSEEK, "deepseek-v3"),
    ],
)
def test_a_hugging_face_config_gives_the_same_model_as_its_preset(tmp_path, config, preset):
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert replace(find_model(str(tmp_path), []), name=preset) == PRESETS[preset]


def test_gpt2s_config_has_other_names_no_gate_and_a_tied_head(tmp_path):
    (path := tmp_path / "gpt2.json").write_text(
        '{"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "vocab_size": 50257}'
    )
    biases_and_positions = 12 * (9 * 768 + 2 * 768) + 768 + 1024 * 768
    assert find_model(str(path), []).parameters == 124_439_808 - biases_and_positions


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "not valid JSON"),
        pytest.param("[" * 100_000, "recursion limit", id="deep"),
        ("[]", "not a model's config.json"),
        (json.dumps(LLAMA | {"moe_num_experts": 64}), '"moe_num_experts" describes layers'),
        (json.dumps(DEEPSEEK | {"interleave_moe_layer_step": 2}), "interleave_moe_layer_step"),
        (json.dumps(LLAMA | {"mamba_d_state": 16}), "mamba_d_state"),
        ("{}", "it has no hidden_size"),
        (json.dumps(LLAMA | {"num_hidden_layers": -1}), 'num_hidden_layers: "-1" is not a whole number'),
    ],
)
def test_a_bad_config_names_its_fault(tmp_path, text, words):
    (path := tmp_path / "config.json").write_text(text)
    with pytest.raises(UsageError, match=words):
        find_model(str(path), [])


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        ("llama3-8b", {"tp": 3}, "tp=3 does not divide the 32 heads"),
        ("llama3-8b", {"tp": 4, "dp": 4, "ranks": 8}, "is 16, but there are 8 ranks"),
        ("llama3-8b", {"pp": 64}, "more than the 32 layers"),
        ("llama3-8b", {"ep": 2}, "needs a model with experts"),
        ("llama3-8b", {"sharding": "fsbp"}, 'did you mean "fsdp"'),
        ("llama3-8b", {"microbatch": 4}, 'did you mean "microbatches"'),
        ("llama3-8b", {"microbatches": 10**6}, "over the limit"),
        ("llama3-8b", {"cp": 64, "context": "ulysses"}, "does not divide a rank's 32 heads"),
        ("mixtral-8x7b", {"ep": 8, "dp": 4}, "does not divide a stage's 4 ranks"),
    ],
)
def test_a_plan_that_does_not_fit_says_why(model, settings, words):
    with pytest.raises(UsageError, match=words):
        workload(model, **settings)


def test_ulysses_exchanges_heads_and_the_ring_passes_keys_and_values():
    tokens = 8192 // 4
    queries, keys = tokens * 4096 * 2, tokens * 1024 * 2
    ulysses, ring = (
        derive_step(workload("llama3-8b", cp=4, seq=8192, context=kind), 0) for kind in ("ulysses", "ring")
    )
    assert calls(ulysses, "cp") == {("all_to_all", queries): 32 * 4, ("all_to_all", keys): 32 * 4}
    assert calls(ring, "cp") == {("send_recv", 2 * keys): 32 * (3 + 3 + 4)}
    assert sum(size * count for (_, size), count in calls(ring, "dp").items()) == 2 * 8_030_261_248


def test_experts_get_each_tokens_copies_and_sum_gradients_only_with_their_own_copies():
    step = derive_step(workload("deepseek-v3", dp=128, ep=64, seq=4096), 0)
    assert calls(step, "ep") == {("all_to_all", 4096 * 8 * 7168 * 2): 58 * 4}
    experts = 58 * 256 * 3 * 7168 * 2048
    totals = {
        group: sum(size * count for (_, size), count in calls(step, group).items())
        for group in ("dp", "expert_dp")
    }
    assert totals == {"expert_dp": 2 * experts // 64, "dp": 2 * (671_026_404_352 - experts)}


def test_zero1_scatters_and_gathers_every_weight_once_and_decoding_only_goes_forward():
    step = transfers_in(derive_step(workload("llama3-8b", dp=8, sharding="zero1", grad_dtype="fp32"), 0))
    for operation, width in (("reduce_scatter", 4), ("all_gather", 2)):
        assert (
            sum(transfer.size_bytes for transfer in step if transfer.operation == operation)
            == width * 8_030_261_248
        )
    decode = derive_step(workload("llama3-8b", tp=8, dp=2, step="decode", batch=16), 0)
    assert calls(decode, "tp") == {("all_reduce", 16 * 4096 * 2): 65, ("all_gather", 16 * 128256 * 2): 1}
    assert not calls(decode, "dp")


def test_compute_is_six_flops_per_weight_and_token_and_attention():
    step = derive_step(workload("llama3-8b", tp=2, seq=1024), 0)
    in_matmuls = 8_030_261_248 - 128256 * 4096 - 65 * 4096
    expected = 6 * 1024 * in_matmuls + 32 * 6 * 1024 * 1024 * 4096
    assert 2 * sum(action.flops for action in step if isinstance(action, Compute)) == expected


@given(
    st.fixed_dictionaries(
        {key: st.sampled_from([1, 2, 4]) for key in ("dp", "tp", "cp", "ep")}
        | {"pp": st.integers(1, 4), "microbatches": st.integers(1, 6), "sp": st.sampled_from(["on", "off"])}
        | {
            "sharding": st.sampled_from(["ddp", "zero1", "zero2", "fsdp"]),
            "step": st.sampled_from(["train", "train", "decode"]),
        }
    )
)
def test_stages_never_deadlock_and_every_start_is_waited_for(settings):
    try:
        whole = workload("tiny-moe", **settings)
    except UsageError:
        assume(False)
    steps = [derive_step(whole, stage) for stage in range(whole.plan.pp)]
    for step in steps:
        assert Counter(action for action in step if isinstance(action, Start)) == Counter(
            action.start for action in step if isinstance(action, Wait)
        )
    for group in whole.plan.groups().values():
        members = {tuple(group.members(rank)) for rank in range(whole.plan.ranks)}
        assert sorted(rank for ranks in members for rank in ranks) == list(range(whole.plan.ranks))
    # A send ends only once its receive is posted.
    queues = [[transfer for transfer in transfers_in(step) if transfer.group == "pp"] for step in steps]
    posted = defaultdict(set)
    while any(queues) or any(posted.values()):
        for stage, queue in enumerate(queues):
            if queue and not posted[stage]:
                transfer = queue.pop(0)
                posted[stage] = {(stage, stage + peer) for peer in transfer.send_to} | {
                    (stage + peer, stage) for peer in transfer.receive_from
                }
        matched = [
            message
            for stage in range(len(queues))
            for message in posted[stage]
            if all(message in posted[end] for end in message)
        ]
        assert matched
        for stage in posted:
            posted[stage] -= set(matched)
