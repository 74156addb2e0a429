"""Runs vLLM's engine one step at a time.

Nothing writes to the KV cache or the capture buffers between two steps. The attention of each new token can therefore
be replayed then, even for a request that has just finished and released its blocks.
"""

from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind
from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

from livesub.models.decoding.decoding_state import DecodingState
from livesub.mt_engine.vllm.messages import EngineArguments, EngineRequest, RequestFailure, StepOutput, StepOutputs
from livesub.mt_engine.vllm.options import SPECULATIVE_METHOD
from livesub.mt_engine.vllm.speculator import HintSpeculatorConfig, set_speculative_tokens


class EngineDriver:
    def __init__(self, engine_args: EngineArguments) -> None:
        register_speculative_method(SPECULATIVE_METHOD, HintSpeculatorConfig)
        self._engine = LLMEngine.from_engine_args(EngineArgs(**engine_args))
        self._worker = self._engine.model_executor.driver_worker.worker
        self._running: dict[int, tuple[str, DecodingState]] = {}  # By request id: vLLM's own id, and the state.

    @property
    def is_idle(self) -> bool:
        return not self._running

    def handle_request(self, request: EngineRequest) -> RequestFailure | None:
        """Start or cancel a decoding. Return a failure if the request is rejected."""
        if (decoding := request.decoding) is None:
            self._abort_request(request.request_id)
            return None
        if unknown_heads := set(decoding.heads) - set(self._worker.heads):
            return RequestFailure(f"heads {sorted(unknown_heads)} are not captured")
        try:
            params = SamplingParams(
                temperature=0,
                max_tokens=decoding.max_new_tokens,
                repetition_penalty=decoding.repetition_penalty,
                logprobs=0,
                ignore_eos=True,  # `decoding` applies its stop tokens, which may be more than vLLM allows.
                detokenize=False,
                output_kind=RequestOutputKind.DELTA,
            )
            vllm_id = self._engine.add_request(str(request.request_id), tokens_input(decoding.prompt), params)
        except (ValueError, VLLMClientError) as error:
            return RequestFailure.from_exception(error)
        self._running[request.request_id] = vllm_id, decoding
        return None

    def run_step(self) -> StepOutputs:
        deltas = {int(result.request_id): result.outputs[0] for result in self._engine.step()}
        query_positions = {}
        for request_id, delta in deltas.items():
            vllm_id, decoding = self._running[request_id]
            if decoding.heads:
                start = len(decoding.prompt) + len(decoding.output) - 1  # This query predicted the first new token.
                query_positions[vllm_id] = range(start, start + len(delta.token_ids))
        attention = self._worker.compute_attention(query_positions)

        outputs: StepOutputs = {}
        unfinished = {}
        for request_id, delta in deltas.items():
            vllm_id, decoding = self._running[request_id]
            tokens = list(delta.token_ids)
            log_probs = [scores[token].logprob for token, scores in zip(tokens, delta.logprobs, strict=True)]
            indices = [self._worker.heads.index(head) for head in decoding.heads]
            outputs[request_id] = StepOutput(tokens, log_probs, attention[vllm_id][:, indices] if indices else None)
            StepOutput(tokens, log_probs, None).update_decoding(decoding)
            if decoding.finished:
                self._abort_request(request_id)
            else:
                unfinished[vllm_id] = decoding
        set_speculative_tokens(self._worker.model_runner, unfinished)
        return outputs

    def _abort_request(self, request_id: int) -> None:
        if self._running.pop(request_id, None):
            self._engine.abort_request([str(request_id)])
