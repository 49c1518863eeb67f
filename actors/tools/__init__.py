"""Tools and toolsets."""
