"""Who says it: mailboxes, actors, supervisors, runs, and the agent with its models, tools and journal."""
