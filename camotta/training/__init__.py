"""Train a detector, alone or jointly with HCL."""
