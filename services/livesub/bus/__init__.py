"""The message bus: its interface, its back ends and typed access to its logs."""
