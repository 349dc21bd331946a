"""The recipe, the fitted model and its serialisation."""
