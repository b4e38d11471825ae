"""The built-in families' vision towers, each with its reader."""
