"""The public functions. Each checks its arguments, calls the engine and builds the result."""
