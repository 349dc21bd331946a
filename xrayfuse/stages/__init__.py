"""The stages of a run, as functions with typed inputs and outputs."""
