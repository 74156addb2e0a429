"""The Llama, SmolLM3, Qwen3, Gemma-3 and Gemma-4 decoders as a short sequence of fused operations.

It uses the modules of the transformers model, so it needs no compilation and no second copy of the weights. Once
the last keys are cached, only the logit rows continue: in Gemma-4 E4B, other tokens skip 19 of 42 layers.
"""

from dataclasses import replace
from typing import Any

import torch

from livesub.models.accel.fused_linear import get_fused_projection
from livesub.models.decoding.kv_cache import CacheLayout, LayerSpec
from livesub.models.decoding.operations import ACTIVATIONS, Operations, RmsNorm
from livesub.models.decoding.packed_attention import probe_layers

MODEL_TYPES = ("llama", "smollm3", "qwen3", "gemma3_text", "gemma4_text")


def _get_activation(config: Any) -> str:
    return str(getattr(config, "hidden_activation", None) or config.hidden_act)


def _convert_norm(module: Any, config: Any) -> RmsNorm:
    weight = module.weight.detach().float()
    return RmsNorm(weight + 1 if config.model_type == "gemma3_text" else weight, config.rms_norm_eps)


class _Layer:
    def __init__(self, layer: Any, spec: LayerSpec, writes_cache: bool, config: Any) -> None:
        def get_norm(name: str) -> RmsNorm | None:
            return _convert_norm(getattr(layer, name), config) if hasattr(layer, name) else None

        attention = layer.self_attn
        self.qkv = get_fused_projection(attention, "q_proj", "k_proj", "v_proj") if writes_cache else attention.q_proj
        self.output, self.down = attention.o_proj, layer.mlp.down_proj
        self.gate_up = get_fused_projection(layer.mlp, "gate_proj", "up_proj")
        self.input_norm = _convert_norm(layer.input_layernorm, config)
        # Gemma also normalises each block's output, and Llama's norm of this name is the MLP's input norm.
        self.attention_output_norm = get_norm("post_attention_layernorm")
        self.mlp_input_norm = get_norm("pre_feedforward_layernorm")
        self.mlp_output_norm = get_norm("post_feedforward_layernorm")
        if not self.mlp_input_norm:
            self.attention_output_norm, self.mlp_input_norm = None, self.attention_output_norm
        self.head_norm = None
        if hasattr(attention, "q_norm"):
            weights = [_convert_norm(attention.q_norm, config).weight] * spec.head_count
            if writes_cache:
                weights += [_convert_norm(attention.k_norm, config).weight] * spec.kv_head_count
                if hasattr(attention, "v_norm"):
                    weights += [torch.ones_like(weights[0])] * spec.kv_head_count
            self.head_norm = RmsNorm(torch.stack(weights), config.rms_norm_eps)
        # Gemma-4's per-layer embeddings.
        self.embedding_gate: Any = getattr(layer, "per_layer_input_gate", None)
        self.embedding_output: Any = getattr(layer, "per_layer_projection", None)
        self.embedding_norm = get_norm("post_per_layer_input_norm")
        self.scale = float(getattr(layer, "layer_scalar", 1))


class FusedDecoder:
    can_move_keys = True

    def __init__(self, model: Any, context_length: int) -> None:
        self._model, self._output_layer, config = model.model, model.lm_head, model.config
        specs, rope_tables = probe_layers(model), {}
        for index, layer in enumerate(self._model.layers):
            if getattr(layer.self_attn, "use_rope", True):  # Every fourth layer of SmolLM3 has none.
                layer_type = config.layer_types[index] if config.model_type.startswith("gemma") else None
                specs[index] = replace(specs[index], rope_type=(rope_type := layer_type or "default"))
                if rope_type not in rope_tables:
                    rope_tables[rope_type] = self._build_rope_table(context_length, layer_type)
        self.layout = CacheLayout(specs, rope_tables, self._model.norm.weight.new_empty(0))
        self._layers = [
            _Layer(layer, spec, spec.kv_layer == index, config)
            for index, (layer, spec) in enumerate(zip(self._model.layers, specs, strict=True))
        ]
        self._next_norms = [*(layer.input_norm for layer in self._layers[1:]), _convert_norm(self._model.norm, config)]
        self._last_kv_layer = max(self.layout.offsets)
        self._activation = _get_activation(config)
        self._logit_cap = getattr(config, "final_logit_softcapping", None)

    @staticmethod
    def supports_model(config: Any) -> bool:
        variants = "enable_moe_block", "attention_k_eq_v"
        return (
            config.model_type in MODEL_TYPES
            and _get_activation(config) in ACTIVATIONS
            and not any(getattr(config, name, False) for name in variants)
        )

    def compute_logits(self, operations: Operations) -> torch.Tensor:
        inputs = operations.inputs
        hidden = self._model.embed_tokens(inputs["tokens"])
        if "embeddings" in inputs:
            numbers = inputs["embedding_numbers"]
            hidden = torch.where(numbers[:, None] > 0, inputs["embeddings"][numbers - 1], hidden)
        layer_embeddings = []  # At most one tensor [token, layer, width].
        if self._layers[0].embedding_gate:
            looked_up = self._model.get_per_layer_inputs(inputs["tokens"][None], hidden[None])
            layer_embeddings = [self._model.project_per_layer_inputs(hidden[None], looked_up)[0]]
        normalised = self._layers[0].input_norm(hidden)
        for index, layer in enumerate(self._layers):
            vectors = operations.apply_linear(layer.qkv, normalised)
            vectors = vectors.unflatten(1, (-1, self.layout.layers[index].head_dim))
            queries = operations.store_keys(index, vectors, layer.head_norm)
            if index == self._last_kv_layer:
                queries, hidden, *layer_embeddings = operations.select_logit_rows(queries, hidden, *layer_embeddings)
            update = operations.apply_linear(layer.output, operations.compute_attention(index, queries))
            hidden, normalised = operations.add_residual(
                hidden, update, layer.attention_output_norm, layer.mlp_input_norm
            )
            gated = operations.apply_gated_linear(layer.gate_up, normalised, self._activation)
            update, norm = operations.apply_linear(layer.down, gated), layer.mlp_output_norm
            if layer_embeddings:
                hidden, _ = operations.add_residual(hidden, update, norm, None)
                factor = layer_embeddings[0][:, index]
                gated = operations.apply_gated_linear(layer.embedding_gate, hidden, self._activation, factor)
                update, norm = operations.apply_linear(layer.embedding_output, gated), layer.embedding_norm
            hidden, normalised = operations.add_residual(hidden, update, norm, self._next_norms[index], layer.scale)
        logits = operations.apply_linear(self._output_layer, normalised)
        return logits.div_(self._logit_cap).tanh_().mul_(self._logit_cap) if self._logit_cap else logits

    def _build_rope_table(self, context_length: int, layer_type: str | None) -> torch.Tensor:
        """Return [cos or sin, position, dim] in float32, with the first half of sin negated."""
        positions = torch.arange(context_length, device=self._model.device)[None]
        table = torch.cat(self._model.rotary_emb(positions.float(), positions, *filter(None, [layer_type])))
        table[1, :, : table.shape[2] // 2] *= -1
        return table
