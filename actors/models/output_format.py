"""An output schema in the narrow form that the Messages API can enforce."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

MAX_OPTIONAL = 24
MAX_UNIONS = 16

Schema = dict[str, Any]


def output_format(schema: Schema) -> Schema | None:
    """The value of `output_config.format`, or `None` where enforcing it would rule out valid answers or be refused."""
    from anthropic import transform_schema

    definitions = schema.get("$defs", {})
    nodes = [node for root in (schema, *definitions.values()) for node in _nodes(root)]
    if schema.get("type") != "object" or not all(_expressible(node, definitions) for node in nodes):
        return None
    optional = sum(len(node.get("properties", {}).keys() - node.get("required", ())) for node in nodes)
    unions = sum("anyOf" in node or "oneOf" in node or isinstance(node.get("type"), list) for node in nodes)
    if optional > MAX_OPTIONAL or unions > MAX_UNIONS:
        return None
    uses = {name: [_target(node) for node in _nodes(root) if "$ref" in node] for name, root in definitions.items()}
    try:
        TopologicalSorter(uses).prepare()
        return {"type": "json_schema", "schema": transform_schema(schema)}
    except (CycleError, ValueError):  # The schema is recursive, or has a field with no type.
        return None


def _nodes(node: Any) -> Iterator[Any]:
    yield node
    if isinstance(node, dict):
        variants = [variant for key in ("anyOf", "oneOf", "allOf") for variant in node.get(key, ())]
        for child in [*node.get("properties", {}).values(), *variants, *([node["items"]] if "items" in node else [])]:
            yield from _nodes(child)


def _target(node: Schema) -> str:
    return str(node["$ref"]).removeprefix("#/$defs/")


def _expressible(node: Any, definitions: Schema) -> bool:
    if not isinstance(node, dict):
        return False
    if "$ref" in node:
        return _target(node) in definitions
    kinds = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    if "object" in kinds and ("properties" not in node or node.get("additionalProperties", False) is not False):
        return False
    return "array" not in kinds or ("items" in node and "prefixItems" not in node)
