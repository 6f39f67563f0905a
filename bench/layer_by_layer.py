"""A plain `forward` of an FP8 Qwen3 mixture that is too large to load. It shares no code with the engine.

transformers' own model runs each prompt whole, in float32. It has one layer, which is given each layer's weights in
turn.
"""

import copy
import json

import torch
import transformers
from safetensors import safe_open

_BLOCK = 128  # the rows and columns that share a scale


@torch.no_grad()
def last_logprobs(folder, prompts):
    """[prompts, vocabulary]: the log-probabilities of the token that follows each list of token ids."""
    config = transformers.AutoConfig.from_pretrained(folder)
    shard_of = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    one_layer = copy.deepcopy(config)
    one_layer.num_hidden_layers = 1
    del one_layer.quantization_config
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            one_layer, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    (layer,), norm = model.model.layers, model.model.norm
    layer.to_empty(device="cpu")
    norm.to_empty(device="cpu")
    rotary = type(model.model.rotary_emb)(config)

    def reader(prefix):
        """A function that reads the tensors with this prefix. Their files are mapped for as long as it is held."""
        shards = {shard for name, shard in shard_of.items() if name.startswith(prefix)}
        files = {shard: safe_open(folder / shard, "pt") for shard in shards}
        return lambda name: files[shard_of[prefix + name]].get_tensor(prefix + name)

    hidden_states = [reader("model.")("embed_tokens.weight")[prompt].float()[None] for prompt in prompts]
    for index in range(config.num_hidden_layers):
        _fill(layer, reader(f"model.layers.{index}."))
        for number, prompt in enumerate(prompts):
            positions = torch.arange(len(prompt))[None]
            hidden_states[number] = layer(
                hidden_states[number],
                attention_mask=torch.full((1, 1, len(prompt), len(prompt)), -torch.inf).triu(1),
                position_embeddings=rotary(hidden_states[number], positions),
            )
    norm.weight.copy_(reader("model.")("norm.weight"))
    last_rows, head = norm(torch.cat([each[:, -1] for each in hidden_states])), reader("lm_head.")("weight")
    return torch.cat([last_rows @ rows.float().T for rows in head.split(8192)], dim=1).log_softmax(1)


def _fill(layer, read):
    targets = {name: p for name, p in layer.named_parameters() if ".experts." not in name}
    for expert, (gate_up, down) in enumerate(zip(*layer.mlp.experts.parameters(), strict=True)):
        matrices = dict(zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True))
        targets |= {f"mlp.experts.{expert}.{name}_proj.weight": matrix for name, matrix in matrices.items()}
    for name, target in targets.items():
        if (stored := read(name)).dtype != torch.float8_e4m3fn:
            target.copy_(stored)
            continue
        # With its exponent and mantissa moved into float16's, a finite code reads as 1/256 of its value. torch's
        # own conversion would take minutes.
        shifted = stored.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
        scales = 256 * read(f"{name}_scale_inv")
        target.copy_(shifted.view(torch.float16)).view(len(scales), _BLOCK, -1, _BLOCK).mul_(scales[:, None, :, None])
