"""The requests that the APIs refuse with a 400, as pure functions. They follow the vendors' documentation."""

import re
from collections.abc import Iterator
from typing import Any

from remit.testing.api.claude_tools import hosted_problems
from remit.testing.api.prompt import THINKING, Json, Signer, blocks_of, prompt_blocks

_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")
_PROPERTY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_MOST_GRAMMAR_FIELDS = 200  # The real limit is not published.
_ALWAYS_THINKS = re.compile(r"claude-(opus-5-\d|sonnet-5-\d|fable-5-\d)")
_TAKES_THINKING_BUDGET = re.compile(r"claude-\w+-4-[56]")
_TAKES_SAMPLING = re.compile(r"claude-(3|\w+-4-[0-6])")
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_FIELDS = {
    "text": {"text", "citations"},
    "thinking": {"thinking", "signature"},
    "redacted_thinking": {"data"},
    "tool_use": {"id", "name", "input", "caller", "toolset_name"},
    "server_tool_use": {"id", "name", "input", "caller"},
    "tool_result": {"tool_use_id", "content", "is_error", "status", "toolset_name"},
}
_ONLY_FROM = dict.fromkeys(("tool_use", *THINKING), "assistant") | dict.fromkeys(
    ("tool_result", "document", "image"), "user"
)
_UNSUPPORTED_KEYWORDS = {"oneOf", "not", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_UNSUPPORTED_KEYWORDS |= {"minLength", "maxLength", "maxItems"}


class InvalidRequest(ValueError):
    """The API would answer this request with a 400."""


def check_request(body: Json, betas: str = "") -> None:
    """Raise `InvalidRequest` if the Messages API would refuse this body. Only `messages` is required.

    `betas` is the value of the `anthropic-beta` header.
    """
    require(body.get("messages"), "messages: at least one message is required")
    _check_parameters(body)
    if "interleaved-thinking" not in betas and "max_tokens" in body:
        thought = body.get("thinking", {}).get("budget_tokens", -1)
        require(thought < body["max_tokens"], "`max_tokens` must be greater than `thinking.budget_tokens`")
    _check_tools(body)
    _check_messages(body["messages"])
    for problem in hosted_problems(body):
        raise InvalidRequest(problem)
    _check_breakpoints(body)
    _check_thinking(body)


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidRequest(message)


def _check_parameters(body: Json) -> None:
    model = body.get("model", "")
    for name in ("temperature", "top_p", "top_k"):
        require(name not in body or _TAKES_SAMPLING.match(model), f"{name}: not supported")
    require(0 <= body.get("max_tokens", 1) <= 128_000, "max_tokens: must be between 0 and 128000")
    thinking = body.get("thinking", {}).get("type")
    require(thinking != "enabled" or _TAKES_THINKING_BUDGET.match(model), "thinking.type: use `adaptive`")
    if _ALWAYS_THINKS.match(model):
        require(thinking != "disabled", f"thinking.type: {model} does not take `disabled`")
        require(body.get("tool_choice", {}).get("type") not in ("any", "tool"), "tool_choice: cannot be forced")
    config = body.get("output_config", {})
    require(config.get("effort", "low") in ("low", "medium", "high", "xhigh", "max"), "output_config.effort: unknown")
    strict = [tool["input_schema"] for tool in body.get("tools", ()) if tool.get("strict")]
    require(len(strict) <= 20, "tools: at most 20 may be strict")
    schemas = strict + ([config["format"]["schema"]] if "format" in config else [])
    fields = [field for schema in schemas for field in _strict_fields(schema, schema, ())]
    require(len(fields) <= _MOST_GRAMMAR_FIELDS, "The compiled grammar is too large. Simplify your tool schemas.")
    is_old_on_bedrock = re.search(r"anthropic\.claude-(3|\w+-4-(1-|2025))", model)
    require(not (is_old_on_bedrock and "format" in config), "output_config.format: Extra inputs are not permitted")
    require(sum(optional for optional, _ in fields) <= 24, "schema: more than 24 optional parameters")
    require(sum(union for _, union in fields) <= 16, "schema: more than 16 parameters with union types")


def _strict_fields(node: Json, root: Json, path: tuple[str, ...]) -> Iterator[tuple[bool, bool]]:
    """Check a schema that is to be enforced. Yields, for each field, whether it is optional and whether a union."""
    require(not (bad := node.keys() & _UNSUPPORTED_KEYWORDS), f"schema: {sorted(bad)} is not supported")
    require(node.get("minItems", 0) <= 1, "schema: minItems must be 0 or 1")
    if ref := node.get("$ref"):
        require(ref.startswith("#/$defs/") and ref not in path, f"schema: {ref} is external or recursive")
        yield from _strict_fields(root["$defs"][ref.removeprefix("#/$defs/")], root, (*path, ref))
    if node.get("type") == "object":
        require(node.get("additionalProperties") is False, "schema: objects need `additionalProperties: false`")
    properties = node.get("properties", {})
    for name, field in properties.items():
        yield name not in node.get("required", ()), "anyOf" in field or isinstance(field.get("type"), list)
    for child in [*properties.values(), *node.get("anyOf", ()), *node.get("allOf", ()), node.get("items")]:
        yield from _strict_fields(child, root, path) if child else ()


def _check_tools(body: Json) -> None:
    names: set[str] = set()
    for index, tool in enumerate(body.get("tools", ())):
        at = f"tools.{index}"
        if tool.get("type") == "mcp_toolset":
            servers = [server["name"] for server in body.get("mcp_servers", ())]
            require("server" not in tool, f"{at}.server: Extra inputs are not permitted")
            require(tool["mcp_server_name"] in servers, f"{at}: names no entry of mcp_servers")
            continue
        require(_NAME.fullmatch(tool["name"]), f"{at}.name: must match ^{_NAME.pattern}$")
        require(tool["name"] not in names, f"{at}.name: tool names must be unique")
        names.add(tool["name"])
        if tool.get("type", "custom") == "custom":
            schema = tool.get("input_schema", {})
            require(not schema.keys() & {"oneOf", "anyOf", "allOf"}, f"{at}: no oneOf, anyOf or allOf at the root")
            require(schema.get("type") == "object", f"{at}.input_schema.type: must be 'object'")
            for name in schema.get("properties", ()):
                require(_PROPERTY.fullmatch(name), f"{at}: Property keys should match pattern '^{_PROPERTY.pattern}$'")


def _check_messages(messages: list[Json]) -> None:
    calls: list[str] = []
    seen: set[str] = set()
    paused_calls: set[str] = set()
    roles = [None, *(message["role"] for message in messages), None]
    for index, message in enumerate(messages):
        at, role, blocks = f"messages.{index}", message["role"], blocks_of(message["content"])
        require(role in ("user", "assistant", "system"), f"{at}.role: unknown")
        require(message.keys() == {"role", "content"}, f"{at}: Extra inputs are not permitted")
        require(blocks, f"{at}: content must not be empty")
        if role == "system":
            placed = roles[index] == "user" and roles[index + 2] in (None, "assistant")
            require(placed, f"{at}: a system message must follow a user turn and not precede one")
        for position, block in enumerate(blocks):
            _check_block(block, role, f"{at}.content.{position}")
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        require(set(calls) <= set(results), f"{at}: `tool_use` ids have no `tool_result` right after: {calls}")
        require(sorted(calls) == sorted(results), f"{at}: a `tool_result` has no matching `tool_use`: {results}")
        require(all(b["type"] == "tool_result" for b in blocks[: len(results)]), f"{at}: results must come first")
        interrupts = role == "user" and len(blocks) > len(results)
        require(not (paused_calls and interrupts), f"{at}: server tool calls have no result: {sorted(paused_calls)}")
        paused_calls |= {block["id"] for block in blocks if block["type"].endswith("_tool_use")}
        paused_calls -= {block.get("tool_use_id") for block in blocks}
        calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
        require(seen.isdisjoint(calls) and len(set(calls)) == len(calls), f"{at}: `tool_use` ids must be unique")
        seen.update(calls)
    require(not calls, f"messages: `tool_use` ids have no `tool_result` right after: {calls}")
    paused = blocks_of(messages[-1]["content"])[-1]["type"].endswith(("_tool_use", "_tool_result", "compaction"))
    require(roles[-2] != "assistant" or paused, "messages: prefill is not supported; end with a user message")


def _check_block(block: Any, role: str, at: str) -> None:
    kind = block["type"]
    require(_ONLY_FROM.get(kind, role) == role, f"{at}: a `{kind}` block is not allowed in a {role} message")
    if kind in _FIELDS:
        extra = block.keys() - _FIELDS[kind] - ({"type"} if kind in THINKING else {"type", "cache_control"})
        require(not extra, f"{at}: Extra inputs are not permitted: {sorted(extra)}")
    if kind == "text":
        require(block["text"].strip(), f"{at}: text content blocks must be non-empty")
        require(role == "assistant" or not block.get("citations"), f"{at}: only assistant text has citations")
    elif kind == "tool_use":
        require(_NAME.fullmatch(block["id"]), f"{at}.id: must match ^{_NAME.pattern}$")
        require(isinstance(block["input"], dict), f"{at}.input: must be an object")
    elif kind == "tool_result":
        content = blocks_of(block.get("content") or None)
        only_text = content and all(inner["type"] == "text" for inner in content)
        require(only_text or not block.get("is_error"), f"{at}: an error result must hold text, and only text")
        for position, inner in enumerate(content):
            _check_block(inner, role, f"{at}.content.{position}")
    elif kind == "image" and block["source"]["type"] == "base64":
        require(block["source"]["media_type"] in _IMAGE_TYPES, f"{at}: media_type must be one of {_IMAGE_TYPES}")
        require(len(block["source"]["data"]) <= 10 * 2**20, f"{at}: the image exceeds 10 MB")


def _check_breakpoints(body: Json) -> None:
    for position, block in enumerate(blocks_of(body.get("system") or None)):
        _check_block(block, "system", f"system.{position}")
    controls = [control for _, _, control in prompt_blocks(body)]
    top = body.get("cache_control")
    lifetimes = [control.get("ttl", "5m") for control in (*controls, top) if control]
    require(len(lifetimes) <= 4, f"A maximum of 4 blocks with cache_control may be provided. Found {len(lifetimes)}.")
    require(not (top and controls[-1]) or lifetimes[-1] == lifetimes[-2], "cache_control: differs from the last block")
    require(lifetimes == sorted(lifetimes), "cache_control: a ttl of 1h must not come after one of 5m")


def _check_thinking(body: Json) -> None:
    if body.get("thinking", {}).get("block_binding", {}).get("prefix_mismatch_behavior") == "drop_block":
        return
    signer = Signer(body)
    for role, block, _ in prompt_blocks(body):
        if block.get("type") in THINKING and (problem := signer.problem(block)):
            raise InvalidRequest(f"messages: {problem}")
        signer.add(role, block)
