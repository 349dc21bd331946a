"""Write, detect and read the output files of commands."""
