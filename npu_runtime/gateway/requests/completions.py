"""The body of /v1/completions."""

from typing import Any

from pydantic import Field, StrictInt

from npu_runtime.errors import InvalidRequestError, UnsupportedRequestError
from npu_runtime.gateway.answers.completions import CompletionWriter, Echo
from npu_runtime.gateway.answers.openai import Options
from npu_runtime.gateway.job import Job
from npu_runtime.gateway.requests.body import Context, GenerationBody, Json, List
from npu_runtime.gateway.requests.tokens import check_token_ids, encode_text
from npu_runtime.sampling.params import SamplingParams

_MOST_ANSWERS = 1024
_DEFAULT_MAX_TOKENS = 16


class CompletionBody(GenerationBody):
    prompt: str | List[str] | List[StrictInt] | List[List[StrictInt]]
    max_tokens: int | None = Field(default=None, ge=0)
    echo: bool = False
    best_of: int = 1
    response_format: Json = Field(default_factory=dict)
    add_special_tokens: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def prepare(self, context: Context) -> Job:
        params = self._params(context)
        given = self._prompts()
        most = max(_MOST_ANSWERS, context.model.limits.max_n)
        if len(given) * params.n > most:
            raise InvalidRequestError(f"the prompts and 'n' ask for more than {most} answers")
        prompts = [self._token_ids(prompt, context, params) for prompt in given]
        options = Options(
            top_logprobs=params.logprobs,
            include_usage=self.stream_options.include_usage,
            continuous_usage=self.stream_options.continuous_usage_stats,
            returns_prompt_logprobs="prompt_logprobs" in context.sampling_keys,
            returns_token_ids=self.return_token_ids,
            names_tokens_by_id=self.return_tokens_as_token_ids,
        )
        echoes = [self._echo(*pair, context) for pair in zip(given, prompts, strict=True) if self.echo]
        writer = CompletionWriter(
            context.request_id, context.model_name, self.stream, options, echoes, self.max_tokens == 0
        )
        return Job.of(context.model.engine, prompts, params, self.queueing(), writer)

    def default_max_tokens(self) -> int:
        return _DEFAULT_MAX_TOKENS

    def _params(self, context: Context) -> SamplingParams:
        if self.max_tokens == 0 and not self.echo:
            raise InvalidRequestError("'max_tokens' can be 0 only with 'echo'")
        # To score a prompt alone, the engine makes one token, which the answer leaves out.
        own = {"max_tokens": 1 if self.max_tokens == 0 else self.max_tokens}
        params = self.read_params(context, own, self.response_format)
        if self.best_of not in (1, params.n):
            raise UnsupportedRequestError("'best_of' is not supported, unless it equals 'n'")
        if self.echo and params.logprobs is not None and params.prompt_logprobs is None:
            return params.model_copy(update={"prompt_logprobs": params.logprobs})
        return params

    def _prompts(self) -> list[Any]:
        """Each is a text or a list of token ids."""
        prompt = self.prompt
        is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        return [prompt] if is_one else list(prompt)

    def _token_ids(self, prompt: str | list[int], context: Context, params: SamplingParams) -> list[int]:
        if not prompt:
            raise InvalidRequestError("the prompt is empty")
        if isinstance(prompt, str):
            must_fit = self.truncate_prompt_tokens is None
            token_ids = encode_text(prompt, context, self.add_special_tokens, must_fit)
        else:
            token_ids = check_token_ids(prompt, "the prompt", context)
        return self.truncate(token_ids, context, params)

    def _echo(self, given: str | list[int], token_ids: list[int], context: Context) -> Echo:
        is_as_given = isinstance(given, str) and self.truncate_prompt_tokens is None
        text = str(given) if is_as_given else context.model.tokenizer.text_of(token_ids)
        return Echo(text, context.model.tokenizer.text_of(token_ids[:1]))
