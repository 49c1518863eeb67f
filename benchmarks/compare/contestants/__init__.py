"""One module for each framework, loaded in that framework's own environment.

A module has a builder for each shape of work that it takes part in. A builder is `async def shape(job)`, and returns
an async function from the prompt to the answer; only that function is timed.

| Shape | Builds |
|---|---|
| `single` | one agent |
| `chain`, `durable_chain` | `job.names` in a row, each given the answer of the one before |
| `fan_out` | `job.names` side by side; the answer holds all of theirs |
| `handoffs` | `job.names`, each handing over to the next; the last one answers |
| `tool_loop`, `durable_tool_loop` | one agent that calls `job.lookup` until the model answers |
| `streamed` | the tool loop, streaming from `job.url` through the `anthropic` SDK |

A peer's blocking API is used where it measured faster than its async one. Durable shapes commit every step to
`job.database` before the next one begins. What only one shape needs is imported in its builder, so that
the start-up figure pays for one agent and no more.
"""
