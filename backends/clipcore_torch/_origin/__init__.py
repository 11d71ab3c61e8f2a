"""Finding where a step's NaN or inf began. Start reading in `_inspector`."""
