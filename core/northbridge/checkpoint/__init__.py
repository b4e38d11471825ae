"""Hub and folder access, tensor headers and sliced reads."""
