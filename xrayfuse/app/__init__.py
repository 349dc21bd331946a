"""The browser app: a thin front end for the workflows and the registry."""
