"""What a client may ask. All is checked before a step, since one that raises fails its batch."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

MAX_CHOICES = 128

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(min_length=1, max_length=1024)]
Schema = dict[str, Any]

# These change no answer. Any other field that is not declared below is refused.
_IGNORED = {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
_IGNORED |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
# Nor do these, with this value.
_NEUTRAL = {"best_of": 1, "echo": False, "suffix": "", "functions": [], "function_call": "none"}
_NEUTRAL |= {"modalities": ["text"], "verbosity": "medium"}


class Refusal(Exception):
    """A request that is answered with an error in OpenAI's form."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status


class Sampling(Struct, kw_only=True):
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Fraction = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = 0
    min_p: Fraction = 0.0
    xtc_probability: Fraction = 0.0
    xtc_threshold: Annotated[float, Meta(ge=0, le=0.5)] = 0.1
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] = {}
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    repetition_context_size: Count = 20  # For each of the three, 0 means no limit.
    presence_penalty: Penalty = 0.0
    presence_context_size: Count = 0
    frequency_penalty: Penalty = 0.0
    frequency_context_size: Count = 0
    stop_token_ids: list[Count] = []


class StreamOptions(Struct):
    include_usage: bool | None = None


class Query(Sampling, kw_only=True):
    max_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class Completion(Query, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: Count | None = 16
    logprobs: Alternatives | None = None


class Part(Struct):
    type: Literal["text", "refusal"]
    text: str = ""
    refusal: str = ""


class Called(Struct):
    name: str
    arguments: str


class ToolCall(Struct):
    id: str
    function: Called


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    def __post_init__(self) -> None:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a message of the {self.role} needs content")

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.text or part.refusal for part in self.content)
        return self.content or ""


class Function(Struct, omit_defaults=True):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


class OneTool(Struct, tag="function"):
    function: Function


class Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class SomeTools(Struct, tag="allowed_tools"):
    allowed_tools: Allowed


class NamedSchema(Struct):
    schema: Schema = {}


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def __post_init__(self) -> None:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("this type needs the field json_schema")

    @property
    def schema(self) -> Schema | None:
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.schema
        return {"type": "object"} if self.type == "json_object" else None


class Chat(Query, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | OneTool | SomeTools = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = msgspec.field(default_factory=ResponseFormat)
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true", "top_logprobs")

    def choose_tools(self) -> tuple[list[Function], bool]:
        """Those that the model may call, and whether it must."""
        known = {tool.function.name: tool.function for tool in self.tools}
        match self.tool_choice:
            case OneTool(function):
                names, mode = [function.name], "required"
            case SomeTools(allowed):
                names, mode = [tool.function.name for tool in allowed.tools], allowed.mode
            case str(mode):
                names = [] if mode == "none" else list(known)
        if unknown := [name for name in names if name not in known]:
            raise Refusal(f"tool_choice names {unknown[0]!r}, which is not in tools", "tool_choice")
        if mode == "required" and not names:
            raise Refusal("tool_choice requires a call, but there are no tools", "tool_choice")
        return [known[name] for name in names], mode == "required"


Q = TypeVar("Q", bound=Query)


def parse(kind: type[Q], body: bytes) -> Q:
    try:
        given = msgspec.json.decode(body, type=dict[str, Any])
        given = {name: value for name, value in given.items() if value is not None}
        for name in sorted(given.keys() - _IGNORED - set(kind.__struct_fields__)):
            if given[name] != _NEUTRAL.get(name):
                raise Refusal(f"{name} is not supported; leave it out", name, "unknown_parameter")
        return msgspec.convert(given, kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        place = re.search(r"at `\$\.(.*)`$|required field `(.*)`$", str(error))
        raise Refusal(f"the body is not valid: {error}", place and (place[1] or place[2])) from None
